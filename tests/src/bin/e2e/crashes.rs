//! The supervisor is killed at each step of a request. The next one finishes or undoes it.

use airlock_tests::{Checkpoint, Home, Sandbox};

use crate::{Test, test};

const CREATE: [&str; 4] = ["create.disk", "create.vm", "create.bound", "create.recorded"];
const CAPTURE: [&str; 3] = ["snapshot.quiesced", "snapshot.stopped", "snapshot.captured"];
const COPY: [&str; 3] = ["checkpoint.copied", "checkpoint.resumed", "checkpoint.merged"];
const SWITCH: [&str; 2] = ["switch.loaded", "switch.recorded"];

pub fn tests() -> Vec<Test> {
    vec![
        test!(in_create_and_rm),
        test!(in_pause_and_resume),
        test!(in_checkpoint_and_rollback),
        test!(in_fork),
        test!(an_aborted_checkpoint_loses_no_change),
    ]
}

/// A sandbox with the same log in its memory and on its disk.
struct Subject {
    sandbox: Sandbox,
    log: String,
}

impl Subject {
    fn new() -> Self {
        Self { sandbox: Sandbox::create_in(&Home::fresh(), ""), log: String::new() }
    }

    fn note(&mut self, word: &str) {
        self.sandbox.sh(&format!("echo {word} >>/log; echo {word} >>/dev/shm/log"));
        self.log += &format!("{word}\n");
    }

    /// `airlock WORDS ID`, which dies at `point`.
    #[track_caller]
    fn crash(&self, point: &str, words: &str) {
        self.sandbox.home.crash_at(point, &format!("{words} {}", self.sandbox.id));
        self.sandbox.home.assert_no_orphans(point);
    }

    /// Checks the subject, or a copy of it.
    #[track_caller]
    fn check(&self, sandbox: &Sandbox, point: &str) {
        assert_eq!(logs(sandbox), self.log.repeat(2).trim_end(), "after {point}");
    }

    /// Those that are listed though their request was never acknowledged.
    fn other_sandboxes(&self) -> Vec<Sandbox> {
        let home = &self.sandbox.home;
        let ids = home.airlock("ls -q").ok();
        let others = ids.lines().filter(|id| *id != self.sandbox.id);
        others.map(|id| Sandbox { home: home.clone(), id: id.into() }).collect()
    }
}

/// It writes too, which would hang if the disk had been left frozen.
#[track_caller]
fn logs(sandbox: &Sandbox) -> String {
    sandbox.sh(": >/thawed && cat /dev/shm/log && dd if=/log bs=4K iflag=direct status=none")
}

fn in_create_and_rm() {
    let mut bystander = Subject::new();
    let home = bystander.sandbox.home.clone();
    bystander.note("bystander");
    for point in CREATE {
        home.crash_at(point, "create");
        home.assert_no_orphans(point);
        let made = bystander.other_sandboxes();
        assert_eq!(made.len(), usize::from(point == "create.recorded"), "after {point}");
        made.iter().for_each(|sandbox| assert_eq!(sandbox.sh("hostname"), sandbox.id));
    }
    for point in ["remove.begun", "remove.killed"] {
        let doomed = Sandbox::create_in(&home, "");
        home.crash_at(point, &format!("rm {}", doomed.id));
        home.assert_no_orphans(point);
        doomed.airlock("inspect").fails(125, "no sandbox");
    }
    bystander.check(&bystander.sandbox, "them all");
}

fn in_pause_and_resume() {
    let mut subject = Subject::new();
    for point in [&CAPTURE[..], &["pause.saved"]].concat() {
        subject.note(point);
        subject.crash(point, "pause");
        subject.check(&subject.sandbox, point);
    }
    subject.crash("pause.recorded", "pause");
    assert_eq!(subject.sandbox.state(), "paused");
    subject.crash("switch.loaded", "resume");
    assert_eq!(subject.sandbox.state(), "paused");
    subject.crash("switch.recorded", "resume");
    subject.check(&subject.sandbox, "switch.recorded");
}

fn in_checkpoint_and_rollback() {
    let mut subject = Subject::new();
    let home = subject.sandbox.home.clone();
    subject.note("start");
    let acknowledged = subject.sandbox.checkpoint("");
    for point in [&CAPTURE[..], &COPY, &["checkpoint.committed", "checkpoint.recorded"]].concat() {
        subject.note(point);
        subject.crash(point, "checkpoint");
        subject.check(&subject.sandbox, point);
        for id in home.airlock("snapshot ls -q").ok().lines().filter(|id| *id != acknowledged.id) {
            let [child] = Checkpoint { home: home.clone(), id: id.into() }.fork();
            subject.check(&child, point);
        }
    }
    // Memory and disk go back together, or not at all.
    for (point, log) in SWITCH.into_iter().zip([subject.log.clone(), "start\n".into()]) {
        home.crash_at(point, &format!("rollback {} {}", subject.sandbox.id, acknowledged.id));
        home.assert_no_orphans(point);
        subject.log = log;
        subject.check(&subject.sandbox, point);
    }
}

fn in_fork() {
    let mut subject = Subject::new();
    for point in [&CAPTURE[..], &COPY, &CREATE].concat() {
        subject.note(point);
        subject.crash(point, "fork -n 2");
        subject.check(&subject.sandbox, point);
        let children = subject.other_sandboxes();
        assert_eq!(children.len(), if point == "create.recorded" { 2 } else { 0 }, "{point}");
        children.iter().for_each(|child| subject.check(child, point));
    }
    assert_eq!(subject.sandbox.home.airlock("snapshot ls -q").ok(), "");
}

/// A capture resets Firecracker's record of dirty pages, so the next can't build on one that was thrown away.
fn an_aborted_checkpoint_loses_no_change() {
    let subject = Subject::new();
    let change = |name| subject.sandbox.sh(&format!("cd /dev/shm; head -c 1M /dev/urandom >{name}; cksum *"));
    change("before");
    subject.crash("snapshot.captured", "checkpoint");
    let sums = change("after");
    let [child] = subject.sandbox.checkpoint("").fork();
    assert_eq!(child.sh("cd /dev/shm; cksum *"), sums);
}
