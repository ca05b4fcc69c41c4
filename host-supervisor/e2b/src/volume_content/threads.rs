//! Bounds each owner's requests that may wait on a volume, since each holds one of the runtime's few blocking threads.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use airlock_common::locks::lock;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

const PER_OWNER: usize = 32;

#[derive(Default)]
pub struct VolumeThreads(Mutex<HashMap<String, Arc<Semaphore>>>);

impl VolumeThreads {
    pub async fn reserve(&self, owner: &str) -> OwnedSemaphorePermit {
        let own =
            lock(&self.0).entry(owner.into()).or_insert_with(|| Semaphore::new(PER_OWNER).into()).clone();
        own.acquire_owned().await.expect("nothing closes the semaphore")
    }
}
