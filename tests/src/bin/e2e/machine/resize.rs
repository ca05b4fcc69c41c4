//! `resize`, and forks of another size.

use std::os::unix::fs::MetadataExt;

use airlock_tests::{Cmd, Folder, Home, Sandbox};

use super::{example, named, on_host};
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_full_disk_grows_while_the_sandbox_runs).short(),
        test!(a_cold_boot_changes_cpus_and_memory).slow(),
        test!(a_resize_survives_the_supervisors_death),
    ]
}

fn disk_mib(sandbox: &Sandbox) -> u64 {
    sandbox.sh("df -m --output=size / | tail -n 1").trim().parse().unwrap()
}

fn disk_path(sandbox: &Sandbox) -> String {
    sandbox.inspect()["disk_path"].as_str().unwrap().into()
}

fn a_full_disk_grows_while_the_sandbox_runs() {
    let sandbox = Sandbox::create("--disk 64M");
    let small = sandbox.checkpoint("");
    sandbox.exec("", "cat /dev/zero >/full").fails(1, "No space left");
    sandbox.airlock("resize --cold").ok();
    let process = sandbox.exec("-d", "exec sleep 3600").ok();
    // This size needs more blocks of group descriptors.
    sandbox.airlock("resize --disk 200G").ok();
    assert!(disk_mib(&sandbox) > 195_000);
    assert_eq!(sandbox.sh("dmesg | grep -iE 'ext4.*(warning|error|invalid)' || true"), "");
    assert!(std::fs::metadata(disk_path(&sandbox)).unwrap().blocks() < 100 << 11, "the disk stays sparse");
    sandbox.sh("head -c 20M /dev/zero >>/full");
    assert_eq!(sandbox.process(&process)["state"], "running");

    sandbox.airlock("resize --disk 1G").fails(125, "can't shrink");
    sandbox.airlock("resize --memory 1G --disk 300G").fails(125, "add --cold");
    sandbox.airlock("fork --disk 300G").fails(125, "add --cold");
    sandbox.airlock("resize").fails(125, "--disk");
    let [child] = sandbox.fork();
    child.sh("head -c 20M /dev/zero >>/full && sync");
    child.airlock("pause").ok();
    child.airlock("resize --disk 300G").fails(125, "is paused");
    let check = Cmd::new("e2fsck").env("PATH", std::env::var("PATH").unwrap() + ":/usr/sbin:/sbin");
    check.arg("-fn").arg(disk_path(&child)).ok();

    sandbox.rollback("", &small).ok();
    assert!(disk_mib(&sandbox) < 64 && sandbox.inspect()["disk_bytes"] == 64 << 20);
}

fn a_cold_boot_changes_cpus_and_memory() {
    let home = Home::fresh();
    let printed = on_host(&home, &Folder::with(""), example("Resizing")).ok();
    let [source, child] = ["small", printed.lines().last().unwrap()].map(|name| named(&home, name));
    assert_eq!([disk_mib(&source), disk_mib(&child)].map(|mib| mib.div_ceil(1024)), [20, 40]);
    assert_eq!(child.sh("nproc; awk '/MemTotal/ { print ($2 > 900000) }' /proc/meminfo"), "2\n1");

    let process = source.exec("-d", "exec sleep 3600").ok();
    home.configure("[limits]\nmemory = '3G'");
    source.airlock("resize --cold --memory 4G").fails(125, "this host's limit");
    assert_eq!(source.process(&process)["state"], "running");
}

fn a_resize_survives_the_supervisors_death() {
    let home = Home::fresh();
    let sandbox = Sandbox::create_in(&home, "");
    for (point, recorded_gib) in [("resize.lengthened", 8u64), ("resize.recorded", 9)] {
        home.crash_at(point, &format!("resize --disk 9G {}", sandbox.id));
        assert_eq!(sandbox.inspect()["disk_bytes"], recorded_gib << 30);
        sandbox.checkpoint("").fork::<1>()[0].sh("echo written | dd of=/file conv=fsync");
    }
    sandbox.airlock("resize --disk 9G").ok();
    assert!(disk_mib(&sandbox) > 8500);
}
