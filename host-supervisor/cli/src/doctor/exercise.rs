//! `doctor --full`: times real work, in a home of its own.
//!
//! Only a config can open a loopback address to the gateway, and the user's must stay as it is. So the work goes
//! to a second supervisor, which gets the first one's images and VM settings, and none of its records or secrets.

use std::fs;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::time::{Duration, Instant};

use airlock_client::internal::{Connection, reply_of};
use airlock_client::{Client, Command, Sandbox, SandboxOptions};
use airlock_common::block_store::BlockStore;
use airlock_common::config::{BackendChoice, Config};
use airlock_common::error::{Context, Result, error};
use airlock_common::home::{Folder, Home};
use airlock_common::units::{self, MIB};
use airlock_protocol::guest::Empty;
use airlock_vmm::Finding;
use toml::{Table, Value};

use super::host_details::without_logins;
use crate::client::own_binary;
use crate::flags::backend_name;
use crate::print::note;
use crate::supervisor;

const FOLDER: &str = "doctor";
const KEPT_SETTINGS: [&str; 6] = ["backend", "vm_uids", "firecracker", "qemu", "debian", "limits"];
const SERVER_NAME: &str = "doctor.test";
const DOWNLOAD_BYTES: u64 = 32 * MIB;
const FORKS: u32 = 4;
const SPARE_DEADLINE: Duration = Duration::from_secs(60);

type Findings = Vec<(&'static str, Finding)>;

pub async fn run(home: &Home, backend: Option<BackendChoice>) -> Findings {
    let mut findings = Vec::new();
    let outcome = async {
        // The links to the images need one file system, and the supervisor mounts the store.
        connect(home).await?;
        let store = BlockStore(home);
        let inner =
            Home::at(&if store.is_in_use() { store.root() } else { home.path().into() }.join(FOLDER))?;
        let lock = fs::File::open(home.path()).context("opening AIRLOCK_HOME")?;
        lock.try_lock().map_err(|_| error!(Refused, "another `doctor --full` is running"))?;
        // A run that was killed may have left one.
        remove(&inner).await?;
        let measured = tokio::select! {
            measured = measure(home, &inner, backend, &mut findings) => measured,
            _ = tokio::signal::ctrl_c() => Err(error!(Refused, "it was interrupted")),
        };
        measured.and(remove(&inner).await)
    };
    if let Err(error) = outcome.await {
        findings.push(("sandboxes", Finding::Bad(error.to_string())));
    }
    findings
}

async fn connect(home: &Home) -> Result<Client> {
    Ok(Client::new(Connection::open_or_start(home, own_binary).await?, |line| note(without_logins(line))))
}

async fn remove(inner: &Home) -> Result<()> {
    if !inner.path().exists() {
        return Ok(());
    }
    for sandbox in connect(inner).await?.sandboxes().await? {
        // It may be going already, with the connection that made it.
        let _ = sandbox.remove().await;
    }
    supervisor::shutdown(inner).await?;
    fs::remove_dir_all(inner.path()).context("removing the test's home")
}

async fn measure(
    home: &Home,
    inner: &Home,
    backend: Option<BackendChoice>,
    findings: &mut Findings,
) -> Result<()> {
    let mut report = |check: &'static str, detail: String| findings.push((check, Finding::Good(detail)));
    let port = serve().context("listening on loopback")?;
    let mut options = SandboxOptions::default().ephemeral();
    options.request.backend = backend_name(backend);

    // This builds `base` if need be, where it will be kept.
    let (first, took) = timed(connect(home).await?.create(options.clone())).await?;
    first.remove().await?;
    report("first create", format!("{}, with any build and boot that this home still needed", millis(took)));

    note("timing sandboxes in a temporary home");
    copy_home(home, inner).context("making the test's home")?;
    configure(home, inner, port, false)?;
    let client = connect(inner).await?;
    let (sandbox, took) =
        timed(client.create(options.clone().allow(format!("{SERVER_NAME}:{port}")))).await?;
    report("boot", format!("{} to boot a template, snapshot it and restore it", millis(took)));

    let create = async || {
        let (created, took) = timed(client.create(options.clone())).await?;
        let (_, ran) = timed(run_in(&created, &["true"])).await?;
        created.remove().await.map(|()| [took, took + ran])
    };
    let describe = |[created, ran]: [String; 2]| format!("{created}; with a first command, {ran}");
    report("create", describe(medians(7, &create).await?));
    let [exec] = medians(31, async || Ok([timed(run_in(&sandbox, &["true"])).await?.1])).await?;
    report("exec", exec);
    let [checkpoint] = medians(3, async || Ok([timed(sandbox.checkpoint()).await?.1])).await?;
    report("checkpoint", checkpoint);
    report("fork", fork(&sandbox).await?);
    report("gateway", download(&sandbox, port).await?);

    configure(home, inner, port, true)?;
    create().await?;
    let from_pool = async || {
        await_spare(&client).await?;
        create().await
    };
    report("pooled create", describe(medians(7, from_pool).await?));
    Ok(())
}

async fn fork(sandbox: &Sandbox) -> Result<String> {
    run_in(sandbox, &["sh", "-c", "echo kept >/dev/shm/mark"]).await?;
    let (children, took) = timed(sandbox.fork(FORKS)).await?;
    for child in children {
        run_in(&child, &["grep", "kept", "/dev/shm/mark"]).await?;
        child.remove().await?;
    }
    Ok(format!("{} for {FORKS}, each with its parent's memory", millis(took)))
}

async fn download(sandbox: &Sandbox, port: u16) -> Result<String> {
    let url = format!("http://{SERVER_NAME}:{port}/");
    let (_, took) = timed(run_in(sandbox, &["curl", "-fsS", "-o", "/dev/null", &url])).await?;
    let rate = DOWNLOAD_BYTES as f64 / took.as_secs_f64() / 1e6;
    Ok(format!("{rate:.0} MB/s, for {} from loopback", units::size(DOWNLOAD_BYTES)))
}

async fn await_spare(client: &Client) -> Result<()> {
    let began = Instant::now();
    while reply_of(client.api().metrics(Empty {}).await)?.text.contains("\nairlock_pool_spares 0\n") {
        if began.elapsed() > SPARE_DEADLINE {
            return Err(error!(Unavailable, "the pool made no spare"));
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
    Ok(())
}

async fn run_in(sandbox: &Sandbox, argv: &[&str]) -> Result<()> {
    let output = sandbox.run(Command::new(argv).timeout(Duration::from_secs(300))).await?;
    match output.exit.code() {
        0 => Ok(()),
        code => Err(error!(
            Other,
            "{} exited with {code}: {}",
            argv[0],
            airlock_common::text::line(&output.stderr)
        )),
    }
}

async fn timed<T>(work: impl Future<Output = Result<T>>) -> Result<(T, Duration)> {
    let began = Instant::now();
    work.await.map(|done| (done, began.elapsed()))
}

/// Takes an odd `count` of samples, each of `N` times.
async fn medians<const N: usize>(
    count: usize,
    sample: impl AsyncFn() -> Result<[Duration; N]>,
) -> Result<[String; N]> {
    let mut samples = Vec::new();
    for _ in 0..count {
        samples.push(sample().await?);
    }
    Ok(std::array::from_fn(|column| {
        samples.sort_by_key(|times| times[column]);
        format!("{} (median of {count})", millis(samples[count / 2][column]))
    }))
}

fn millis(time: Duration) -> String {
    format!("{:.1} ms", time.as_secs_f64() * 1e3)
}

/// Answers each request with zeros, until this process ends. Returns the port.
fn serve() -> io::Result<u16> {
    let listener = TcpListener::bind("127.0.0.1:0")?;
    let port = listener.local_addr()?.port();
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            BufReader::new((&client).take(MIB)).lines().map_while(Result::ok).find(String::is_empty);
            let _ = write!(client, "HTTP/1.1 200 OK\r\ncontent-length: {DOWNLOAD_BYTES}\r\n\r\n")
                .and_then(|()| client.write_all(&vec![0; DOWNLOAD_BYTES as usize]));
        }
    });
    Ok(port)
}

