//! What an idle sandbox gives back after it has written a large file, and what each way to get it costs a busy one.

use std::time::Duration;

use airlock_tests::{Home, Sandbox, on_firecracker, private_kib};

use crate::monitor::Monitor;
use crate::report::{at_most, figure, timed, times};
use crate::turns::{in_turns, work};

const WRITE: &str = "dd if=/dev/zero of=/big bs=1M count=300 status=none";
const REST: Duration = Duration::from_secs(90);
const ROUNDS: usize = 21;
const BALLOON_TIME: Duration = Duration::from_secs(10);
/// It starts processes, takes and frees memory, and writes and reads files.
const BUSY: &str = "
    for round in 1 2 3; do
        python3 -c 'blocks = [bytearray(100_000) for _ in range(400)]'
        dd if=/dev/zero of=/small bs=64K count=128 status=none; cat /small /small >/dev/null; rm /small
    done";
const LOW_ORDER: &str = "echo 0 >/sys/module/page_reporting/parameters/page_reporting_order";
/// By default, DAMON does nothing while half of the memory is free, and waits two minutes.
const DAMON: &str = "
    cd /sys/module/damon_reclaim/parameters
    echo 1000 >wmarks_high; echo 1000 >wmarks_mid; echo 0 >wmarks_low; echo 30000000 >min_age; echo Y >enabled";

fn held_mib(sandbox: &Sandbox) -> f64 {
    private_kib(sandbox.vmm_pid()) as f64 / 1024.0
}

pub fn bench() {
    let plain = Home::fresh();
    plain.configure("limits.reclaim_after = '1000h'");
    let ways = [
        ("by default", &Home::fresh(), "true"),
        ("with no reclaim", &plain, "true"),
        ("with single pages always reported", &plain, LOW_ORDER),
        ("with DAMON's reclaim", &plain, DAMON),
    ];
    let sandboxes = ways.map(|(_, home, set_up)| {
        let sandbox = Sandbox::create_in(home, "");
        sandbox.sh(&format!("set -e; {set_up}"));
        sandbox
    });
    let [ours, unchanged, ..] = &sandboxes;
    let fresh = figure("a fresh sandbox's own memory", "MiB", held_mib(ours));
    sandboxes.iter().rev().for_each(|sandbox| drop(sandbox.sh(WRITE)));
    std::thread::sleep(REST);
    let held = sandboxes.each_ref().map(held_mib);
    for ((way, ..), held) in ways.iter().zip(held) {
        figure(&format!("after 300 MB and 90 s, {way}"), "MiB", held);
    }
    at_most("MiB above a fresh sandbox, after the rest", held[0] - fresh, 48.0);

    times("the first busy work after the reclaim", [timed(|| ours.sh(BUSY)).0]);
    times("the first busy work with no reclaim", [timed(|| unchanged.sh(BUSY)).0]);
    let works = ways.iter().zip(&sandboxes).map(|((way, ..), sandbox)| work(way, || sandbox.sh(BUSY)));
    let busy = in_turns(works.collect(), ROUNDS, |way, taken| times(&format!("busy work, {way}"), taken));
    at_most("busy work, to with no reclaim", busy[0] / busy[1], 1.05);
    if !on_firecracker() {
        with_the_balloon(&plain);
    }
}

/// The balloon takes all but 128 MiB, and then gives it back.
fn with_the_balloon(home: &Home) {
    let others = home.entries("vms");
    let sandbox = Sandbox::create_in(home, "");
    let vm = home.entries("vms").into_iter().find(|vm| !others.contains(vm)).unwrap();
    let leave = |mib: u64| {
        let mut monitor = Monitor::at(&home.path().join("vms").join(&vm));
        monitor.run("balloon", serde_json::json!({"value": mib << 20}));
        drop(monitor);
        std::thread::sleep(BALLOON_TIME);
    };
    sandbox.sh(&format!("{BUSY}; {WRITE}; sync"));
    leave(128);
    figure("after 300 MB, with the balloon inflated", "MiB", held_mib(&sandbox));
    times("busy work, with the balloon inflated", (0..3).map(|_| timed(|| sandbox.sh(BUSY)).0));
    leave(512);
    figure("after that, with the balloon deflated", "MiB", held_mib(&sandbox));
}
