//! Snapshots and the host's disk: what they cost, and what comes back.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use airlock_tests::mount::Mount;
use airlock_tests::{Cmd, Home, Sandbox, eventually, noise, on_firecracker, private_kib};
use serde_json::Value;

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    let lacks_discard = on_firecracker() && Cmd::new("firecracker").arg("--version").ok().contains("v1.16.");
    vec![
        test!(with_reflinks_a_snapshot_costs_what_changed).needs_root(),
        test!(a_checkpoint_stores_no_page_twice).slow().needs_root(),
        test!(freed_memory_is_not_stored),
        test!(what_a_guest_deletes_goes_back_to_the_host)
            .slow()
            .skip_if(lacks_discard, "needs Firecracker 1.17"),
        test!(discards_do_not_count_against_the_disks_rate)
            .slow()
            .skip_if(lacks_discard, "needs Firecracker 1.17"),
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
    home.airlock("storage init").fails(0, "needs no store");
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

fn mib_of(path: impl AsRef<Path>) -> u64 {
    fs::metadata(path).unwrap().blocks() >> 11
}

fn what_a_guest_deletes_goes_back_to_the_host() {
    let sandbox = Sandbox::create("");
    let disk = sandbox.inspect()["disk_path"].as_str().unwrap().to_owned();
    for _ in 0..2 {
        sandbox.write_file("/file", 300).ok();
        assert!(mib_of(&disk) >= 300);
        sandbox.sh("rm /file");
        eventually("the space's return", || mib_of(&disk) < 20);
    }
}

fn discards_do_not_count_against_the_disks_rate() {
    let sandbox = Sandbox::create("--disk 512G");
    // Counted as writes, these bytes would hold the drive up for longer than any test may take.
    let trimmed = sandbox
        .sh("mount $(grep -lx 0 /sys/block/vd*/ro | sed 's|/sys/block|/dev|; s|/ro||') /mnt; fstrim -v /mnt");
    assert!(trimmed.contains("GiB"), "{trimmed}");
    sandbox.sh("echo written | dd of=/x conv=fsync");
    assert_eq!(sandbox.on_disk("/x"), "written");
}

fn freed_memory_is_not_stored() {
    let sandbox = Sandbox::create("");
    let before = mib_of(sandbox.checkpoint("").file("memory"));
    let vmm = sandbox.vmm_pid();
    sandbox.sh("yes | head -c 150M >/dev/shm/file");
    let full_kib = private_kib(vmm);
    sandbox.sh("rm /dev/shm/file");
    // The guest reports free memory a few seconds later, and only in whole pieces of 2 MiB.
    eventually("the memory's return", || private_kib(vmm) < full_kib - (100 << 10));
    let after = mib_of(sandbox.checkpoint("").file("memory"));
    println!("the memory's file grew from {before} to {after} MiB");
    assert!(after < before + 60);
}

fn a_checkpoint_stores_no_page_twice() {
    let home = Home::fresh().with_store();
    let sandbox = Sandbox::create_in(&home, "");
    let sum = sandbox.sh("head -c 60M /dev/urandom | tee /dev/shm/file | cksum");
    let first = sandbox.checkpoint("");
    let unique = || home.storage_bytes("apparent") - home.storage_bytes("shared");
    let before = unique();
    let second = sandbox.checkpoint("");
    let added_mib = unique().saturating_sub(before) >> 20;
    assert!(added_mib < 8, "the second took {added_mib} MiB");

    sandbox.sh("printf x | dd of=/dev/shm/file seek=1 bs=1M conv=notrunc");
    let changed = sandbox.sh("cksum </dev/shm/file");
    let third = sandbox.checkpoint("");
    drop(first);
    assert_eq!([&second, &third].map(|at| at.fork::<1>()[0].sh("cksum </dev/shm/file")), [sum, changed]);
    assert_eq!(home.airlock("snapshot verify").ok().lines().count(), 2);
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
