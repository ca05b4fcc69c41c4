//! Watching a supervisor, and replacing it.

use std::fs;

use airlock_protocol::channel::Channel;
use airlock_protocol::host::ListRequest;
use airlock_protocol::host::supervisor_client::SupervisorClient;
use airlock_tests::{Cmd, Counter, Folder, Home, Sandbox, block_on, eventually};
use serde_json::Value;

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(events_metrics_and_the_log_tell_of_a_sandbox),
        test!(a_restart_leaves_sandboxes_running),
        test!(a_newer_client_is_told_what_to_do),
        test!(a_newer_home_is_refused_untouched),
        test!(a_bad_value_is_named_with_its_line),
    ]
}

fn events_metrics_and_the_log_tell_of_a_sandbox() {
    const LISTEN: &str = "monitor.listen = '127.0.0.1:0'";
    let home = Home::fresh();
    home.configure(LISTEN);
    home.airlock("ls").ok();
    let address = home.log_entry("/health").unwrap()["address"].as_str().unwrap().to_owned();
    let get = |path: &str| {
        Cmd::new("curl").words(&format!("-sS --fail-with-body --noproxy * http://{address}{path}"))
    };
    assert_eq!(get("/health").ok(), "ok");

    let mut events = home.airlock("events --json").start();
    // Nothing says when it has begun to follow, so there are runs until it has seen one.
    let done = std::sync::atomic::AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            eventually("an event", || {
                home.airlock("run -- true").run().code == 0 && done.load(std::sync::atomic::Ordering::SeqCst)
            })
        });
        events.line();
        done.store(true, std::sync::atomic::Ordering::SeqCst);
    });
    let sandbox = Sandbox::create_in(&home, "");
    let checkpoint = sandbox.checkpoint("");
    sandbox.airlock("pause").ok();
    let metrics = get("/metrics").ok();
    assert!(
        [
            "airlock_sandboxes{state=\"paused\"} 1\n",
            "airlock_snapshots 1\n",
            "airlock_guest_memory_bytes 0\n"
        ]
        .iter()
        .all(|line| metrics.contains(line)),
        "{metrics}"
    );
    sandbox.airlock("resume").ok();
    sandbox.rollback("", &checkpoint).ok();
    sandbox.airlock("rm").ok();
    let all = std::iter::repeat_with(|| serde_json::from_str::<Value>(&events.line()).unwrap());
    let kinds: Vec<Value> = all
        .filter(|event| event["sandbox"] == sandbox.id)
        .map(|event| event["kind"].clone())
        .take(6)
        .collect();
    assert_eq!(kinds, ["created", "checkpointed", "paused", "resumed", "rolled_back", "removed"]);
    assert_eq!(home.log_entry("paused").unwrap()["sandbox"], sandbox.id);

    home.configure(&format!("{LISTEN}\nlimits.free_disk = '1000T'"));
    assert!(get("/health").fails(22, "503").text().contains("disk is full"));
}

fn a_restart_leaves_sandboxes_running() {
    let home = Home::pooled();
    let sandbox = Sandbox::create_in(&home, "");
    let counter = Counter::start(&sandbox);
    let vmm = sandbox.vmm_pid();
    let first = home.supervisor_pid();
    home.airlock("restart").ok();
    assert_ne!(home.supervisor_pid(), first);
    assert_eq!((home.vmm_pids(), counter.add(&sandbox, 1)), (vec![vmm], 1));

    // As the service does it.
    let service = home.airlock("supervisor --replace").start();
    eventually("the takeover", || home.log_entry("is ready").unwrap()["pid"] == service.pid());
    assert_eq!((sandbox.vmm_pid(), counter.add(&sandbox, 1)), (vmm, 2));
}

fn a_newer_client_is_told_what_to_do() {
    let home = Home::shared();
    let near = Folder::with("");
    home.airlock("ls").ok();
    let link = near.join("s");
    std::os::unix::fs::symlink(home.path().join("airlock.sock"), &link).unwrap();
    let folder = fs::File::open(near.join("")).unwrap();
    block_on(async {
        let socket = tokio::net::UnixStream::connect(format!(
            "/proc/self/fd/{}/s",
            std::os::fd::AsRawFd::as_raw_fd(&folder)
        ));
        let channel = Channel::over(socket.await.unwrap()).await.unwrap();
        let mut api = SupervisorClient::with_origin(channel, Channel::origin());
        let at_level = |level: u32| {
            let mut request = tonic::Request::new(ListRequest {});
            request.metadata_mut().insert("airlock-api-level", level.into());
            request
        };
        api.list(at_level(0)).await.unwrap();
        assert!(api.list(at_level(1000)).await.unwrap_err().message().contains("`airlock restart`"));
    });
}

fn a_newer_home_is_refused_untouched() {
    let home = Home::fresh();
    home.airlock("key create").ok();
    home.airlock("shutdown").ok();
    let records = home.path().join("airlock.db");
    let stray = home.path().join("sandboxes/of-the-future");
    let set_format = |format: u32| {
        let program = format!(
            "import sqlite3, sys; sqlite3.connect(sys.argv[1]).execute('PRAGMA user_version = {format}').connection.close()"
        );
        Cmd::new("python3").arg("-c").arg(program).arg(&records).ok()
    };
    set_format(2);
    fs::create_dir(&stray).unwrap();
    let before = fs::read(&records).unwrap();
    home.airlock("ls").fails(125, "format 2, from a newer Airlock");
    assert!(fs::read(&records).unwrap() == before && stray.exists());
    set_format(1);
    assert_eq!(home.airlock("key ls --json").json().as_array().unwrap().len(), 1);
}

fn a_bad_value_is_named_with_its_line() {
    let home = Home::empty();
    for (config, named) in [
        ("[limits]\r\n\r\ndisk_rate = 'fast'", "a size such as"),
        ("[quota.team]\r\n\r\nsandboxs = 1", "sandboxs"),
        ("[egress]\r\n\r\ndns = ['nowhere']", "egress.dns"),
        ("[egress.hosts]\r\n'a.test' = '127.0.0.1'\r\n'b.test' = 'x'", "b.test"),
    ] {
        home.configure(&format!("\u{feff}{config}"));
        home.airlock("create").fails(125, "line 3").fails(125, named);
    }
}
