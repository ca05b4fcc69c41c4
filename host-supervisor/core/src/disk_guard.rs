//! Stalls guests before the host's disk is so full that their writes would fail, and lets them go on after.

use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use airlock_common::home::{Folder, Home};
use airlock_common::locks::lock;
use airlock_common::space::{self, STALL_BELOW};
use airlock_common::units::{GIB, MIB};
use tokio::sync::watch;

const RESUME_ABOVE: u64 = STALL_BELOW + 64 * MIB;
/// The next look comes before writes of this many bytes a second could use up the room.
const FASTEST_WRITES: u64 = 4 * GIB;
const MIN_INTERVAL: Duration = Duration::from_millis(10);
const MAX_INTERVAL: Duration = Duration::from_secs(1);
const INTERVAL_WHILE_FULL: Duration = Duration::from_millis(200);

pub struct DiskGuard {
    /// The lock makes checks take turns.
    folder: Mutex<File>,
    is_full: watch::Sender<bool>,
}

impl DiskGuard {
    /// The guard has a thread of its own, which no busy task can delay.
    pub fn start(home: &Home) -> io::Result<Arc<Self>> {
        let folder = File::open(home.folder(Folder::Sandboxes))?.into();
        let guard = Arc::new(Self { folder, is_full: watch::Sender::new(false) });
        let mut interval = guard.check();
        let weak = Arc::downgrade(&guard);
        std::thread::Builder::new().name("disk-guard".into()).spawn(move || {
            loop {
                std::thread::sleep(interval);
                let Some(guard) = weak.upgrade() else { return };
                interval = guard.check();
            }
        })?;
        Ok(guard)
    }

    pub fn subscribe(&self) -> watch::Receiver<bool> {
        self.is_full.subscribe()
    }

    /// It looks again before it says yes, so that a request works as soon as there is room.
    pub fn is_full(&self) -> bool {
        if *self.is_full.borrow() {
            tokio::task::block_in_place(|| self.check());
        }
        *self.is_full.borrow()
    }

    fn check(&self) -> Duration {
        check(&lock(&self.folder), &self.is_full)
    }
}

/// Returns the time until the next check.
fn check(folder: &File, is_full: &watch::Sender<bool>) -> Duration {
    let was_full = *is_full.borrow();
    let limit = if was_full { RESUME_ABOVE } else { STALL_BELOW };
    let available = || space::available(folder).unwrap_or(u64::MAX);
    let unflushed = space::unflushed(folder);
    let free = available();
    let mut room = free.saturating_sub(unflushed);
    if room < limit {
        airlock_vmm::set_stalled(true);
        // Only a flush shows how much the store needs, and it also gives back what was deleted there. One that
        // can't fit would lose data, so that is left for as long as the kernel allows.
        if unflushed > 0 && free >= limit.min(unflushed) {
            let _ = rustix::fs::syncfs(folder);
            room = available();
        }
    }
    let is_now_full = room < limit;
    airlock_vmm::set_stalled(is_now_full);
    if is_now_full != was_full {
        tracing::warn!(
            "{}",
            if is_now_full { "the disk is full, so guests are stalled" } else { "the disk has room" }
        );
        is_full.send_replace(is_now_full);
    }
    if is_now_full {
        return INTERVAL_WHILE_FULL;
    }
    Duration::from_millis((room - STALL_BELOW) / (FASTEST_WRITES / 1000)).clamp(MIN_INTERVAL, MAX_INTERVAL)
}
