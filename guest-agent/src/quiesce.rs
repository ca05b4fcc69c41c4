//! Readies the guest for a snapshot, and lets it go on afterwards.
//!
//! The workload freezes first, while it can still finish a write. The agent's own file threads then park
//! in the kernel at their next write. The thread that serves the host never touches the disk.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use airlock_protocol::Describe;
use airlock_protocol::guest::Failure;
use airlock_protocol::guest::failure::Kind;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use crate::ioctl::set_frozen;
use crate::process::cgroup::{WORKLOAD, read_field};

const FREEZE_DEADLINE: Duration = Duration::from_secs(5);
const THAW_DEADLINE: Duration = Duration::from_secs(60);
/// A guest whose host never says to go on does so by itself.
const WATCHDOG: Duration = Duration::from_secs(600);

enum DiskOrder {
    Flush,
    Freeze,
    Thaw,
}

pub struct Quiescer {
    /// One thread does these in order, so a thaw always follows a freeze that came late.
    disk: mpsc::Sender<(DiskOrder, oneshot::Sender<io::Result<()>>)>,
    workload_freeze: File,
    workload_events: File,
    /// Counts wakes. A quiesce that sees it change has been overtaken, and must do no more.
    wakes: AtomicU64,
    quiet: AtomicBool,
}

impl Quiescer {
    pub fn new(disk: OwnedFd) -> io::Result<Arc<Self>> {
        let (sender, orders) = mpsc::channel::<(DiskOrder, oneshot::Sender<_>)>();
        std::thread::Builder::new().spawn(move || {
            for (order, done) in orders {
                let outcome = match order {
                    DiskOrder::Flush => nix::unistd::syncfs(&disk).map_err(Into::into),
                    DiskOrder::Freeze => set_frozen(&disk, true),
                    DiskOrder::Thaw => set_frozen(&disk, false),
                };
                // These two say that it is frozen, or thawed, already.
                let already = outcome
                    .as_ref()
                    .is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EINVAL)));
                let _ = done.send(if already { Ok(()) } else { outcome });
            }
        })?;
        Ok(Arc::new(Self {
            disk: sender,
            workload_freeze: File::options().write(true).open(format!("{WORKLOAD}/cgroup.freeze"))?,
            workload_events: File::open(format!("{WORKLOAD}/cgroup.events"))?,
            wakes: AtomicU64::new(0),
            quiet: AtomicBool::new(false),
        }))
    }

    async fn order(&self, order: DiskOrder) -> io::Result<()> {
        let (done, outcome) = oneshot::channel();
        let _ = self.disk.send((order, done));
        outcome.await.map_err(io::Error::other)?
    }

    /// For a template: a freeze and a thaw leave the journal with nothing to write after a restore.
    pub async fn settle(&self) -> Result<(), Failure> {
        self.order(DiskOrder::Freeze).await.describe("freezing the disk")?;
        self.order(DiskOrder::Thaw).await.describe("thawing the disk")
    }

    /// After a failure, as much as could be frozen stays so until the wake that the host always sends.
    pub async fn quiesce(self: &Arc<Self>) -> Result<(), Failure> {
        let wakes = self.wakes.load(Relaxed);
        let still_wanted = || {
            (self.wakes.load(Relaxed) == wakes)
                .then_some(())
                .ok_or_else(|| Failure::new(Kind::Other, "a wake came first"))
        };
        // Most of the writing is done here, while the workload still runs.
        let _ = self.order(DiskOrder::Flush).await;

        still_wanted()?;
        self.quiet.store(true, Relaxed);
        let watched = self.clone();
        tokio::spawn(async move {
            sleep(WATCHDOG).await;
            if watched.wakes.load(Relaxed) == wakes {
                let _ = watched.wake(|| Ok(())).await;
            }
        });
        let workload = self.freeze_workload().await;

        still_wanted()?;
        self.order(DiskOrder::Freeze).await.describe("freezing the disk")?;
        workload.describe("freezing the workload")
    }

    async fn freeze_workload(&self) -> io::Result<()> {
        self.workload_freeze.write_all_at(b"1", 0)?;
        // The kernel spaces its notices of this 10 ms apart, so asking is quicker.
        let frozen = async {
            while read_field(&self.workload_events, "frozen") != Some(1) {
                sleep(Duration::from_millis(1)).await;
            }
        };
        timeout(FREEZE_DEADLINE, frozen)
            .await
            .map_err(|_| io::Error::other("a process is stuck in the kernel"))
    }

    /// Thaws the disk, runs `bind`, and only then thaws the workload. Each is tried whatever came before.
    pub async fn wake(&self, bind: impl FnOnce() -> Result<(), Failure>) -> Result<(), Failure> {
        self.wakes.fetch_add(1, Relaxed);
        if !self.quiet.load(Relaxed) {
            return bind();
        }
        let disk =
            timeout(THAW_DEADLINE, self.order(DiskOrder::Thaw)).await.map_err(io::Error::from).flatten();
        let bound = bind();
        self.workload_freeze.write_all_at(b"0", 0).describe("thawing the workload")?;
        self.quiet.store(false, Relaxed);
        disk.describe("thawing the disk").and(bound)
    }
}
