//! Wakes a task when Firecracker creates its socket. All watches share one inotify instance, since a user
//! may have few of those and each takes milliseconds to close.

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

static FILE_CREATED: Notify = Notify::const_new();
static INOTIFY: LazyLock<Option<&AsyncFd<OwnedFd>>> = LazyLock::new(|| {
    let instance = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok()?;
    let events = &*Box::leak(Box::new(readiness::watch(instance, Interest::READABLE).ok()?));
    tokio::spawn(notify_waiters(events));
    Some(events)
});

async fn notify_waiters(events: &AsyncFd<OwnedFd>) -> io::Result<()> {
    loop {
        events.async_io(Interest::READABLE, |fd| Ok(rustix::io::read(fd, &mut [0; 1024])?)).await?;
        FILE_CREATED.notify_waiters();
    }
}

pub struct Watch(&'static OwnedFd, i32);

impl Watch {
    /// Returns `None` if the host has no watch to spare.
    pub fn on(folder: &Path) -> Option<Self> {
        let instance = (*INOTIFY)?.get_ref();
        Some(Self(instance, inotify::add_watch(instance, folder, WatchFlags::CREATE).ok()?))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        let _ = inotify::remove_watch(self.0, self.1);
    }
}

/// Completes when a file is next created in any watched folder.
pub fn file_created() -> Notified<'static> {
    FILE_CREATED.notified()
}
