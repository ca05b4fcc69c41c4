//! How long a checkpoint stops its source, and how long until a child of it has run a command.

use std::time::Duration;

use airlock_tests::{Checkpoint, Home, Sandbox};

use crate::report::{at_most, timed, times};

pub fn memory() {
    let home = Home::unprepared();
    for mib in [1, 16, 160] {
        let samples = [(); 3].map(|()| {
            let source = Sandbox::create_in(&home, "");
            source.sh(&format!("yes | head -c {mib}M >/dev/shm/dirty"));
            sample(&source)
        });
        row(&format!("{mib} MiB dirtied"), &samples);
    }
}

pub fn depth() {
    let mut source = Sandbox::create_in(&Home::unprepared(), "");
    let mut lineage = Vec::new();
    for depth in 1..=20 {
        source.sh(&format!("echo {depth} | tee /{depth} >/dev/shm/{depth}"));
        let (stop, checkpoint) = checkpoint(&source);
        [source] = checkpoint.fork();
        lineage.push((stop, checkpoint));
    }
    drop(source);
    // The two are interleaved, so that a drift in the host's speed affects both.
    let rounds = [(); 11].map(|()| [&lineage[0], &lineage[19]].map(|(stop, at)| (*stop, first_exec(at))));
    let shallow = row("depth 1", &rounds.map(|round| round[0]));
    let deep = row("depth 20", &rounds.map(|round| round[1]));
    at_most("a child at depth 20, to one at depth 1", deep / shallow, 1.2);
}

/// The source's stop, and the time to a child's first exec.
type Sample = (Duration, Duration);

fn sample(source: &Sandbox) -> Sample {
    let (stop, checkpoint) = checkpoint(source);
    (stop, first_exec(&checkpoint))
}

fn checkpoint(source: &Sandbox) -> (Duration, Checkpoint) {
    let details = source.airlock("checkpoint --json").json();
    let stop = Duration::from_secs_f64(details["stopped_ms"].as_f64().unwrap() / 1000.0);
    (stop, Checkpoint { home: source.home.clone(), id: details["id"].as_str().unwrap().into() })
}

fn first_exec(checkpoint: &Checkpoint) -> Duration {
    let (time, _child) = timed(|| {
        let [child] = checkpoint.fork();
        child.airlock("exec").arg("true").ok();
        child
    });
    time
}

/// Returns the child's time.
fn row(label: &str, samples: &[Sample]) -> f64 {
    times(&format!("{label}: source stopped"), samples.iter().map(|sample| sample.0));
    times(&format!("{label}: child's first exec"), samples.iter().map(|sample| sample.1))
}
