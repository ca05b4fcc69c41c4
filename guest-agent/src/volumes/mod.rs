//! Mounts the host's volumes by FUSE.
//!
//! Each mount has a thread that turns the kernel's requests into the host's (`filesystem`, `client`). The host knows
//! only paths, so the table of inodes is here (`nodes`), and goes into snapshots. All mounts share one `queue`, which
//! outlives the jobs that carry it.

mod client;
mod convert;
mod filesystem;
mod listing;
mod mount;
mod nodes;
mod queue;
mod unlinked;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use airlock_protocol::Describe;
use airlock_protocol::guest::{Failure, VolumeMount};
use tokio::sync::Mutex;

use self::queue::Queue;
use crate::blocking;
use crate::job::Job;

const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Volumes {
    queue: Arc<Queue>,
    /// Files that are unlinked while open are copied to this folder of the guest's own disk.
    scratch: PathBuf,
    mounts: Mutex<Vec<(VolumeMount, Result<(), Failure>)>>,
}

impl Volumes {
    pub fn new(scratch: PathBuf) -> Self {
        Self { queue: Arc::default(), scratch, mounts: Mutex::default() }
    }

    /// A mount that fails must not keep a sandbox from booting, so only [`Self::check`] reports it.
    pub async fn set(&self, wanted: Vec<VolumeMount>) {
        let mut mounts = self.mounts.lock().await;
        if mounts.is_empty() && wanted.is_empty() {
            return;
        }
        self.queue.set_served(!wanted.is_empty());
        let unwanted: Vec<_> =
            mounts.extract_if(.., |(old, outcome)| outcome.is_err() || !wanted.contains(old)).collect();
        for (old, _) in unwanted.into_iter().filter(|(_, outcome)| outcome.is_ok()) {
            let _ = blocking::run(move || mount::remove(&old).describe("unmounting")).await;
        }
        for new in wanted {
            if mounts.iter().all(|(old, _)| *old != new) {
                let queue = self.queue.clone();
                let scratch = self.scratch.clone();
                let mount = new.clone();
                let add = move || {
                    mount::add(&mount, queue, scratch).describe(format_args!("mounting {}", mount.path))
                };
                mounts.push((new, blocking::run(add).await));
            }
        }
    }

    pub async fn check(&self) -> Result<(), Failure> {
        self.mounts.lock().await.iter().try_for_each(|(_, outcome)| outcome.clone())
    }

    pub async fn serve(&self, job: &Job) -> Result<(), Failure> {
        self.queue.serve(job).await.describe("serving the volumes")
    }

    pub fn note_restore(&self) {
        self.queue.restores.fetch_add(1, Relaxed);
    }

    /// Gives the host all that has been written. Otherwise each restore of a snapshot would write it again.
    pub async fn drain(&self) -> io::Result<()> {
        let paths: Vec<_> = self.mounts.lock().await.iter().map(|(mount, _)| mount.path.clone()).collect();
        if paths.is_empty() {
            return Ok(());
        }
        let queue = self.queue.clone();
        let write_mapped_pages = move || {
            // On FUSE, this only starts the writing. Each `statfs` then waits behind the pages that have been handed over.
            nix::unistd::sync();
            let mut before = None;
            while before.replace(queue.mapped_writes.load(Relaxed)) != before {
                paths.iter().for_each(|path| _ = rustix::fs::statfs(path));
            }
        };
        let draining = async {
            let _ = tokio::task::spawn_blocking(write_mapped_pages).await;
            self.queue.emptied().await;
        };
        Ok(tokio::time::timeout(DRAIN_TIMEOUT, draining).await?)
    }
}
