//! Keeps a copy of records in step with the store, at a cost that doesn't grow with the number of writers.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, MutexGuard};

use airlock_common::error::Result;
use airlock_common::locks::lock;
use tokio::task::block_in_place;

/// Reloads take turns, so that an earlier one can't overwrite a later, and all that wait share the next.
#[derive(Default)]
pub(crate) struct Reloads {
    requested: AtomicU64,
    /// The last reload began after this many requests.
    served: Mutex<u64>,
}

impl Reloads {
    /// Returns once a reload that began after this call has succeeded. `reload` must not wait on the network.
    pub fn run(&self, reload: impl FnOnce() -> Result<()>) -> Result<()> {
        let request = self.requested.fetch_add(1, SeqCst) + 1;
        block_in_place(|| {
            let mut served = lock(&self.served);
            if *served < request {
                let requested = self.requested.load(SeqCst);
                reload()?;
                *served = requested;
            }
            Ok(())
        })
    }

    /// No reload is under way while the result is held.
    pub fn exclude(&self) -> MutexGuard<'_, u64> {
        lock(&self.served)
    }
}

#[test]
fn those_who_wait_share_one_reload() {
    let reloads = Reloads::default();
    let count = AtomicU64::default();
    let run = || {
        reloads.run(|| {
            count.fetch_add(1, SeqCst);
            Ok(())
        })
    };
    std::thread::scope(|scope| {
        let _busy = reloads.exclude();
        (0..8).for_each(|_| drop(scope.spawn(run)));
        while reloads.requested.load(SeqCst) < 8 {
            std::thread::yield_now();
        }
    });
    assert_eq!(count.load(SeqCst), 1);
    run().unwrap();
    assert_eq!(count.load(SeqCst), 2);
}
