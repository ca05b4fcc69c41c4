//! Decides whether a guest's clock has left the host's, as it does by drift and while the host is suspended.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use airlock_common::units;

/// A smaller error is left alone, since setting a clock can move it backwards.
const TOLERANCE: Duration = Duration::from_millis(500);

/// A moment at which a guest's clock was set.
#[derive(Clone, Copy)]
pub struct ClockSetting {
    wall: Duration,
    monotonic: Instant,
}

impl ClockSetting {
    pub fn now() -> Self {
        Self { wall: units::since_epoch(), monotonic: Instant::now() }
    }

    /// The guest read `reported_nanos` while the host's clock went through `asked`. An old agent reports zero, and
    /// its clock is taken to have run as the host's monotonic one, which stops in a suspension.
    pub fn is_stale(&self, reported_nanos: u64, asked: RangeInclusive<Duration>) -> bool {
        let guest = match reported_nanos {
            0 => self.wall + self.monotonic.elapsed(),
            nanos => Duration::from_nanos(nanos),
        };
        guest + TOLERANCE < *asked.start() || guest > *asked.end() + TOLERANCE
    }
}

#[test]
fn a_clock_is_stale_when_it_is_off_or_the_host_has_slept() {
    let setting = ClockSetting::now();
    let [second, hour] = [1, 3600].map(Duration::from_secs);
    let slow_reply = setting.wall..=setting.wall + 60 * second;
    let is_stale = |guest: Duration| setting.is_stale(guest.as_nanos() as u64, slow_reply.clone());
    assert!(!is_stale(setting.wall + 30 * second) && !is_stale(Duration::ZERO));
    assert!(is_stale(setting.wall - second) && is_stale(setting.wall + hour) && is_stale(Duration::MAX));
    assert!(setting.is_stale(0, setting.wall + hour..=setting.wall + hour));
}
