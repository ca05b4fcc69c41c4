//! Kills the largest process when the workload thrashes.
//!
//! The kernel kills only when it can reclaim nothing at all. Just short of that, it drops the programs' own code
//! and reads it back without end. Pressure accounting would show this, but its timers would wake an idle guest.

use std::fs::{self, File};
use std::io;
use std::time::{Duration, Instant};

use tokio::io::Interest;

use crate::process::cgroup::{WORKLOAD, parse_field, read_field};

const INTERVAL: Duration = Duration::from_secs(1);
const INTERVALS_TO_KILL: u32 = 3;
/// A workload with more page cache than this part of its memory is not near its limit.
const CACHE_DIVISOR: u64 = 10;
const MIN_REFAULTS: u64 = 64;
/// A workload that spends more than this part of the time in its own code is getting on.
const USER_TIME_DIVISOR: u64 = 4;

#[derive(Clone, Copy)]
struct Sample {
    at: Instant,
    used_bytes: u64,
    cache_bytes: u64,
    refaults: u64,
    major_faults: u64,
    user_micros: u64,
}

impl Sample {
    fn take() -> io::Result<Self> {
        let read = |name| fs::read_to_string(format!("{WORKLOAD}/{name}"));
        let memory = read("memory.stat")?;
        let field = |key| parse_field(&memory, key).unwrap_or(0);
        Ok(Self {
            at: Instant::now(),
            used_bytes: read("memory.current")?.trim().parse().unwrap_or(0),
            cache_bytes: field("active_file") + field("inactive_file"),
            refaults: field("workingset_refault_file"),
            major_faults: field("pgmajfault"),
            user_micros: parse_field(&read("cpu.stat")?, "user_usec").unwrap_or(0),
        })
    }

    /// Reading a large file again causes refaults too, but no major faults.
    fn has_thrashed_since(&self, before: &Self) -> bool {
        self.cache_bytes < self.used_bytes / CACHE_DIVISOR
            && self.refaults >= before.refaults + MIN_REFAULTS
            && self.major_faults > before.major_faults
            && self.user_micros.saturating_sub(before.user_micros)
                < (self.at - before.at).as_micros() as u64 / USER_TIME_DIVISOR
    }
}

/// It samples only while the workload keeps reaching its limit.
pub async fn watch() -> io::Result<()> {
    let events = File::open(format!("{WORKLOAD}/memory.events.local"))?;
    let changes = airlock_protocol::readiness::watch(events.try_clone()?.into(), Interest::PRIORITY)?;
    loop {
        changes.ready(Interest::PRIORITY).await?.clear_ready();
        sample_while_at_limit(&events).await?;
    }
}

async fn sample_while_at_limit(events: &File) -> io::Result<()> {
    let mut before = Sample::take()?;
    let mut thrashed = 0;
    loop {
        let limit_hits = read_field(events, "max");
        tokio::time::sleep(INTERVAL).await;
        if read_field(events, "max") == limit_hits {
            return Ok(());
        }
        let after = Sample::take()?;
        thrashed = if after.has_thrashed_since(&before) { thrashed + 1 } else { 0 };
        if thrashed == INTERVALS_TO_KILL {
            // The kernel's own killer picks the process, so its command is reported as out of memory.
            return fs::write("/proc/sysrq-trigger", "f");
        }
        before = after;
    }
}

#[test]
fn only_a_stuck_workload_with_no_cache_thrashes() {
    let before = Sample {
        at: Instant::now(),
        used_bytes: 1000,
        cache_bytes: 10,
        refaults: 0,
        major_faults: 0,
        user_micros: 0,
    };
    let stuck = Sample { at: before.at + INTERVAL, refaults: 5000, major_faults: 50, ..before };
    assert!(stuck.has_thrashed_since(&before));
    for other in [
        Sample { cache_bytes: 300, ..stuck },
        Sample { major_faults: 0, ..stuck },
        Sample { refaults: 0, ..stuck },
        Sample { user_micros: 600_000, ..stuck },
    ] {
        assert!(!other.has_thrashed_since(&before));
    }
}
