//! Commands that restart, and background work that keeps a sandbox awake.

use airlock_tests::{Folder, Home, Sandbox, eventually};

use super::{example, named, on_host};
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![test!(a_service_returns_until_it_is_killed), test!(a_busy_sandbox_stays_awake).slow()]
}

fn a_service_returns_until_it_is_killed() {
    let home = Home::fresh();
    let printed = on_host(&home, &Folder::with(""), example("One command as a service")).ok();
    assert!(printed.contains("running") && printed.contains("http.server"), "{printed}");
    let sandbox = named(&home, "web");
    sandbox.airlock("exec -d --restart").arg("missing").fails(127, "command not found");
    sandbox.airlock("exec --restart").arg("true").fails(125, "--detach");

    let failing = sandbox.exec("-d --restart", "echo ran; exit 1").ok();
    eventually("three runs", || sandbox.airlock("logs").arg(&failing).ok().lines().count() >= 3);
    sandbox.airlock("kill").arg(&failing).ok();
    sandbox.ended(&failing);

    let service = sandbox
        .exec("-d --restart -u user -e WORD=up", "echo $WORD $(id -un) >>/tmp/runs; exec sleep 3600")
        .ok();
    let runs = |count| sandbox.until(&format!("test $(grep -c 'up user' /tmp/runs) = {count}"));
    runs(1);
    sandbox.airlock("kill -s HUP").arg(&service).ok();
    runs(2);
    sandbox.airlock("pause").ok();
    sandbox.airlock("resume --cold").ok();
    runs(3);
    let listed = sandbox.airlock("ps --json").json();
    assert_eq!(Vec::from_iter(listed.as_array().unwrap().iter().map(|row| &row["id"])), [&service]);
}

fn a_busy_sandbox_stays_awake() {
    let home = Home::fresh();
    on_host(&home, &Folder::with(""), example("Staying awake")).ok();
    assert_eq!(named(&home, "worker").inspect()["idle_cpu_percent"], 5);

    let sandbox = Sandbox::create_in(&home, "--idle-pause 4s --idle-cpu 8%");
    let work =
        "import time\nend = time.monotonic() + 15\nwhile time.monotonic() < end: pass\nopen('/done', 'w')";
    sandbox.python("-d", work).ok();
    eventually("an idle pause", || sandbox.state() == "paused");
    sandbox.airlock("resume --cold").ok();
    sandbox.sh("test -e /done");
    home.airlock("create --idle-cpu 5").fails(125, "--idle-pause");
}
