//! What branching costs in a new home with no set-up, and what the block store costs a guest's I/O.

use std::time::Duration;

use airlock_tests::{Checkpoint, Home, Sandbox, is_root};

use crate::report::{at_least, at_most, line, samples, skipped, timed, times};

const MIB: f64 = (1 << 20) as f64;

fn new_home() -> Home {
    let home = Home::unprepared();
    line(format_args!("  storage: {}", home.airlock("storage status --json").json()["kind"]));
    home
}

fn is_lane() -> bool {
    airlock_tests::on_firecracker() && !crate::is_native()
}

/// The file goes through the guest's page cache, so the memory is full too, as in a real project.
fn with_written(home: &Home, gib: u64) -> Sandbox {
    let sandbox = Sandbox::create_in(home, "--disk 16G");
    sandbox.write_file("/big", gib << 10).ok();
    sandbox
}

fn small_change(sandbox: &Sandbox) {
    sandbox.sh("echo x >>/small");
}

/// Returns the time that `work` takes, the MiB that it adds to the host's disk, and its result.
fn cost<T>(home: &Home, work: impl FnOnce() -> T) -> (Duration, f64, T) {
    // Blocks that were freed and not yet given back would hide what is added.
    home.airlock("gc").ok();
    let before = home.storage_bytes("real");
    let (time, result) = timed(work);
    (time, (home.storage_bytes("real") as f64 - before as f64) / MIB, result)
}

pub fn disk() {
    let home = new_home();
    let sizes = if is_lane() { &[0, 1][..] } else { &[0, 1, 10] };
    let sandboxes: Vec<_> = sizes.iter().map(|&gib| with_written(&home, gib)).collect();
    let mut kept = Vec::new();
    for (gib, sandbox) in sizes.iter().zip(&sandboxes) {
        let (time, checkpoint) = timed(|| sandbox.checkpoint(""));
        times(&format!("{gib} GiB written: the first checkpoint"), [time]);
        kept.push(checkpoint);
    }
    let mut compare =
        |what: &str, rounds: usize, max_mib: f64, work: fn(&Sandbox) -> (Vec<Checkpoint>, Vec<Sandbox>)| {
            // The sizes take turns, so that a drift in the host's speed affects all.
            let mut costs = vec![Vec::new(); sizes.len()];
            for (at, sandbox) in sandboxes.iter().enumerate().cycle().take(rounds * sizes.len()) {
                small_change(sandbox);
                let (time, mib, (checkpoints, _children)) = cost(&home, || work(sandbox));
                costs[at].push((time, mib));
                kept.extend(checkpoints);
            }
            let mut empty = 0.0;
            for (&gib, costs) in sizes.iter().zip(costs) {
                let time = times(&format!("{gib} GiB written: {what}"), costs.iter().map(|cost| cost.0));
                let mib = samples("  adds to the host's disk", "MiB", costs.iter().map(|cost| cost.1));
                if gib == 0 {
                    empty = time;
                    continue;
                }
                at_most(&format!("{what} at {gib} GiB, in MiB"), mib, max_mib);
                at_most(&format!("{what} at {gib} GiB, to an empty sandbox's"), time / empty, 1.5);
            }
        };
    compare("a checkpoint", 9, 8.0, |sandbox| (vec![sandbox.checkpoint("")], Vec::new()));
    compare("8 forks", 3, 32.0, |sandbox| (Vec::new(), sandbox.fork::<8>().into()));
}

/// Each rollback goes to a new checkpoint, none of whose memory the host has cached.
pub fn rollback() {
    let home = new_home();
    for gib in if is_lane() { &[1][..] } else { &[1, 10] } {
        let sandbox = with_written(&home, *gib);
        let mut kept = Vec::new();
        let rounds = [(); 9].map(|()| {
            small_change(&sandbox);
            kept.push(sandbox.checkpoint(""));
            let create = timed(|| Sandbox::create_in(&home, "--disk 16G")).0;
            [timed(|| sandbox.rollback("", kept.last().unwrap()).ok()).0, create]
        });
        let rollback = times(&format!("{gib} GiB written: a rollback"), rounds.map(|round| round[0]));
        let create = times("a create with no pool", rounds.map(|round| round[1]));
        at_most(&format!("a rollback at {gib} GiB, to a create"), rollback / create, 1.25);
    }
}

/// Two sandboxes take turns, one around its 10th checkpoint and one around its 200th.
pub fn series() {
    let home = new_home();
    // The younger sandbox waits for the older, and would meanwhile give back the memory that its checkpoints hash.
    home.configure("limits.reclaim_after = '1000h'");
    let mut kept = Vec::new();
    let mut step = |sandbox: &Sandbox| {
        small_change(sandbox);
        let (time, checkpoint) = timed(|| sandbox.checkpoint(""));
        kept.push(checkpoint);
        time
    };
    let [young, old] = [10, 200].map(|count| {
        let sandbox = with_written(&home, 1);
        (0..count - 6).for_each(|_| _ = step(&sandbox));
        sandbox
    });
    let rounds = [(); 11].map(|()| [step(&young), step(&old)]);
    let tenth = times("checkpoints 5 to 15", rounds.map(|round| round[0]));
    let last = times("checkpoints 195 to 205", rounds.map(|round| round[1]));
    at_most("the 200th checkpoint, to the 10th", last / tenth, 1.25);
}

const WORKLOADS: [(&str, &str); 3] = [
    ("sequential writes", "dd if=/dev/zero of=/big$0 bs=1M count=256 conv=fsync"),
    ("sequential reads", "dd if=/big$0 of=/dev/null bs=1M iflag=direct"),
    ("small files", "mkdir /small$0 && cd /small$0 && head -c 8M /big$0 | split -a 4 -b 4K && sync"),
];

pub fn io() {
    if !is_root() {
        return skipped("I/O on the store", "needs root");
    }
    let sandboxes = [new_home(), Home::fresh()].map(|home| Sandbox::create_in(&home, ""));
    for (name, script) in WORKLOADS {
        let round = |round: usize| {
            sandboxes.each_ref().map(|one| timed(|| one.exec("", script).arg(round.to_string()).ok()).0)
        };
        let rounds: [_; 7] = std::array::from_fn(round);
        let with = times(&format!("{name}, with the store"), rounds.map(|round| round[0]));
        let without = times(&format!("{name}, without"), rounds.map(|round| round[1]));
        at_least(&format!("rate of {name}, to without the store"), without / with, 0.85);
    }
}
