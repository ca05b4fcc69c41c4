//! A token bucket. The caller gives the rate each time, so a changed setting applies at once.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug)]
pub struct Rate {
    /// Zero means no limit.
    pub per_second: u64,
    /// A full bucket holds this many tokens.
    pub burst: u64,
}

impl Rate {
    fn time_for(self, tokens: u64) -> Duration {
        let nanos = (u128::from(tokens) * 1_000_000_000).checked_div(self.per_second.into());
        Duration::from_nanos(nanos.unwrap_or(0).try_into().unwrap_or(u64::MAX))
    }
}

/// A new bucket is full.
#[derive(Clone, Copy, Debug, Default)]
pub struct TokenBucket {
    full_at: Option<Instant>,
}

impl TokenBucket {
    /// Takes one token, or says how long it is until there is one.
    pub fn try_take(&mut self, rate: Rate, now: Instant) -> Result<(), Duration> {
        let mut after = *self;
        let wait = after.reserve(rate, 1, now);
        wait.is_zero().then(|| *self = after).ok_or(wait)
    }

    /// Takes tokens, on credit if need be, and returns how long to wait before using them.
    pub fn reserve(&mut self, rate: Rate, tokens: u64, now: Instant) -> Duration {
        let start = self.full_at.filter(|_| rate.per_second > 0).unwrap_or(now).max(now);
        let full_at = *self.full_at.insert(start + rate.time_for(tokens));
        (full_at - now).saturating_sub(rate.time_for(rate.burst))
    }

    /// Returns tokens that were reserved and not used.
    pub fn give_back(&mut self, rate: Rate, tokens: u64) {
        self.full_at = self.full_at.and_then(|full_at| full_at.checked_sub(rate.time_for(tokens)));
    }

    /// A full bucket is the same as a new one, so a table of them can drop it.
    pub fn is_full(&self, now: Instant) -> bool {
        self.full_at.is_none_or(|full_at| full_at <= now)
    }
}

#[test]
fn a_bucket_gives_its_burst_and_then_its_rate() {
    let rate = Rate { per_second: 10, burst: 30 };
    let start = Instant::now();
    let later = start + Duration::from_secs(1);
    let mut bucket = TokenBucket::default();
    let mut taken = |now| (0..100).filter(|_| bucket.try_take(rate, now).is_ok()).count();
    assert_eq!([taken(start), taken(later)], [30, 10]);
    assert_eq!(bucket.try_take(rate, later), Err(Duration::from_millis(100)));
    assert_eq!(bucket.reserve(rate, 20, later), Duration::from_secs(2));
    bucket.give_back(rate, 20);
    assert!(!bucket.is_full(later) && bucket.is_full(later + Duration::from_secs(3)));
    assert_eq!(bucket.try_take(Rate { per_second: 0, burst: 0 }, later), Ok(()));
}
