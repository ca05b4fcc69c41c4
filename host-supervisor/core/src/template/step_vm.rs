//! The VM that a build keeps for its steps. Between two of them it has no root, and both its drives can change.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use airlock_common::error::{Context, Result, error, unexpected};
use airlock_common::progress::Progress;
use airlock_common::units::GIB;
use airlock_protocol::guest::{BeginStep, Empty, Request, WakeRequest, reply, request};
use airlock_vmm::{Machine, Vmm};
use tokio::task::JoinHandle;

use super::build_vm::{BuildVm, BuildVms, Payer};
use super::step_mounts::StepDrive;
use crate::guest::{self, Guest};
use crate::layout::DISK_FILE;
use crate::live_vm::BOOT_DEADLINE;

/// This is more than the largest root that the builder writes.
const IMAGE_DRIVE_BYTES: u64 = 512 * GIB;
/// Unmounting writes out all that the step has left in memory.
const UNMOUNT_DEADLINE: Duration = Duration::from_secs(600);

/// A root image that ends in a hole while this lives. QEMU can't resize a read-only drive, so every root must have
/// one length.
pub struct PaddedRoot<'a> {
    path: &'a Path,
    file: File,
    len: u64,
}

impl<'a> PaddedRoot<'a> {
    pub fn new(path: &'a Path) -> io::Result<Self> {
        // Each VMM has a user of its own. The home's mode keeps others out.
        fs::set_permissions(path, Permissions::from_mode(0o644))?;
        let file = File::options().write(true).open(path)?;
        let len = file.metadata()?.len();
        file.set_len(IMAGE_DRIVE_BYTES).map(|()| Self { path, file, len })
    }

    /// The VMM keeps its image open, so no other file can get that one's number.
    fn inode(&self) -> Result<u64> {
        Ok(self.file.metadata().context("opening the step's root")?.ino())
    }
}

impl Drop for PaddedRoot<'_> {
    fn drop(&mut self) {
        let _ = self.file.set_len(self.len);
    }
}

pub struct StepVm {
    pub vm: BuildVm,
    image_inode: u64,
    /// The writable drive only grows.
    drive_bytes: u64,
    /// The guest clears the last step away while the host applies its layer. This says whether it can take another.
    clearing: Option<JoinHandle<Result<bool>>>,
}

impl StepVm {
    pub async fn boot(
        vms: &BuildVms,
        vmm: &Vmm,
        kernel: &Path,
        root: &PaddedRoot<'_>,
        machine: Machine,
        payer: Payer<'_>,
    ) -> Result<Self> {
        let image_inode = root.inode()?;
        let vm = vms.boot(vmm, kernel, root.path.into(), machine, None, payer).await?;
        Ok(Self { vm, image_inode, drive_bytes: machine.disk_bytes, clearing: None })
    }

    /// Readies a VM that has run a step for one on `root`. If that fails, a new VM will do.
    pub async fn reuse(&mut self, root: &PaddedRoot<'_>, progress: &Progress) -> Result<()> {
        if !self.wait_until_clear(progress).await? {
            return Err(error!(Other, "the last step changed its kernel's state"));
        }
        let inode = root.inode()?;
        if std::mem::replace(&mut self.image_inode, inode) != inode {
            self.vm.live.vm.replace_image(root.path).await?;
        }
        Ok(())
    }

    pub fn drive_path(&self) -> PathBuf {
        self.vm.folder.path().join(DISK_FILE)
    }

    /// Boots the step's system from the root and from `drive`.
    pub async fn begin(
        &mut self,
        drive: &StepDrive<'_>,
        step: BeginStep,
        ca_certificate: &str,
        progress: &Progress,
    ) -> Result<()> {
        let live = &self.vm.live;
        let has_grown = drive.bytes() > self.drive_bytes;
        self.drive_bytes = self.drive_bytes.max(drive.bytes());
        drive.set_len(self.drive_bytes)?;
        if has_grown {
            live.vm.resize_disk(self.drive_bytes).await?;
        }
        guest::check_size(&step)?;
        let beginning = async {
            call(&live.guest, request::Kind::BeginStep(step)).await?;
            let identity = Some(guest::identity("template", "", ca_certificate));
            live.guest.wake(WakeRequest { identity, ..WakeRequest::default() }, BOOT_DEADLINE).await
        };
        let begun = self.vm.run_within(BOOT_DEADLINE, progress, beginning).await?;
        begun.ok_or_else(|| error!(Unavailable, "the step's VM does not answer"))
    }

    /// Kills what the step has left running, which must not write while the layer is read, and removes its mounts.
    pub async fn stop(&self) -> Result<()> {
        call(&self.vm.live.guest, request::Kind::StopStep(Empty {})).await.map(drop)
    }

    /// Has the guest unmount both drives, and doesn't wait for that.
    pub fn clear(&mut self) {
        let guest = Arc::clone(&self.vm.live.guest);
        self.clearing = Some(tokio::spawn(async move {
            match call(&guest, request::Kind::EndStep(Empty {})).await? {
                Some(reply::Kind::StepEnded(ended)) => Ok(ended.reusable),
                _ => Err(unexpected()),
            }
        }));
    }

    /// Waits for [`Self::clear`], and says whether the VM is as good as new.
    pub async fn wait_until_clear(&mut self, progress: &Progress) -> Result<bool> {
        let Some(clearing) = self.clearing.take() else { return Ok(true) };
        let cleared = async { clearing.await.context("unmounting the step's disk")? };
        let cleared = self.vm.run_within(UNMOUNT_DEADLINE, progress, cleared).await?;
        cleared.ok_or_else(|| error!(Unavailable, "the step's VM does not answer"))
    }
}

async fn call(guest: &Guest, kind: request::Kind) -> Result<Option<reply::Kind>> {
    let reply = guest.call(Request { id: String::new(), kind: Some(kind) }).await?;
    let kind = reply.kind.clone();
    guest::succeeded(reply).map(|()| kind)
}
