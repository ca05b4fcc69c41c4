//! Sandboxes outlive the supervisor, and their files outlive their memory.

use airlock_tests::{Cmd, Counter, Home, Sandbox, eventually, is_alive, signal};
use rustix::process::Signal;

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_new_supervisor_adopts_vms_and_a_shutdown_pauses_them),
        test!(a_lost_sandbox_comes_back_from_its_disk_or_a_checkpoint),
        test!(memory_from_another_cpu_is_refused_and_the_disk_still_boots).slow(),
    ]
}

fn a_new_supervisor_adopts_vms_and_a_shutdown_pauses_them() {
    let home = Home::fresh();
    let sandbox = Sandbox::create_in(&home, "");
    let counter = Counter::start(&sandbox);
    let vmm = sandbox.vmm_pid();
    let process =
        sandbox.exec("-d", "echo unread; until test -e /go; do sleep 0.2; done; echo later; exit 3").ok();
    home.kill_supervisor();
    assert_eq!((sandbox.vmm_pid(), counter.add(&sandbox, 1)), (vmm, 1));
    sandbox.sh("touch /go");
    assert_eq!(sandbox.airlock("attach").arg(&process).fails(3, "").text(), "unread\nlater");

    let mut run = home.airlock("run -- sh -c").arg("echo ready; sleep 600").start();
    assert_eq!(run.line(), "ready");
    home.airlock("shutdown").ok();
    run.finish().fails(125, "");
    assert_eq!(home.vmm_pids(), [0; 0]);
    assert_eq!(home.airlock("ls -q").ok(), sandbox.id);
    assert_eq!(sandbox.state(), "paused");
    assert_eq!(counter.add(&sandbox, 1), 2);
    home.assert_no_orphans("after a shutdown");
}

fn a_lost_sandbox_comes_back_from_its_disk_or_a_checkpoint() {
    let home = Home::fresh();
    let sandbox = Sandbox::create_in(&home, "");
    let counter = Counter::start(&sandbox);
    sandbox.sh("echo early >/file");
    let checkpoint = sandbox.checkpoint("");
    sandbox.sh("echo late >/file; sync");

    // As in a reboot of the host, no supervisor sees the VM end.
    let vmm = sandbox.vmm_pid();
    home.kill_supervisor();
    signal(vmm, Signal::KILL);
    eventually("the VM's end", || !is_alive(vmm));
    assert_eq!(sandbox.state(), "lost");
    home.assert_no_orphans("after a reboot");
    sandbox.airlock("resume").fails(125, "resume --cold");
    let details = sandbox.checkpoint("").details();
    assert!(details["memory"] == false && details["consistency"] == "crash", "{details}");

    sandbox.airlock("resume --cold").ok();
    assert_eq!(sandbox.sh("ls /dev/shm; cat /file; hostname"), format!("late\n{}", sandbox.id));
    // A VM that booted cold has no memory file under it, so its snapshot takes another path.
    sandbox.sh("echo booted >/dev/shm/file");
    let [child] = sandbox.fork();
    assert_eq!(child.sh("cat /dev/shm/file"), "booted");

    signal(sandbox.vmm_pid(), Signal::KILL);
    eventually("the loss", || sandbox.state() == "lost");
    sandbox.rollback("", &checkpoint).ok();
    assert_eq!((counter.add(&sandbox, 1), sandbox.on_disk("/file").as_str()), (1, "early"));

    sandbox.rollback("--cold", &checkpoint).ok();
    assert_eq!(sandbox.sh("ls /dev/shm; cat /file"), "early");
}

fn memory_from_another_cpu_is_refused_and_the_disk_still_boots() {
    const CHANGE_THE_CPU: &str = r#"
import sqlite3, sys
with sqlite3.connect(sys.argv[1]) as records:
    for field in ['"cpu":"', '"vendor":"']:
        records.execute('UPDATE records SET json = replace(json, ?, ?)', (field, field + 'another '))
"#;
    let home = Home::fresh();
    let sandbox = Sandbox::create_in(&home, "");
    sandbox.sh("echo kept | tee /file /dev/shm/file");
    sandbox.airlock("pause").ok();
    home.airlock("shutdown").ok();
    Cmd::new("python3").arg("-c").arg(CHANGE_THE_CPU).arg(home.path().join("airlock.db")).ok();

    sandbox.airlock("resume").fails(125, "CPU").fails(125, "--cold");
    sandbox.airlock("fork").fails(125, "CPU").fails(125, "--cold");
    assert_eq!(sandbox.state(), "paused");
    let child = Sandbox { home: home.clone(), id: sandbox.airlock("fork --cold").ok() };
    sandbox.airlock("resume --cold").ok();
    for sandbox in [&sandbox, &child] {
        assert_eq!(sandbox.sh("ls /dev/shm; cat /file"), "kept");
    }
    home.assert_no_orphans("after cold boots");
}
