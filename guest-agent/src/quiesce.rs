//! Freezes the guest for a snapshot, and thaws it afterwards.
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

const FREEZE_TIMEOUT: Duration = Duration::from_secs(5);
const THAW_TIMEOUT: Duration = Duration::from_secs(60);
/// A guest that gets no wake within this time thaws itself.
const AUTO_THAW_TIMEOUT: Duration = Duration::from_secs(600);

enum DiskCommand {
    Flush,
    Freeze,
    Thaw,
}

pub struct Quiescer {
    /// One thread runs the commands in order, so a thaw always follows a slow freeze.
    disk: mpsc::Sender<(DiskCommand, oneshot::Sender<io::Result<()>>)>,
    workload_freeze: File,
    workload_events: File,
    /// A quiesce that sees this change has been overtaken by a wake, and must stop.
    wake_count: AtomicU64,
    quiesced: AtomicBool,
}

impl Quiescer {
    pub fn new(disk: OwnedFd) -> io::Result<Arc<Self>> {
        let (sender, commands) = mpsc::channel::<(DiskCommand, oneshot::Sender<_>)>();
        std::thread::Builder::new().spawn(move || {
            for (command, done) in commands {
                let result = match command {
                    DiskCommand::Flush => nix::unistd::syncfs(&disk).map_err(Into::into),
                    DiskCommand::Freeze => set_frozen(&disk, true),
                    DiskCommand::Thaw => set_frozen(&disk, false),
                };
                // These errors mean that the disk is already frozen or already thawed.
                let already_done = result
                    .as_ref()
                    .is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EBUSY | libc::EINVAL)));
                let _ = done.send(if already_done { Ok(()) } else { result });
            }
        })?;
        Ok(Arc::new(Self {
            disk: sender,
            workload_freeze: File::options().write(true).open(format!("{WORKLOAD}/cgroup.freeze"))?,
            workload_events: File::open(format!("{WORKLOAD}/cgroup.events"))?,
            wake_count: AtomicU64::new(0),
            quiesced: AtomicBool::new(false),
        }))
    }

    async fn run_on_disk(&self, command: DiskCommand) -> io::Result<()> {
        let (done, result) = oneshot::channel();
        let _ = self.disk.send((command, done));
        result.await.map_err(io::Error::other)?
    }

    /// A freeze and a thaw leave a template's journal with nothing to write after a restore.
    pub async fn flush_journal(&self) -> Result<(), Failure> {
        self.run_on_disk(DiskCommand::Freeze).await.describe("freezing the disk")?;
        self.run_on_disk(DiskCommand::Thaw).await.describe("thawing the disk")
    }

    /// After a failure, whatever was frozen stays frozen until the wake that the host always sends. `drain` runs once
    /// the workload can write no more.
    pub async fn quiesce(
        self: &Arc<Self>,
        drain: impl Future<Output = io::Result<()>>,
    ) -> Result<(), Failure> {
        let wake_count = self.wake_count.load(Relaxed);
        let check_not_woken = || {
            (self.wake_count.load(Relaxed) == wake_count)
                .then_some(())
                .ok_or_else(|| Failure::new(Kind::Other, "a wake came first"))
        };
        // Flushing while the workload still runs keeps the freeze short.
        let _ = self.run_on_disk(DiskCommand::Flush).await;

        check_not_woken()?;
        self.quiesced.store(true, Relaxed);
        let quiescer = self.clone();
        tokio::spawn(async move {
            sleep(AUTO_THAW_TIMEOUT).await;
            if quiescer.wake_count.load(Relaxed) == wake_count {
                let _ = quiescer.wake(|| Ok(())).await;
            }
        });
        let workload = self.freeze_workload().await;
        let drained = drain.await;

        check_not_woken()?;
        self.run_on_disk(DiskCommand::Freeze).await.describe("freezing the disk")?;
        workload.describe("freezing the workload")?;
        drained.describe("writing to the volumes")
    }

    async fn freeze_workload(&self) -> io::Result<()> {
        self.workload_freeze.write_all_at(b"1", 0)?;
        // The kernel sends cgroup notifications at least 10 ms apart, so polling is quicker.
        let frozen = async {
            while read_field(&self.workload_events, "frozen") != Some(1) {
                sleep(Duration::from_millis(1)).await;
            }
        };
        timeout(FREEZE_TIMEOUT, frozen)
            .await
            .map_err(|_| io::Error::other("a process is stuck in the kernel"))
    }

    /// Thaws the disk, runs `update`, and then thaws the workload. A failed step doesn't skip the next.
    pub async fn wake(&self, update: impl FnOnce() -> Result<(), Failure>) -> Result<(), Failure> {
        self.wake_count.fetch_add(1, Relaxed);
        if !self.quiesced.load(Relaxed) {
            return update();
        }
        let disk = timeout(THAW_TIMEOUT, self.run_on_disk(DiskCommand::Thaw))
            .await
            .map_err(io::Error::from)
            .flatten();
        let updated = update();
        self.workload_freeze.write_all_at(b"0", 0).describe("thawing the workload")?;
        self.quiesced.store(false, Relaxed);
        disk.describe("thawing the disk").and(updated)
    }
}
