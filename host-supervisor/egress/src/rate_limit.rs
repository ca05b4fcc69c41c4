//! Limits the rate of a guest's DNS queries. As each query has a timeout, that also bounds those in flight.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use airlock_common::locks::lock;
use airlock_common::token_bucket::{Rate, TokenBucket};

pub const MAX_QUERIES_PER_SECOND: u32 = 200;
const MAX_BURST: u32 = 1000;
const LOG_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct DnsRateLimiter(Mutex<State>);

#[derive(Default)]
struct State {
    bucket: TokenBucket,
    last_logged: Option<Instant>,
}

pub struct Throttled {
    /// This is set at most once in [`LOG_INTERVAL`], so that a flood can't fill the log.
    pub should_log: bool,
}

impl DnsRateLimiter {
    pub fn acquire(&self, now: Instant) -> Result<(), Throttled> {
        let mut state = lock(&self.0);
        let rate = Rate { per_second: MAX_QUERIES_PER_SECOND.into(), burst: MAX_BURST.into() };
        if state.bucket.try_take(rate, now).is_ok() {
            return Ok(());
        }
        let should_log = state.last_logged.is_none_or(|logged| now > logged + LOG_INTERVAL);
        if should_log {
            state.last_logged = Some(now);
        }
        Err(Throttled { should_log })
    }
}

#[test]
fn a_burst_passes_and_then_only_the_rate() {
    let limiter = DnsRateLimiter::default();
    let start = Instant::now();
    let passed = |now| (0..5000).filter(|_| limiter.acquire(now).is_ok()).count() as u32;
    assert_eq!([passed(start), passed(start + Duration::from_secs(1))], [MAX_BURST, MAX_QUERIES_PER_SECOND]);
}
