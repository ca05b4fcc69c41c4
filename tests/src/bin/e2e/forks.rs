//! `fork`: what children share with their source, and what they don't.

use std::collections::HashSet;
use std::fs;

use airlock_tests::{Cmd, Counter, Home, Sandbox};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(eight_children_go_on_from_the_same_memory_and_diverge),
        test!(two_children_have_their_own_sound_disks).short(),
        test!(sixteen_children_draw_different_random_numbers),
        test!(no_workload_runs_before_a_child_has_its_identity),
        test!(children_share_memory_pages),
    ]
}

fn eight_children_go_on_from_the_same_memory_and_diverge() {
    let source = Sandbox::create("");
    let counter = Counter::start(&source);
    counter.add(&source, 100);
    let mut cat = source.exec("-i", "cat").start();
    cat.send("before\n");
    let script = "mkfifo /dev/shm/go; tty; read line </dev/shm/go; echo $line";
    let mut terminal = source.exec("-t", script).start();
    assert_eq!([cat.line(), terminal.line()], ["before", "/dev/pts/0"]);

    let children: [Sandbox; 8] = source.fork();
    for (index, child) in children.iter().enumerate() {
        assert_eq!(counter.add(child, index), 100 + index);
    }
    for (index, child) in children.iter().enumerate() {
        assert_eq!(counter.add(child, 1), 101 + index);
    }
    assert_eq!(counter.add(&source, 0), 100);

    cat.send("after\n");
    source.sh("echo after >/dev/shm/go");
    assert_eq!([cat.finish().ok().trim_end(), terminal.finish().ok().trim_end()], ["after", "after"]);
}

fn two_children_have_their_own_sound_disks() {
    let home = Home::fresh();
    let source = Sandbox::create_in(&home, "--name source --ttl 1h --idle-pause 1h -l team=a -e A=1");
    source.sh("echo source >/x");
    source.airlock("fork -n 257").fails(125, "256");
    source.airlock("fork --name a/b").fails(125, "can't be a name");
    let named = source.airlock("fork -n 2 --name try").ok();
    let id_of = |name| home.airlock("inspect --json").arg(name).json()["id"].as_str().unwrap().to_owned();
    assert_eq!(named, ["try-1", "try-2"].map(id_of).join("\n"));
    home.airlock("rm try-1").ok();
    source.airlock("fork -n 3 --name try").fails(125, "named \"try-2\" already");
    assert_eq!(home.airlock("ls -q").ok().lines().count(), 2);
    home.airlock("rm try-2").ok();
    let children: [Sandbox; 2] = source.fork();
    assert_eq!(home.airlock("snapshot ls -q").ok(), "");
    for child in &children {
        assert_eq!(child.sh("echo $A $(cat /x); hostname >/x; sync"), "1 source");
    }
    assert_eq!(source.on_disk("/x"), "source");
    for child in &children {
        assert_eq!(child.on_disk("/x"), child.id);
        child.airlock("pause").ok();
        let details = child.inspect();
        assert!(details["labels"]["team"] == "a" && details["idle_pause_ms"] == 3_600_000, "{details}");
        assert!(details["name"].is_null() && details["expires"].is_null(), "{details}");
        Cmd::new("e2fsck").arg("-fn").arg(details["disk_path"].as_str().unwrap()).ok();
    }
    home.assert_no_orphans("after a fork");
}

fn sixteen_children_draw_different_random_numbers() {
    // It was running before the fork, and draws as soon as it finds itself in a child.
    const PROGRAM: &str = "
import os, time
source = os.uname().nodename
open('/dev/shm/ready', 'w').close()
while os.uname().nodename == source:
    time.sleep(0.05)
print(os.getrandom(16).hex(), open('/etc/machine-id').read().strip(), os.uname().nodename)
";
    let source = Sandbox::create("");
    source.sh("mkfifo /dev/shm/ready");
    let process = source.python("-d", PROGRAM).ok();
    source.sh("cat /dev/shm/ready");
    let mut seen = HashSet::new();
    for child in source.fork::<16>() {
        let line = child.airlock("logs -f").arg(&process).ok();
        assert!(line.ends_with(&child.id), "{line}");
        seen.extend(line.split(' ').map(String::from));
    }
    assert_eq!(seen.len(), 3 * 16, "{seen:?}");
}

fn no_workload_runs_before_a_child_has_its_identity() {
    // Any turn that a child took under the old name would make its count differ from its siblings'.
    const PROGRAM: &str = "
import os
source, turns = os.uname().nodename, 0
open('/dev/shm/ready', 'w').close()
while os.uname().nodename == source:
    turns += 1
print(turns)
";
    let source = Sandbox::create("");
    source.sh("mkfifo /dev/shm/ready");
    let process = source.python("-d", PROGRAM).ok();
    source.sh("cat /dev/shm/ready");
    let checkpoint = source.checkpoint("");
    drop(source);
    let counts = checkpoint.fork::<3>().map(|child| child.airlock("logs -f").arg(&process).ok());
    assert!(counts[0].parse::<u64>().is_ok() && counts.iter().all(|count| *count == counts[0]), "{counts:?}");
}

fn children_share_memory_pages() {
    let source = Sandbox::create("");
    let sum = source.sh("yes | head -c 64M >/dev/shm/ballast; cksum /dev/shm/ballast");
    let children: [Sandbox; 2] = source.fork();
    for child in &children {
        assert_eq!(child.sh("cksum /dev/shm/ballast"), sum);
    }
    for child in &children {
        let mib = |field| guest_memory_kib(child.vmm_pid(), field) >> 10;
        let shared = mib("Shared_Clean:") + mib("Shared_Dirty:");
        let own = mib("Anonymous:");
        assert!(shared >= 64 && own < 32, "{shared} MiB shared, {own} MiB of its own");
    }
}

/// A field of the VMM's mapping that is as large as the guest's memory.
fn guest_memory_kib(vmm: u32, field: &str) -> u64 {
    let mappings = fs::read_to_string(format!("/proc/{vmm}/smaps")).unwrap();
    let kib = |line: &str, field| line.strip_prefix(field)?.trim().strip_suffix(" kB")?.parse::<u64>().ok();
    let mut lines = mappings.lines().skip_while(|line| kib(line, "Size:") != Some(512 << 10));
    lines.find_map(|line| kib(line, field)).expect("the guest's memory is mapped")
}
