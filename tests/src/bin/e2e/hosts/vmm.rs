//! What a VMM and its guest get from the host, and what happens when KVM is denied.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant, UNIX_EPOCH};

use airlock_tests::mount::Mount;
use airlock_tests::{Cmd, Home, Sandbox, backend, eventually, on_firecracker};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    let on_kvm = |test: Test| test.needs_root().skip_if(!on_firecracker(), "needs Firecracker");
    vec![
        test!(a_guest_gets_no_vmx_or_svm).short(),
        test!(an_unjailed_vmm_connects_to_no_socket).short(),
        test!(a_guests_clock_follows_the_hosts),
        test!(reads_of_the_image_are_bounded),
        test!(shutdown_pauses_vms_that_have_no_supervisor),
        on_kvm(test!(a_denied_kvm_warns_at_each_create_until_it_works)),
        on_kvm(test!(a_home_on_a_nodev_mount_is_named)),
        on_kvm(test!(the_timer_thread_is_in_its_vms_cgroup)),
    ]
}

pub const HAS_VIRTUALIZATION: &str = "grep -cwE 'svm|vmx' /proc/cpuinfo || true";

fn a_guest_gets_no_vmx_or_svm() {
    let sandbox = Sandbox::create("");
    assert_eq!(sandbox.sh(HAS_VIRTUALIZATION), "0");
    sandbox.sh("! modprobe kvm-amd && ! modprobe kvm-intel && test ! -e /dev/kvm");
    assert_eq!(sandbox.inspect()["nested_virtualization"], false);
}

/// This stands in for a VMM that a guest has taken over. It prints the ways out that worked.
const TAKEN_OVER: &str = r#"#!/usr/bin/python3
import sys
from socket import *
if sys.argv[1].endswith("version"):
    sys.exit(print("9.9.9"))
def works(way):
    try:
        way()
        return True
    except PermissionError:
        return False
ways = {
    "listen": lambda: socket(AF_UNIX).close(),
    "connect": lambda: socket(AF_UNIX).connect("HOME/airlock.sock"),
    "datagram": lambda: socket(AF_UNIX, SOCK_DGRAM),
    "raw": lambda: socket(AF_UNIX, SOCK_RAW),
    "pair": lambda: socketpair(AF_UNIX, SOCK_DGRAM),
    "udp": lambda: socket(AF_INET, SOCK_DGRAM),
    "tcp": lambda: socket(AF_INET),
}
sys.exit(f"it could {[name for name, way in ways.items() if works(way)]}")
"#;

fn an_unjailed_vmm_connects_to_no_socket() {
    let home = Home::unprivileged();
    let vmm = home.path().with_file_name("vmm");
    let script = TAKEN_OVER.replace("HOME", home.path().to_str().unwrap());
    Cmd::new("dd").arg(format!("of={}", vmm.display())).input(script).ok();
    fs::set_permissions(&vmm, fs::Permissions::from_mode(0o755)).unwrap();
    home.configure(&format!("{}.binary = {vmm:?}", backend()));
    home.airlock("create").fails(125, "it could ['listen']");
    Cmd::new(&vmm)
        .arg("unconfined")
        .fails(1, "['listen', 'connect', 'datagram', 'raw', 'pair', 'udp', 'tcp']");
}

/// A guest's clock is an hour behind after its host was suspended for an hour.
fn a_guests_clock_follows_the_hosts() {
    let sandbox = Sandbox::create("");
    let now = || UNIX_EPOCH.elapsed().unwrap().as_secs();
    for shift in ["-1 hour", "+1 hour"] {
        sandbox.sh(&format!("date -s '{shift}'"));
        eventually("the right time", || {
            // Requests to the sandbox must not put the check off.
            sandbox.airlock("egress set --clear").ok();
            let before = now();
            let guest = sandbox.sh("date +%s").parse().unwrap();
            (before - 1..=now() + 1).contains(&guest)
        });
    }
}

fn reads_of_the_image_are_bounded() {
    let home = Home::fresh();
    let sandbox = Sandbox::create_in(&home, "");
    sandbox.airlock("pause").ok();
    home.configure("limits.disk_rate = '4M'");
    sandbox.airlock("resume").ok();
    let start = Instant::now();
    sandbox.sh("for drive in /sys/block/vd?; do [ $(cat $drive/ro) = 0 ] || image=/dev/${drive##*/}; done
        dd if=$image of=/dev/null bs=128K count=256 iflag=direct");
    // Only a lower bound, which no slow host can break.
    assert!(start.elapsed() > Duration::from_secs(6));
}

fn shutdown_pauses_vms_that_have_no_supervisor() {
    let home = Home::fresh();
    let sandbox = Sandbox::create_in(&home, "");
    home.kill_supervisor();
    home.airlock("shutdown").ok();
    assert_eq!(home.vmm_pids(), [0; 0]);
    assert_eq!(sandbox.state(), "paused");
}

/// The user gets a device node of its own, so the host's keeps its mode.
fn a_denied_kvm_warns_at_each_create_until_it_works() {
    let nodes = Mount::new("ext4", 1);
    let kvm = nodes.path().join("kvm");
    Cmd::new("mknod").words("-m 600").arg(&kvm).words("c 10 232").ok();
    let home = Home::unprivileged_on(&format!("mount --bind {kvm:?} /dev/kvm")).with_images();
    // The choice comes before the template is looked for, so this needs no QEMU.
    for _ in 0..2 {
        home.airlock("--backend auto create --template none")
            .fails(125, "using QEMU, since this user may not open");
    }
    let supervisor = home.supervisor_pid();
    assert!(
        home.airlock("--backend auto doctor").run().text().contains("using QEMU, since this user may not")
    );

    fs::set_permissions(&kvm, fs::Permissions::from_mode(0o666)).unwrap();
    let created = home.airlock("--backend auto create").fails(0, "using Firecracker");
    let sandbox = Sandbox { id: created.text(), home };
    assert_eq!(sandbox.inspect()["backend"], "firecracker");
    assert_eq!(sandbox.home.supervisor_pid(), supervisor);
}

fn a_home_on_a_nodev_mount_is_named() {
    let mount = Mount::new("ext4", 2);
    let remount =
        |option: &str| Cmd::new("mount").words(&format!("-o remount,{option}")).arg(mount.path()).ok();
    let home = Home::fresh_in(mount.path());
    remount("nodev");
    home.airlock("create").fails(125, "AIRLOCK_HOME is on a nodev mount");
    assert!(home.airlock("doctor").fails(1, "").text().contains("AIRLOCK_HOME is on a nodev mount"));
    remount("dev");
    home.airlock("run -- true").ok();
}

fn the_timer_thread_is_in_its_vms_cgroup() {
    let sandbox = Sandbox::create("");
    let vmm = sandbox.vmm_pid();
    let thread = Cmd::new("pgrep").arg("-x").arg(format!("kvm-pit/{vmm}")).ok();
    let cgroup = |pid: &str| fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    let own = |pid: &str| {
        Vec::from_iter(cgroup(pid).lines().filter(|line| line.contains("/airlock/")).map(String::from))
    };
    eventually("the move", || !own(&thread).is_empty() && own(&thread) == own(&vmm.to_string()));
}