/// Links the images and Firecracker's binaries, which never change.
fn copy_home(home: &Home, inner: &Home) -> io::Result<()> {
    inner.prepare().map_err(io::Error::other)?;
    for folder in [Folder::Images, Folder::Vmms] {
        for id in home.ids(folder) {
            let copy = inner.entry(folder, &id);
            fs::create_dir(&copy)?;
            for file in fs::read_dir(home.entry(folder, &id))? {
                let file = file?;
                fs::hard_link(file.path(), copy.join(file.file_name()))?;
            }
        }
    }
    Ok(())
}

fn configure(home: &Home, inner: &Home, port: u16, has_pool: bool) -> Result<()> {
    let text = fs::read_to_string(Config::path(home)).unwrap_or_default();
    let mut settings: Table = text.trim_start_matches('\u{feff}').parse().unwrap_or_default();
    settings.retain(|key, _| KEPT_SETTINGS.contains(&key));
    // A relative path starts at the user's home.
    for (table, key) in [("firecracker", "binary"), ("firecracker", "jailer"), ("qemu", "binary")] {
        if let Some(Value::String(path)) = settings.get_mut(table).and_then(|table| table.get_mut(key)) {
            *path = home.path().join(&path).to_string_lossy().into();
        }
    }
    let pool = if has_pool { "spares = 1" } else { "memory = 0" };
    let own = format!("[pool]\n{pool}\n[egress.hosts]\n\"{SERVER_NAME}\" = \"127.0.0.1:{port}\"\n");
    fs::write(Config::path(inner), format!("{settings}\n{own}")).context("writing the test's config")
}
