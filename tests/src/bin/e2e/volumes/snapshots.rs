//! Mounts and open files, through snapshots, cut links and the supervisor's death.

use std::fs::{self, File};

use airlock_tests::{Checkpoint, Folder, Sandbox, eventually, is_alive, link};

use super::{volume_folder, with_volume};
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(open_files_last_through_forks_pauses_and_rollbacks).short(),
        test!(no_write_is_lost_or_repeated_while_all_else_is_interrupted).needs_root(),
        test!(a_change_happens_once_wherever_the_supervisor_dies),
        test!(a_stuck_volume_delays_a_snapshot_and_loses_nothing),
        test!(a_fork_writes_no_mapped_page_again),
        test!(an_export_carries_no_mount).slow(),
    ]
}

/// It holds a log open, and a file that has no name. For each word that it is sent, it appends to both.
const HOLDER: &str = "
    exec 3>>/data/log 4>/data/unnamed 5</data/unnamed; rm /data/unnamed; mkfifo /words /done
    while read word </words; do echo $word >&3; echo $word >&4; cat <&5 >/done; done";

fn say(sandbox: &Sandbox, word: &str) {
    assert_eq!(sandbox.sh(&format!("echo {word} >/words; cat /done")), word);
}

fn open_files_last_through_forks_pauses_and_rollbacks() {
    let sandbox = with_volume("");
    sandbox.exec("-d", HOLDER).ok();
    sandbox.until("test -p /done");
    let checkpoint = sandbox.checkpoint("");
    assert_eq!(checkpoint.details()["consistency"], "quiesced");
    say(&sandbox, "again");
    sandbox.rollback("", &checkpoint).ok();
    say(&sandbox, "again");
    let [child] = sandbox.fork();
    say(&child, "child");
    sandbox.airlock("pause").ok();
    say(&child, "alone");
    sandbox.airlock("resume").ok();
    say(&sandbox, "resumed");
    sandbox.home.airlock("restart").ok();
    say(&sandbox, "adopted");
    child.airlock("resize --cold").ok();
    assert_eq!(child.sh("echo booted >>/data/log; ls -A /data"), "log");
    assert_eq!(sandbox.sh("xargs </data/log"), "again again child alone resumed adopted booted");
}

/// Each record goes to the log, and through steps that would each fail if they were done twice.
const WRITER: &str = "
import os, sys
log, count = os.open('/data/log', os.O_WRONLY | os.O_APPEND | os.O_CREAT), 0
while not os.path.exists('/stop'):
    os.write(log, (b'%07d' % count).ljust(40_000 if count % 2 else 8) + b'\\n')
    os.mkdir('/data/a'); os.rename('/data/a', '/data/b'); os.rmdir('/data/b')
    count += 1
os.close(log)
print(count)";

fn no_write_is_lost_or_repeated_while_all_else_is_interrupted() {
    let sandbox = with_volume("");
    let home = &sandbox.home;
    let log = volume_folder(home).join("files/log");
    let writer = sandbox.python("-d", WRITER).ok();
    let len = || log.metadata().map_or(0, |log| log.len());
    for step in ["cut", "checkpoint", "kill", "cut", "pause", "kill", "restart", "cut"].repeat(2) {
        let before = len();
        eventually("more writes", || {
            len() > before + 50_000 || sandbox.process(&writer)["state"] != "running"
        });
        match step {
            "cut" => eventually("a link to cut", || link::cut(home.supervisor_pid())),
            "checkpoint" => drop(sandbox.checkpoint("")),
            "kill" => home.kill_supervisor(),
            "pause" => drop([sandbox.airlock("pause").ok(), sandbox.airlock("resume").ok()]),
            _ => drop(home.airlock(step).ok()),
        }
        sandbox.sh("true");
    }
    sandbox.sh("touch /stop");
    let count: usize = sandbox.airlock("logs -f").arg(&writer).ok().parse().unwrap();
    let written = fs::read_to_string(log).unwrap();
    assert!(written.lines().map(|line| line.trim().parse::<usize>().unwrap()).eq(0..count));
}

fn a_change_happens_once_wherever_the_supervisor_dies() {
    let sandbox = with_volume("");
    let home = &sandbox.home;
    sandbox.sh("touch /data/log");
    for point in ["volume.begun", "volume.changed", "volume.recorded"] {
        for change in ["echo line >>log", "mkdir a", "mv a b", "rmdir b"] {
            home.kill_supervisor();
            home.airlock("ls").env("AIRLOCK_CRASH_AT", point).ok();
            let supervisor = home.supervisor_pid();
            sandbox.exec("-d -w /data", &format!("{change}; echo $? >/status")).run();
            eventually(point, || !is_alive(supervisor));
            sandbox.until("test -s /status");
            assert_eq!(sandbox.sh("cat /status; rm /status"), "0", "{change} at {point}");
        }
    }
    assert_eq!(sandbox.sh("ls /data; wc -l </data/log"), "log\n3");
}

fn a_stuck_volume_delays_a_snapshot_and_loses_nothing() {
    let sandbox = with_volume("");
    sandbox.sh("touch /data/log");
    // Every change waits for this lock.
    let stuck = File::open(volume_folder(&sandbox.home).join("usage")).unwrap();
    stuck.lock().unwrap();
    let writer = sandbox.exec("-d", "echo once >>/data/log").ok();
    sandbox.until("grep -q request_wait_answer /proc/[0-9]*/wchan");
    assert_eq!(sandbox.checkpoint("").details()["consistency"], "crash");
    sandbox.airlock("pause").ok();
    sandbox.airlock("resume").ok();
    drop(stuck);
    sandbox.ended(&writer);
    assert_eq!(sandbox.sh("cat /data/log"), "once");
}

const MAPPER: &str = "
import mmap, os, time
file = os.open('/data/mapped', os.O_RDWR | os.O_CREAT)
os.ftruncate(file, 8 << 20)
pages = mmap.mmap(file, 0)
pages[::8192] = b'x' * 1024
os.mkdir('/written')
time.sleep(9999)";

fn a_fork_writes_no_mapped_page_again() {
    let sandbox = with_volume("");
    let file = volume_folder(&sandbox.home).join("files/mapped");
    let written = || fs::read(&file).unwrap().into_iter().filter(|&byte| byte == b'x').count();
    sandbox.python("-d", MAPPER).ok();
    sandbox.until("test -d /written");
    let checkpoint = sandbox.checkpoint("");
    assert_eq!((checkpoint.details()["consistency"].as_str(), written()), (Some("quiesced"), 1024));
    fs::write(&file, vec![0; 8 << 20]).unwrap();
    let [child] = checkpoint.fork();
    child.sh("sync; df /data");
    assert_eq!(written(), 0);
}

fn an_export_carries_no_mount() {
    let sandbox = with_volume("");
    let home = &sandbox.home;
    let folder = Folder::with("");
    sandbox.sh("echo private >/data/file");
    folder.inside(sandbox.checkpoint("").airlock("snapshot export").arg("file")).ok();
    let imported = Checkpoint {
        home: home.clone(),
        id: folder.inside(home.airlock("snapshot import --trust file")).ok(),
    };
    let [child] = imported.fork();
    assert_eq!((child.inspect()["mounts"].to_string(), child.sh("ls /data")), ("[]".into(), String::new()));
}
