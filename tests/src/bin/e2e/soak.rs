//! Tests that take minutes.

use airlock_tests::{Folder, Home, Sandbox};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![test!(a_gibibyte_goes_in_and_out_in_constant_memory).in_lane("soak")]
}

/// Prints a process's peak memory in KiB. With `reset`, the peak first drops to what it uses now.
fn peak_script(pid: u32, reset: bool) -> String {
    let reset = if reset { format!("echo 5 > /proc/{pid}/clear_refs &&") } else { String::new() };
    format!("{reset} awk '/^VmHWM/ {{print $2}}' /proc/{pid}/status")
}

fn a_gibibyte_goes_in_and_out_in_constant_memory() {
    let home = Home::fresh();
    let host = Folder::with("head -c 1G /dev/urandom > file");
    let sandbox = Sandbox::create_in(&home, "");
    let supervisor = home.supervisor_pid();
    let peaks = |reset| {
        [sandbox.sh(&peak_script(1, reset)), host.sh(&peak_script(supervisor, reset))]
            .map(|kib| kib.parse::<i64>().unwrap())
    };
    let before = peaks(true);
    for words in ["file @/file", "@/file back"] {
        let mut copy = host.inside(sandbox.cp(words)).start();
        let mut answers = 0;
        while copy.is_running() {
            assert_eq!(sandbox.sh("echo hi"), "hi");
            answers += u32::from(copy.is_running());
        }
        copy.finish().ok();
        println!("cp {words}: {answers} commands answered beside it");
        assert!(answers > 0);
    }
    let after = peaks(false);
    let [agent, supervisor] = [0, 1].map(|at| after[at] - before[at]);
    println!("peak memory grew by {agent} KiB in the agent, and {supervisor} KiB in the supervisor");
    assert_eq!(host.sh("sha256sum < back"), host.sh("sha256sum < file"));
    assert!(agent < 32 << 10 && supervisor < 32 << 10);
}
