//! Bounds what one owner's pages can cost, however many are open.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use airlock_common::error::{Context, Result};
use airlock_common::locks::lock;
use airlock_common::task::spawn_uncancellable;
use tokio::sync::Semaphore;

/// Each of these may hold a few MiB, and the rest wait their turn.
const MAX_GUEST_READS: usize = 16;
const MAX_LOG_READS: usize = 2;
pub const MAX_TERMINALS: usize = 16;

pub struct Share {
    pub guest_reads: Semaphore,
    log_reads: Arc<Semaphore>,
    pub terminals: Semaphore,
    /// The owner's terminals take turns at the emulator. This is the time that they have yet to rest for.
    pub emulating: tokio::sync::Mutex<Duration>,
}

impl Share {
    /// A read of the disk goes on if its caller hangs up, and so must keep its turn.
    pub async fn read_log<T: Send + 'static>(
        &self,
        read: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let turn = self.log_reads.clone().acquire_owned().await.context("waiting for a turn")?;
        spawn_uncancellable(async move {
            let _turn = turn;
            read.await
        })
        .await
    }
}

#[derive(Default)]
pub struct Shares(Mutex<HashMap<String, Arc<Share>>>);

impl Shares {
    /// The caller must know that the owner exists, since its entry stays.
    pub fn of(&self, owner: &str) -> Arc<Share> {
        let new = || Share {
            guest_reads: Semaphore::new(MAX_GUEST_READS),
            log_reads: Arc::new(Semaphore::new(MAX_LOG_READS)),
            terminals: Semaphore::new(MAX_TERMINALS),
            emulating: Default::default(),
        };
        lock(&self.0).entry(owner.into()).or_insert_with(|| Arc::new(new())).clone()
    }
}
