//! `checkpoint`, `rollback`, `snapshot ls` and `rm`, and `diff`.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;

use airlock_tests::{Cmd, Counter, Home, Sandbox, backend, eventually, noise};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(rollback_brings_back_memory_and_files).short(),
        test!(transfers_end_whole_across_a_checkpoint),
        test!(a_snapshot_has_a_lineage_and_outlives_it),
        test!(diff_lists_changes_since_the_template_or_a_checkpoint),
        test!(a_workload_that_will_not_freeze_gets_a_crash_consistent_snapshot),
        test!(an_agent_that_does_not_answer_gets_a_crash_consistent_snapshot).slow(),
    ]
}

fn rollback_brings_back_memory_and_files() {
    let sandbox = Sandbox::create("");
    let counter = Counter::start(&sandbox);
    counter.add(&sandbox, 3);
    sandbox.sh("echo old >/kept");
    let checkpoint = sandbox.checkpoint("");
    for _ in 0..2 {
        assert_eq!(counter.add(&sandbox, 10), 13);
        let mut exec = sandbox.exec("", "echo new | tee /kept >/added; sync; echo ready; sleep 600").start();
        assert_eq!(exec.line(), "ready");
        sandbox.rollback("", &checkpoint).ok();
        exec.finish().fails(125, "was rolled back");
        assert_eq!(sandbox.on_disk("/kept"), "old");
        assert_eq!(sandbox.sh("test ! -e /added && hostname"), sandbox.id);
    }
    sandbox.airlock("rollback").arg("nonesuch").fails(125, "\"nonesuch\"");
    assert_eq!(counter.add(&sandbox, 0), 3);
}

/// Each transfer is larger than the buffers on its way and is held up by its client, so it is under way.
fn transfers_end_whole_across_a_checkpoint() {
    let sandbox = Sandbox::create("");
    let data = noise(1, 8 << 20);
    let mut archive = tar::Builder::new(Vec::new());
    let mut header = tar::Header::new_gnu();
    header.set_size(data.len() as u64);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    archive.append_data(&mut header, "data", &data[..]).unwrap();
    let archive = archive.into_inner().unwrap();
    let (first_half, second_half) = archive.split_at(archive.len() / 2);

    let mut upload = sandbox.home.airlock("cp -").arg(format!("{}:/tmp", sandbox.id)).start();
    upload.send(first_half);
    let mut exec = sandbox.exec("", "seq 1000000").start();
    assert_eq!(exec.line(), "1");
    sandbox.checkpoint("");
    upload.send(second_half);
    upload.finish().ok();
    assert!(exec.finish().ok().lines().map(|line| line.parse().ok()).eq((2..=1_000_000).map(Some)));

    let mut download = sandbox.home.airlock("cp").arg(format!("{}:/tmp/data", sandbox.id)).arg("-").start();
    let mut received = vec![0; 512];
    download.stdout.read_exact(&mut received).unwrap();
    sandbox.checkpoint("");
    received.extend(download.finish().fails(0, "").stdout);
    assert!(Cmd::new("tar").arg("-xO").input(received).run().stdout == data);
}

fn a_snapshot_has_a_lineage_and_outlives_it() {
    let home = Home::shared();
    let source = Sandbox::create("");
    let counter = Counter::start(&source);
    source.sh("echo first >/first");
    let first = source.checkpoint("--name eldest");
    source.airlock("checkpoint --name eldest").fails(125, "named \"eldest\" already");
    let child = Sandbox { home: home.clone(), id: home.airlock("fork eldest").ok() };
    assert!(source.inspect()["parent"] == *first.id && child.inspect()["parent"] == *first.id);

    counter.add(&child, 2);
    child.airlock("pause").ok();
    let second = child.checkpoint("");
    assert_eq!(child.state(), "paused");
    let details = second.details();
    for (field, value) in [
        ("parent", &*first.id),
        ("sandbox", &child.id),
        ("template", "base"),
        ("backend", &backend()),
        ("consistency", "quiesced"),
    ] {
        assert_eq!(details[field], value, "{field}");
    }
    assert!(["vmm", "cpu", "agent"].iter().all(|field| details[field].as_str().unwrap() != ""), "{details}");
    assert!(details["memory"] == true && details["size_bytes"].as_u64() > Some(1 << 20), "{details}");
    assert!(first.details()["parent"].is_null());
    assert!(
        home.airlock("snapshot ls").ok().lines().any(|row| row.contains(&first.id) && row.contains("eldest"))
    );

    drop((source, child));
    home.airlock("snapshot rm eldest").ok();
    first.airlock("fork").fails(125, &first.id);
    let [heir] = second.fork();
    second.airlock("snapshot rm").ok();
    assert!(home.entries("snapshots").iter().all(|id| *id != first.id && *id != second.id));
    // Its own snapshot builds on the memory of one that is gone.
    heir.airlock("pause").ok();
    heir.airlock("resume").ok();
    assert_eq!((counter.add(&heir, 1), heir.on_disk("/first").as_str()), (3, "first"));
}

