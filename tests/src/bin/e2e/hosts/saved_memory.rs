//! Saved memory after the host's kernel, CPU or VMM has changed.

use std::fs;

use airlock_tests::{Cmd, Folder, Home, Sandbox, binary, on_firecracker, on_path};

use super::vmm::HAS_VIRTUALIZATION;
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(memory_resumes_after_the_kernel_gains_a_cpu_flag).needs_root(),
        test!(memory_keeps_its_svm_until_a_cold_boot)
            .slow()
            .skip_if(on_firecracker(), "only QEMU can still offer SVM"),
        test!(memory_uses_the_firecracker_that_saved_it).skip_if(!on_firecracker(), "needs Firecracker"),
    ]
}

/// Returns a paused sandbox that has a mark in its memory alone.
fn paused(home: &Home) -> Sandbox {
    let sandbox = Sandbox::create_in(home, "");
    sandbox.sh("echo kept >/dev/shm/mark");
    sandbox.airlock("pause").ok();
    sandbox
}

fn assert_resumes(sandbox: &Sandbox) {
    sandbox.airlock("resume").ok();
    assert_eq!(sandbox.sh("cat /dev/shm/mark"), "kept");
}

fn memory_resumes_after_the_kernel_gains_a_cpu_flag() {
    let home = Home::fresh();
    let sandbox = paused(&home);
    let restart_with = |edit: &str| {
        let edited = Folder::with(&format!("sed '{edit}' /proc/cpuinfo >cpuinfo"));
        let script = r#"mount --bind cpuinfo /proc/cpuinfo && "$0" restart"#;
        let restart = Cmd::new("unshare").words("--mount sh -c").arg(script).arg(binary());
        edited.inside(restart.env("AIRLOCK_HOME", home.path())).ok();
    };
    restart_with("/^flags/s/$/ new_flag/");
    assert_resumes(&sandbox);
    sandbox.airlock("pause").ok();

    // Firecracker goes by CPUID. An emulated guest needs the same TSC rate, and so the same model.
    restart_with("/^model name/s/:.*/: Another/");
    if !on_firecracker() {
        sandbox.airlock("resume").fails(125, "and this one is Another");
        home.airlock("restart").ok();
    }
    assert_resumes(&sandbox);
}

fn memory_keeps_its_svm_until_a_cold_boot() {
    let home = Home::fresh();
    home.configure("qemu.nested = true");
    let sandbox = paused(&home);
    home.configure("");
    assert_eq!(sandbox.inspect()["nested_virtualization"], true);
    assert_resumes(&sandbox);
    sandbox.sh("modprobe kvm-amd && test -c /dev/kvm");
    let [child] = sandbox.fork();
    assert_eq!(child.inspect()["nested_virtualization"], true);

    sandbox.airlock("pause").ok();
    sandbox.airlock("resume --cold").ok();
    assert_eq!(sandbox.sh(HAS_VIRTUALIZATION), "0");
    assert_eq!(sandbox.inspect()["nested_virtualization"], false);
}

/// `other-firecracker` is a release with another snapshot format. Without one, a copy with another hash stands in.
fn memory_uses_the_firecracker_that_saved_it() {
    let home = Home::fresh();
    let sandbox = paused(&home);
    let first = on_path("firecracker").unwrap();
    let other = on_path("other-firecracker");
    let upgrade =
        Folder::with(&format!("cp {:?} firecracker && echo >>firecracker", other.as_ref().unwrap_or(&first)));
    home.configure(&format!("firecracker.binary = {:?}", upgrade.join("firecracker")));
    let binary_of = |sandbox: &Sandbox| fs::read(format!("/proc/{}/exe", sandbox.vmm_pid())).unwrap();

    let newer = Sandbox::create_in(&home, "");
    assert!(binary_of(&newer) == fs::read(upgrade.join("firecracker")).unwrap());
    home.airlock("gc").ok();
    assert_resumes(&sandbox);
    assert!(binary_of(&sandbox) == fs::read(&first).unwrap());

    sandbox.airlock("pause").ok();
    for copy in home.entries("vmms").iter().map(|id| home.path().join("vmms").join(id)) {
        if fs::read(copy.join("firecracker")).unwrap() == fs::read(&first).unwrap() {
            fs::remove_dir_all(copy).unwrap();
        }
    }
    if other.is_some() {
        sandbox.airlock("resume").fails(125, "name that release as `binary` under [firecracker]");
        home.configure("");
    }
    assert_resumes(&sandbox);
}
