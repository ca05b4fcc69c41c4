//! Guests that stop, hang or lie.

use airlock_tests::{Home, Sandbox, eventually, on_firecracker, private_kib, signal, tar_of};
use rustix::process::Signal;

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_guest_that_stops_is_shown_with_its_cause_and_keeps_its_files),
        test!(a_hung_guest_is_noticed_and_can_be_booted_or_removed).slow(),
        test!(noise_on_the_control_link_costs_bounded_memory),
    ]
}

fn a_guest_that_stops_is_shown_with_its_cause_and_keeps_its_files() {
    let sandbox = Sandbox::create("");
    for (key, cause) in [("c", "kernel panicked"), ("o", "powered off")] {
        sandbox.cp("- @/").input(tar_of(key, cause.as_bytes())).ok();
        sandbox.exec("", &format!("echo {key} >/proc/sysrq-trigger; sleep 600")).fails(125, cause);
        let details = sandbox.inspect();
        assert!(
            details["state"] == "lost" && details["cause"].as_str().unwrap().contains(cause),
            "{details}"
        );
        sandbox.airlock("resume --cold").ok();
        assert_eq!(sandbox.sh(&format!("cat /{key}")), cause);
    }
}

fn a_hung_guest_is_noticed_and_can_be_booted_or_removed() {
    let home = Home::fresh();
    home.configure(if on_firecracker() { "limits.hang_after = '20s'" } else { "limits.hang_after = '5s'" });
    let [thawed, booted, removed] = [(); 3].map(|()| Sandbox::create_in(&home, ""));
    booted.sh("echo kept >/file; sync");
    let mut caller = thawed.exec("", "echo ready; sleep 600").start();
    assert_eq!(caller.line(), "ready");
    [&thawed, &booted, &removed].iter().for_each(|sandbox| signal(sandbox.vmm_pid(), Signal::STOP));
    // It waits on a VMM that will never answer, and the removal queues behind it.
    let pause = removed.airlock("pause").start();

    caller.finish().fails(125, "is hung");
    thawed.exec("", "true").fails(125, "resume --cold");
    thawed.airlock("resize --cold --disk 1G").fails(125, "can't shrink");
    assert_eq!(thawed.state(), "hung");
    signal(thawed.vmm_pid(), Signal::CONT);
    eventually("an answer", || thawed.state() == "running");
    assert_eq!(thawed.sh("pgrep -c sleep"), "1");

    eventually("the hang", || booted.state() == "hung");
    booted.airlock("resume --cold").ok();
    assert_eq!(booted.sh("cat /file"), "kept");

    removed.airlock("rm").ok();
    pause.finish().fails(125, "not paused");
    home.assert_no_orphans("after hangs");
}

/// Root takes the agent's ends of its links, and writes to them: random bytes, frames of the greatest length
/// that HTTP/2 has, and a header block that never ends.
const NOISE: &str = r#"
import ctypes, os, random, select, time
agent, call = os.pidfd_open(1), ctypes.CDLL(None).syscall
def links():
    for fd in os.listdir("/proc/1/fd"):
        try:
            if os.readlink(f"/proc/1/fd/{fd}").startswith(("/dev/vport", "socket:")):
                yield call(438, agent, int(fd), 0)
        except OSError:
            pass
random.seed(9)
sent = 0
for noise in [random.randbytes(1 << 16), b"\xff\xff\xff\0\0\0\0\0\1" * 7000, b"\0\0\0\x09\0\0\0\0\1" * 7000] * 5:
    time.sleep(0.2)
    for link in links():
        try:
            for _ in range(16):
                sent += os.write(link, noise) if select.select([], [link], [], 0.01)[1] else 0
            os.close(link)
        except (OSError, ValueError):
            pass
print(sent, file=open("/sent", "w"))
"#;

fn noise_on_the_control_link_costs_bounded_memory() {
    let home = Home::fresh();
    let [liar, neighbour] = [(); 2].map(|()| Sandbox::create_in(&home, ""));
    let supervisor = home.supervisor_pid();
    let before = private_kib(supervisor);
    // Its own attachment keeps the host coming back with a new link. Whether that survives is the guest's affair.
    let lying = liar.python("", NOISE).start();
    assert_eq!(neighbour.sh("echo hi"), "hi");
    lying.finish();
    liar.until("test $(cat /sent) -gt 100000");
    assert_eq!((home.supervisor_pid(), neighbour.sh("echo hi").as_str()), (supervisor, "hi"));
    assert!(private_kib(supervisor) < before + (32 << 10));
}
