//! Snapshots and the host's disk: reflinks, a lack of space, and `gc`.

use std::fs;

use airlock_tests::mount::Mount;
use airlock_tests::{Counter, Home, Sandbox, noise};
use serde_json::Value;

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(with_reflinks_a_snapshot_costs_what_changed).needs_root(),
        test!(a_full_host_disk_fails_the_snapshot_and_not_the_sandbox).needs_root(),
        test!(gc_frees_only_what_nothing_refers_to),
    ]
}

fn doctor_on_reflinks(home: &Home) -> Value {
    let findings: Value = serde_json::from_slice(&home.airlock("doctor --json").run().stdout).unwrap();
    findings.as_array().unwrap().iter().find(|row| row["check"] == "reflinks").unwrap()["status"].clone()
}

fn with_reflinks_a_snapshot_costs_what_changed() {
    let mount = Mount::new("xfs", 4);
    let home = Home::fresh_in(mount.path());
    assert_eq!(doctor_on_reflinks(&home), "ok");
    let source = Sandbox::create_in(&home, "");
    // Past the page cache, so that the disk changes and the memory doesn't.
    source.sh("yes | dd of=/big bs=1M count=64 iflag=fullblock oflag=direct; echo source >/x");

    let before = mount.free_bytes();
    let checkpoint = source.checkpoint("");
    let [first, second] = checkpoint.fork();
    let used_mib = before.saturating_sub(mount.free_bytes()) >> 20;
    assert!(used_mib < 64, "three copies took {used_mib} MiB");

    first.sh("echo first | dd of=/x conv=notrunc,fsync");
    assert_eq!([source.on_disk("/x"), second.on_disk("/x")], ["source", "source"]);
}

fn a_full_host_disk_fails_the_snapshot_and_not_the_sandbox() {
    let mount = Mount::new("ext4", 2);
    let home = Home::fresh_in(mount.path());
    assert_eq!(doctor_on_reflinks(&home), "warning");
    let sandbox = Sandbox::create_in(&home, "");
    let counter = Counter::start(&sandbox);
    let earlier = sandbox.checkpoint("");
    let sum = sandbox.sh("head -c 1M /dev/urandom | tee /file /dev/shm/file | cksum; sync");

    // The first leaves room for the disk's copy, so that the space runs out halfway.
    for (leave, request) in [(64 << 20, "checkpoint"), (64 << 20, "pause"), (0, "fork"), (0, "pause")] {
        let filler = mount.fill(leave);
        sandbox.airlock(request).fails(125, "disk is full");
        drop(filler);
        counter.add(&sandbox, 1);
        home.assert_no_orphans(&format!("after a {request} with {leave} bytes free"));
    }
    assert_eq!(home.airlock("snapshot ls -q").ok(), earlier.id);

    let [child] = sandbox.fork();
    assert_eq!((counter.add(&child, 0), child.sh("cksum </dev/shm/file")), (4, sum.clone()));
    assert_eq!(child.sh("touch /writable && dd if=/file bs=1M iflag=direct | cksum"), sum);
    sandbox.rollback("", &earlier).ok();
    assert_eq!(counter.add(&sandbox, 0), 0);
}

fn gc_frees_only_what_nothing_refers_to() {
    let home = Home::fresh();
    let sandbox = Sandbox::create_in(&home, "");
    sandbox.sh("echo kept >/dev/shm/file");
    sandbox.airlock("pause").ok();
    let checkpoint = sandbox.checkpoint("");
    let gc = || home.airlock("gc --json").json()["freed_bytes"].as_u64().unwrap();
    gc();

    let strays = ["images", "boots", "vmms"].map(|folder| home.path().join(folder).join("unused"));
    for stray in &strays {
        fs::create_dir(stray).unwrap();
        fs::write(stray.join("file"), noise(1, 1 << 20)).unwrap();
    }
    assert_eq!([gc() >> 20, gc()], [3, 0]);
    assert!(strays.iter().all(|stray| !stray.exists()));

    sandbox.airlock("resume").ok();
    let [child] = checkpoint.fork();
    assert_eq!([sandbox.sh("cat /dev/shm/file"), child.sh("cat /dev/shm/file")], ["kept", "kept"]);
    assert!(!home.airlock("run -- true").fails(0, "").stderr.contains("building"));
}
