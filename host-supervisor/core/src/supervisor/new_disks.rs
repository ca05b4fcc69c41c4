//! Makes new sandboxes durable after their creates have replied, which matters only if the host itself goes down.
//!
//! Each of a few threads takes all that are waiting. A burst of creates then shares its syncs, and a slow disk can't use
//! up the threads that creates need.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use airlock_common::files;
use tokio::sync::{Semaphore, mpsc};

use crate::store::Store;

const MAX_BATCH: usize = 256;
/// A guest that writes much makes its own sync long, and must not hold up all others.
const MAX_THREADS: usize = 8;

/// Returns the queue for the paths of new disks.
pub(super) fn start(store: Arc<Store>) -> mpsc::UnboundedSender<PathBuf> {
    let (queue, mut queued) = mpsc::unbounded_channel();
    tokio::spawn(async move {
        let mut disks = Vec::new();
        let threads = Arc::new(Semaphore::new(MAX_THREADS));
        while let Ok(thread) = threads.clone().acquire_owned().await
            && queued.recv_many(&mut disks, MAX_BATCH).await > 0
        {
            let disks = std::mem::take(&mut disks);
            let store = store.clone();
            tokio::task::spawn_blocking(move || {
                sync(&store, &disks);
                drop(thread);
            });
        }
    });
    queue
}

/// Syncs each disk, the two folders above it, and the records.
pub fn sync(store: &Store, disks: &[PathBuf]) {
    let paths: BTreeSet<&Path> = disks.iter().flat_map(|disk| disk.ancestors().take(3)).collect();
    // A sandbox may have been removed since.
    paths.iter().rev().for_each(|path| drop(files::sync(path)));
    let _ = store.sync();
}