fn diff_lists_changes_since_the_template_or_a_checkpoint() {
    let sandbox = Sandbox::create("");
    assert_eq!(sandbox.airlock("diff").ok(), "");
    sandbox.sh("mkdir /new; echo 1 | tee /new/edited /new/gone /new/same >>/etc/issue; chmod 700 /opt
        rm -r /etc/debian_version /etc/skel");
    assert_eq!(
        sandbox.airlock("diff").ok(),
        "D /etc/debian_version\nC /etc/issue\nD /etc/skel\nA /new\nA /new/edited\nA /new/gone\nA /new/same\nC /opt"
    );

    let checkpoint = sandbox.checkpoint("");
    let since = |flags: &str| sandbox.airlock(&format!("diff {flags}")).arg(&checkpoint.id);
    assert_eq!(since("").ok(), "");
    sandbox.sh("echo 2 | tee /new/edited /etc/debian_version >>/etc/issue.net; rm /new/gone /etc/pip.conf");
    assert_eq!(
        since("").ok(),
        "A /etc/debian_version\nC /etc/issue.net\nD /etc/pip.conf\nC /new/edited\nD /new/gone"
    );
    assert_eq!(since("--json").json()[4]["path"], "/new/gone");
}

fn a_workload_that_will_not_freeze_gets_a_crash_consistent_snapshot() {
    let sandbox = Sandbox::create("");
    let folder = tempfile::tempdir().unwrap();
    let image = folder.path().join("image");
    Cmd::new("mkfs.ext4").arg("-q").arg(&image).arg("1M").ok();
    sandbox.home.airlock("cp").arg(&image).arg(format!("{}:/dev/shm/image", sandbox.id)).ok();
    // A writer to a frozen file system sleeps where the cgroup freezer can't reach it.
    sandbox.sh("modprobe loop && mount -o loop /dev/shm/image /mnt && fsfreeze -f /mnt || exit
        echo written >/mnt/file &
        until grep -q '^State:.D' /proc/$!/status; do sleep 0.1; done");

    let checkpoint = sandbox.checkpoint("");
    assert_eq!(checkpoint.details()["consistency"], "crash");
    let [child] = checkpoint.fork();
    for sandbox in [&sandbox, &child] {
        let thaw = "fsfreeze -u /mnt && until test -s /mnt/file; do sleep 0.1; done; hostname | tee /name";
        assert_eq!(sandbox.sh(thaw), sandbox.id);
    }
    assert_eq!(sandbox.checkpoint("").details()["consistency"], "quiesced");
}

fn an_agent_that_does_not_answer_gets_a_crash_consistent_snapshot() {
    // With the agent stopped, the only way to tell the host is the disk's first bytes, which ext4 leaves unused.
    const STOP_THE_AGENT: &str = "
import ctypes, os, time
ATTACH, DETACH, ALL, ptrace = 16, 17, 0x40000000, ctypes.CDLL(None).ptrace
name = next(name for name in ['vda', 'vdb'] if open(f'/sys/block/{name}/ro').read() == '0\\n')
disk = os.open(f'/dev/{name}', os.O_WRONLY | os.O_SYNC)
while not os.path.exists('/go'):
    time.sleep(0.1)
assert ptrace(ATTACH, 1, 0, 0) == 0
os.waitpid(1, ALL)
os.write(disk, b'stopped')
time.sleep(28)
ptrace(DETACH, 1, 0, 0)
";
    let sandbox = Sandbox::create("");
    let disk = File::open(sandbox.inspect()["disk_path"].as_str().unwrap()).unwrap();
    sandbox.python("-d", STOP_THE_AGENT).ok();
    let _go = sandbox.exec("", "touch /go").start();
    let mut start = [0; 7];
    eventually("the agent's stop", || disk.read_exact_at(&mut start, 0).is_ok() && start == *b"stopped");
    assert_eq!(sandbox.checkpoint("").details()["consistency"], "crash");
    // A request to freeze that it finds on waking must not leave the guest frozen.
    assert_eq!(sandbox.sh("echo thawed >/file && sync && cat /file"), "thawed");
}
