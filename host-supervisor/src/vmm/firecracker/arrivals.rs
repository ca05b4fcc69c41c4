//! Tells when a file appears in a folder. All watches share one inotify instance, since a user may have few
//! of those and each takes milliseconds to close.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::LazyLock;

use airlock_protocol::readiness;
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

static ARRIVED: Notify = Notify::const_new();
static EVENTS: LazyLock<Option<&AsyncFd<OwnedFd>>> = LazyLock::new(|| {
    let instance = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
    let events = &*Box::leak(Box::new(readiness::watch(instance, Interest::READABLE).ok()?));
    tokio::spawn(announce(events));
    Some(events)
});

async fn announce(events: &AsyncFd<OwnedFd>) -> io::Result<()> {
    loop {
        events.async_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, &mut [0; 1024])?)).await?;
        ARRIVED.notify_waiters();
    }
}

pub struct Watch(&'static OwnedFd, i32);

impl Watch {
    /// `None` if the host has no watch to spare.
    pub fn on(folder: &Path) -> Option<Self> {
        let instance = (*EVENTS)?.get_ref();
        Some(Self(instance, inotify::add_watch(instance, folder, WatchFlags::CREATE).ok()?))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = inotify::remove_watch(self.0, self.1);
    }
}

/// Ends at the first arrival after this call, in any folder that is watched.
pub fn next() -> Notified<'static> {
    ARRIVED.notified()
}
