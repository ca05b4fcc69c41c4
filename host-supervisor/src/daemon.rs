//! The supervisor as a process: one for each home, started by the first client that needs it.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use airlock_protocol::host::supervisor_server::SupervisorServer;
use airlock_protocol::{CHUNK, CONNECTION_WINDOW, DESCRIPTORS, STREAM_WINDOW, readiness};
use rustix::process::{
    Pid, PidfdFlags, Resource, Rlimit, Signal, geteuid, getrlimit, pidfd_open, pidfd_send_signal, setrlimit,
};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::net::{UnixListener, UnixStream};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::Notify;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnixListenerStream;

use crate::api::{Api, level};
use crate::config::Config;
use crate::error::{Context, Result, blocking, error};
use crate::home::Home;
use crate::spawn::{self, Preparation};
use crate::supervisor::Supervisor;
use crate::{heap, monitor, socket};

/// The hidden subcommand that runs [`run`].
pub const SUBCOMMAND: &str = "supervisor";
/// How long a new supervisor waits for one that is on its way out.
const HANDOVER_DEADLINE: Duration = Duration::from_secs(60);

/// Connects to the home's supervisor, if one runs.
pub async fn connect(home: &Home) -> Result<Option<UnixStream>> {
    match socket::connect(&home.socket()).await {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::ConnectionRefused) => {
            Ok(None)
        }
        stream => stream
            .map(Some)
            .context(format_args!("connecting to {}, which only its owner may use", home.socket().display())),
    }
}

/// Starts a supervisor, and returns once it, or one that beat it, is listening.
pub async fn start(program: &Path, home: &Home) -> Result<()> {
    let mut command = Command::new(program);
    command.arg(SUBCOMMAND).env("AIRLOCK_HOME", home.path()).current_dir("/");
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::piped());
    spawn::detach(&mut command, Preparation::default());
    let mut child = command.spawn().context(format_args!("starting {}", program.display()))?;
    blocking(move || {
        // It lets go of this pipe when it is ready, and writes to it only if it fails.
        let mut complaint = String::new();
        if let Some(mut pipe) = child.stderr.take() {
            pipe.read_to_string(&mut complaint).context("starting the supervisor")?;
        }
        std::thread::spawn(move || child.wait());
        match complaint.trim().trim_start_matches("airlock: ") {
            "" => Ok(()),
            complaint => Err(error!(Unavailable, "{complaint}")),
        }
    })
    .await
}

/// The supervisor's process, by the socket that it answers on.
pub fn process_of(stream: &UnixStream) -> Option<AsyncFd<OwnedFd>> {
    let pid = Pid::from_raw(stream.peer_cred().ok()?.pid()?)?;
    readiness::watch(pidfd_open(pid, PidfdFlags::empty()).ok()?, Interest::READABLE).ok()
}

/// Ends the supervisor, of whatever version, and leaves its VMs running for the next.
pub async fn stop(home: &Home) -> Result<()> {
    let Some(stream) = connect(home).await? else { return Ok(()) };
    let process = process_of(&stream)
        .ok_or_else(|| error!(Refused, "the supervisor's process can't be seen from here"))?;
    for signal in [Signal::TERM, Signal::KILL] {
        let _ = pidfd_send_signal(&process, signal);
        if tokio::time::timeout(HANDOVER_DEADLINE, process.readable()).await.is_ok() {
            break;
        }
    }
    Ok(())
}

pub async fn run(home: Home) -> Result<()> {
    rustix::process::umask(0o077.into());
    // Each VM takes a handful of descriptors.
    let most = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most });
    let lock = home.prepare()?;
    if !take_over(&home, &lock).await? {
        return Ok(());
    }
    let log = monitor::log::start(&home).context("opening the supervisor's log")?;
    let supervisor = Supervisor::open(home.clone()).await?;
    // Commands that need the config say what is wrong with it, and the others still work.
    if let Some(address) = Config::load(&home).unwrap_or_default().monitor.listen {
        monitor::http::start(supervisor.clone(), address).await?;
    }
    let listener = listen(&home).context(format_args!("listening on {}", home.socket().display()))?;
    rustix::stdio::dup2_stderr(&log).context("leaving the terminal")?;
    tracing::info!(pid = std::process::id(), "supervisor {} is ready", env!("CARGO_PKG_VERSION"));
    tokio::spawn(heap::keep_trim());
    let served = serve(supervisor.clone(), listener).await;
    let _ = fs::remove_file(home.socket());
    supervisor.leave().await;
    // The lock goes with the process, once all its threads have stopped.
    std::mem::forget(lock);
    served
}

/// Takes the home's lock. Returns false if another supervisor has it and is serving.
async fn take_over(home: &Home, lock: &File) -> Result<bool> {
    let start = Instant::now();
    while start.elapsed() < HANDOVER_DEADLINE {
        match lock.try_lock() {
            Ok(()) => return Ok(true),
            Err(TryLockError::Error(cause)) => return Err(cause).context("locking AIRLOCK_HOME"),
            Err(TryLockError::WouldBlock) if connect(home).await?.is_some() => return Ok(false),
            Err(TryLockError::WouldBlock) => tokio::time::sleep(Duration::from_millis(5)).await,
        }
    }
    Err(error!(
        Unavailable,
        "another supervisor holds {} but does not answer; see supervisor.log there",
        home.path().display()
    ))
}

fn listen(home: &Home) -> io::Result<UnixListener> {
    let _ = fs::remove_file(home.socket());
    let listener = socket::bind(&home.socket())?;
    listener.set_nonblocking(true)?;
    UnixListener::from_std(listener)
}

/// Serves until `shutdown`, or until a signal, which leaves the VMs for the next supervisor.
async fn serve(supervisor: Arc<Supervisor>, listener: UnixListener) -> Result<()> {
    let stop = Arc::new(Notify::new());
    let is_owner =
        |peer: &UnixStream| peer.peer_cred().is_ok_and(|peer| [0, geteuid().as_raw()].contains(&peer.uid()));
    let clients = UnixListenerStream::new(listener).filter(|client| client.as_ref().map_or(true, is_owner));
    let reflection =
        || tonic_reflection::server::Builder::configure().register_encoded_file_descriptor_set(DESCRIPTORS);
    let server = tonic::transport::Server::builder()
        .initial_connection_window_size(CONNECTION_WINDOW)
        .initial_stream_window_size(STREAM_WINDOW)
        .max_frame_size(CHUNK as u32)
        .add_service(SupervisorServer::with_interceptor(Api { supervisor, stop: stop.clone() }, level::check))
        .add_service(reflection().build_v1().context("starting reflection")?)
        .add_service(reflection().build_v1alpha().context("starting reflection")?)
        .serve_with_incoming(clients);
    let mut terminate = signal(SignalKind::terminate()).context("watching for signals")?;
    tokio::select! {
        served = server => served.context("serving"),
        _ = terminate.recv() => Ok(()),
        () = stop.notified() => {
            // Lets the reply to `shutdown` out.
            tokio::time::sleep(Duration::from_millis(20)).await;
            Ok(())
        }
    }
}
