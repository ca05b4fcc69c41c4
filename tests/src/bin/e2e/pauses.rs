//! `pause`, `resume` and `--idle-pause`.

use std::io::Read;
use std::net::TcpStream;
use std::time::{Duration, SystemTime};

use airlock_tests::{Counter, Home, Sandbox, eventually, is_alive};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(five_pauses_keep_every_file_and_the_memory),
        test!(a_pause_ends_clients_and_the_clock_catches_up),
        test!(an_idle_sandbox_pauses_and_any_request_wakes_it),
        test!(concurrent_requests_get_an_order_or_a_refusal),
    ]
}

fn five_pauses_keep_every_file_and_the_memory() {
    let sandbox = Sandbox::create("");
    let counter = Counter::start(&sandbox);
    for round in 1..=5 {
        sandbox.sh(&format!("echo {round} >/file{round}"));
        let vmm = sandbox.vmm_pid();
        sandbox.airlock("pause").ok();
        assert!(!is_alive(vmm));
        sandbox.airlock("resume").ok();
        assert_eq!(counter.add(&sandbox, 1), round);
    }
    assert_eq!(sandbox.sh("cat /file?"), "1\n2\n3\n4\n5");
    assert_eq!(sandbox.on_disk("/file1"), "1");
}

fn a_pause_ends_clients_and_the_clock_catches_up() {
    let sandbox = Sandbox::create("");
    let mut exec = sandbox.exec("", "echo ready; sleep 600").start();
    assert_eq!(exec.line(), "ready");
    sandbox.airlock("pause").ok();
    exec.finish().fails(125, "was paused");
    sandbox.airlock("pause").ok();
    sandbox.exec("", "true").fails(125, "is paused; `airlock resume");
    let details = sandbox.inspect();
    assert!(details["state"] == "paused" && details["vmm_pid"].is_null(), "{details}");

    std::thread::sleep(Duration::from_secs(10));
    sandbox.airlock("resume").ok();
    let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let before = now();
    let guest = sandbox.sh("date +%s.%N").parse().unwrap();
    let after = now();
    assert!((before - 1.0..after + 1.0).contains(&guest), "{guest} is not within {before}..{after}");

    let vmm = sandbox.vmm_pid();
    sandbox.airlock("resume").ok();
    assert_eq!((sandbox.vmm_pid(), sandbox.sh("hostname")), (vmm, sandbox.id.clone()));
}

fn an_idle_sandbox_pauses_and_any_request_wakes_it() {
    const SERVER: &str = "
import os, socket
server = socket.create_server(('127.0.0.1', 8000))
if os.fork():
    os._exit(0)
while True:
    with server.accept()[0] as client:
        client.sendall(b'served')
";
    let sandbox = Sandbox::create("--idle-pause 1s");
    assert_eq!(sandbox.inspect()["idle_pause_ms"], 1000);
    let idles = || eventually("an idle pause", || sandbox.state() == "paused");

    // An attached client keeps it awake, though it is silent.
    let mut exec = sandbox.exec("-i", "echo ready; sleep 3; echo slept; read line; echo 1 >/file1").start();
    assert_eq!(exec.line(), "ready");
    let vmm = sandbox.vmm_pid();
    assert_eq!((exec.line().as_str(), sandbox.vmm_pid()), ("slept", vmm));
    exec.finish().ok();
    eventually("an idle pause despite `stats`", || {
        sandbox.airlock("stats").run();
        sandbox.state() == "paused"
    });
    assert!(!is_alive(vmm));

    sandbox.python("", &format!("open('/file2', 'w').write('2\\n'){SERVER}")).ok();
    idles();
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("3"), "3\n").unwrap();
    sandbox.home.airlock("cp").arg(folder.path().join("3")).arg(format!("{}:/file3", sandbox.id)).ok();

    let mut forward = sandbox.airlock("forward").arg("0:8000").start();
    let address = forward.line();
    idles();
    let mut answer = String::new();
    TcpStream::connect(address).unwrap().read_to_string(&mut answer).unwrap();
    assert_eq!(answer, "served");

    for round in [4, 5] {
        sandbox.sh(&format!("echo {round} >/file{round}"));
        idles();
    }
    assert_eq!(sandbox.sh("cat /file?"), "1\n2\n3\n4\n5");
}

fn concurrent_requests_get_an_order_or_a_refusal() {
    let home = Home::fresh();
    let sandbox = Sandbox::create_in(&home, "");
    let counter = Counter::start(&sandbox);
    let at_once = |requests: &[&str]| {
        let started: Vec<_> = requests.iter().map(|words| sandbox.airlock(words).start()).collect();
        started.into_iter().map(|request| request.finish()).collect::<Vec<_>>()
    };

    for ran in at_once(&["pause", "checkpoint", "resume", "pause", "fork", "resume"]) {
        ran.ok();
    }
    sandbox.airlock("resume").ok();
    assert_eq!(counter.add(&sandbox, 1), 1);
    home.assert_no_orphans("after requests that were ordered");

    for ran in at_once(&["pause", "rm", "checkpoint", "resume"]) {
        let refused = ["no sandbox", "removed"].iter().any(|why| ran.stderr.contains(why));
        assert!(ran.code == 0 || ran.code == 125 && refused, "{}", ran.stderr);
    }
    sandbox.airlock("inspect").fails(125, "no sandbox");
    home.assert_no_orphans("after requests that raced a removal");
}
