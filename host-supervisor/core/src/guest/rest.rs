//! Decides when a guest should give its caches back: once it has rested, and only if that frees much.

use std::time::{Duration, Instant};

use airlock_common::units::MIB;

/// A guest that uses less than this part of one CPU is at rest.
const CPU_DIVISOR: u32 = 20;
/// A new guest holds about this much on QEMU, and its caches are shared with its template's other guests.
const FRESH_BYTES: u64 = 32 * MIB;
const MIN_GROWTH: u64 = 32 * MIB;

pub struct Rest {
    /// This is when the rest began, with the guest's CPU time then. A job ends it.
    began: Option<(Instant, Duration)>,
    /// This is the least that the VMM has held since the last reclaim.
    floor: u64,
}

impl Default for Rest {
    fn default() -> Self {
        Self { began: None, floor: FRESH_BYTES }
    }
}

impl Rest {
    pub fn interrupt(&mut self) {
        self.began = None;
    }

    /// Takes in a reading of the guest's CPU time and of its VMM's own memory. A rest must last for `needed`.
    pub fn is_reclaim_due(&mut self, now: Instant, cpu_time: Duration, held: u64, needed: Duration) -> bool {
        self.floor = self.floor.min(held);
        let is_quiet = |&(since, before): &(Instant, Duration)| {
            cpu_time.saturating_sub(before) < needed.max(now - since) / CPU_DIVISOR
        };
        let (since, _) = *self.began.insert(self.began.filter(is_quiet).unwrap_or((now, cpu_time)));
        if now - since < needed {
            return false;
        }
        // Each period is judged alone, so that a long rest can't hide the start of work.
        self.began = Some((now, cpu_time));
        let is_due = held > self.floor + MIN_GROWTH;
        if is_due {
            self.floor = held;
        }
        is_due
    }
}

#[test]
fn only_a_grown_guest_that_has_rested_is_asked_and_only_once() {
    // Each reading is 10 s after the last. It has the CPU's seconds so far, the MiB held, and whether a job came.
    let due_at = |needed: u64, readings: &[(u64, u64, bool)]| {
        let start = Instant::now();
        let mut rest = Rest::default();
        let mut is_due = |&(at, &(cpu, mib, had_job)): &(usize, &(u64, u64, bool))| {
            if had_job {
                rest.interrupt();
            }
            let now = start + Duration::from_secs(10 * at as u64);
            rest.is_reclaim_due(now, Duration::from_secs(cpu), mib * MIB, Duration::from_secs(needed))
        };
        Vec::from_iter(readings.iter().enumerate().filter(|reading| is_due(reading)).map(|(at, _)| at))
    };
    let grown = (5, 300, false);
    assert_eq!(due_at(20, &[grown; 9]), [2]);
    assert_eq!(due_at(20, &[(5, 40, false); 9]), [0; 0]);
    assert_eq!(due_at(20, &[grown, (5, 300, true), grown, grown]), [3]);
    assert_eq!(due_at(20, &[(0, 300, false), (2, 300, false), grown, grown, grown]), [4]);
    assert_eq!(due_at(20, &[grown, grown, grown, (5, 30, false), grown]), [2, 4]);
}
