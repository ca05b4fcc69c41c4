//! Reports the host's settings that Firecracker's guide to production hosts asks for, and that only the host's
//! owner can change.

use std::fs;
use std::path::Path;

use crate::finding::Finding;

/// `root` is the folder that holds `sys` and `proc`.
pub fn examine(root: &Path) -> Vec<(&'static str, Finding)> {
    let read = |path: &str| fs::read_to_string(root.join(path)).unwrap_or_default();
    let check = |is_risky: bool, warning: &str, good: &str| {
        if is_risky { Finding::Warning(warning.into()) } else { Finding::Good(good.into()) }
    };
    let flaws =
        fs::read_dir(root.join("sys/devices/system/cpu/vulnerabilities")).into_iter().flatten().flatten();
    let mut unmitigated: Vec<String> = flaws
        .filter(|flaw| fs::read_to_string(flaw.path()).is_ok_and(|state| state.starts_with("Vulnerable")))
        .map(|flaw| flaw.file_name().to_string_lossy().into())
        .collect();
    unmitigated.sort();
    let smt = check(
        read("sys/devices/system/cpu/smt/active").trim() == "1",
        "on, so guests that share a core can spy on each other; for strangers' code, boot the host with nosmt",
        "not active",
    );
    let ksm = check(
        read("sys/kernel/mm/ksm/run").trim() == "1",
        "on, and merged pages leak what they hold; write 2 to /sys/kernel/mm/ksm/run",
        "not running",
    );
    let swap = check(
        // zram holds its pages in memory.
        read("proc/swaps").lines().skip(1).any(|device| !device.starts_with("/dev/zram")),
        "on, so a VMM that has no cgroup v2 can leave a guest's memory on disk; turn it off, or encrypt it",
        "none on a disk",
    );
    let mitigations = check(
        !unmitigated.is_empty(),
        &format!("the kernel reports none for {}; update it and the microcode", unmitigated.join(", ")),
        "the kernel reports no CPU flaw as unmitigated",
    );
    vec![("smt", smt), ("ksm", ksm), ("swap", swap), ("mitigations", mitigations)]
}

#[test]
fn each_risky_setting_is_a_warning() {
    let root = tempfile::tempdir().unwrap();
    let warned_after = |path: &str, text: &str| {
        let path = root.path().join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, text)).unwrap();
        let findings = examine(root.path()).into_iter();
        Vec::from_iter(
            findings.filter(|(_, found)| matches!(found, Finding::Warning(_))).map(|(name, _)| name),
        )
    };
    assert!(warned_after("proc/swaps", "Filename Type\n/dev/zram0 partition\n").is_empty());
    assert!(warned_after("sys/devices/system/cpu/vulnerabilities/mds", "Not affected\n").is_empty());
    assert_eq!(warned_after("sys/devices/system/cpu/smt/active", "1\n"), ["smt"]);
    assert_eq!(warned_after("sys/kernel/mm/ksm/run", "1\n"), ["smt", "ksm"]);
    assert_eq!(warned_after("proc/swaps", "Filename Type\n/swap.img file\n"), ["smt", "ksm", "swap"]);
    assert_eq!(
        warned_after("sys/devices/system/cpu/vulnerabilities/mds", "Vulnerable: no microcode").len(),
        4
    );
}
