//! Reads a snapshot's memory ahead of the guest's page faults.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use airlock_common::files;
use tokio::sync::watch;

use crate::working_set;

/// The rest is read on demand.
const MAX_BYTES: u64 = 512 << 20;
/// A guest needs at most about this much to wake. Its faults would only queue behind the reading of more.
const WAKE_BYTES: u64 = 128 << 20;

/// Reads the working set at once. The rest follows if it is small, and otherwise when `is_awake` turns true.
pub async fn run(snapshot: PathBuf, memory: PathBuf, mut is_awake: watch::Receiver<bool>) {
    let path = memory.clone();
    let uncached_bytes = tokio::task::spawn_blocking(move || {
        if files::is_cached(&path).unwrap_or(true) {
            return None;
        }
        let _ = files::prefetch(&path, Some(working_set::read(&snapshot)), WAKE_BYTES);
        path.metadata().ok().map(|file| file.blocks() * 512)
    });
    let Ok(Some(bytes)) = uncached_bytes.await else { return };
    if bytes <= WAKE_BYTES || is_awake.wait_for(|&is_awake| is_awake).await.is_ok() {
        tokio::task::spawn_blocking(move || files::prefetch(&memory, None, MAX_BYTES));
    }
}
