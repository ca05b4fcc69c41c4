//! Counts what all of one owner's sandboxes may hold in the gateway's buffers, against its quota of memory.
//!
//! Each holder reserves about the most that it can come to hold, before it allocates.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use airlock_common::units;

#[derive(Debug, thiserror::Error)]
#[error(
    "its owner's connections hold all of the gateway's memory that a quota of {} allows; close some, or try again later",
    units::size(*.0)
)]
pub struct OverQuota(u64);

/// The bytes count until this is dropped. The default counts against nothing.
#[derive(Default)]
pub struct Reservation {
    total: Arc<AtomicU64>,
    limit: Option<u64>,
    bytes: u64,
}

impl Reservation {
    /// It starts empty. `total` is the sum of all the owner's reservations.
    pub fn new(total: Arc<AtomicU64>, limit: Option<u64>) -> Self {
        Self { total, limit, bytes: 0 }
    }

    pub fn grow(&mut self, bytes: usize) -> Result<(), OverQuota> {
        let bytes = bytes as u64;
        let limit = self.limit.unwrap_or(u64::MAX);
        if self.total.fetch_add(bytes, Relaxed) + bytes > limit {
            self.total.fetch_sub(bytes, Relaxed);
            return Err(OverQuota(limit));
        }
        self.bytes += bytes;
        Ok(())
    }

    /// Grows for something optional, which must leave three quarters of the quota for what isn't.
    pub fn grow_if_ample(&mut self, bytes: usize) -> bool {
        let is_ample = self.total.load(Relaxed) + bytes as u64 <= self.limit.unwrap_or(u64::MAX) / 4;
        is_ample && self.grow(bytes).is_ok()
    }

    /// Counts something that can't be refused, whatever the limit is.
    pub fn add(&mut self, bytes: usize) {
        self.total.fetch_add(bytes as u64, Relaxed);
        self.bytes += bytes as u64;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.total.fetch_sub(self.bytes, Relaxed);
    }
}

#[test]
fn what_is_optional_takes_at_most_a_quarter_of_the_quota() {
    let mut reservation = Reservation::new(Arc::default(), Some(100));
    assert!(reservation.grow_if_ample(25) && !reservation.grow_if_ample(1));
    assert!(reservation.grow(75).is_ok() && reservation.grow(1).is_err());
}
