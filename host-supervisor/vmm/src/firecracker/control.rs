//! Boots, restores, snapshots and resumes a Firecracker process through its API.

use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use airlock_common::checksums::{self, ChecksummedFile};
use airlock_common::error::{Context, Result};
use airlock_common::{files, procfs, space};
use firecracker_rs_sdk::models::SnapshotType;

use super::api::Api;
use super::command::share_file;
use super::paths::{API_SOCKET, DISK, IMAGE, SAVED_MEMORY, SAVED_STATE, root};
use super::requests;
use crate::capture::{Capture, read_state};
use crate::hypervisor::Vmm;
use crate::launch::{Launch, Source, StartMode, kernel_arguments};
use crate::metadata::VmMetadata;

async fn connect(vm: &VmMetadata) -> Result<Api> {
    Api::connect(&root(vm).join(API_SOCKET)).await
}

pub async fn start(vmm: &Vmm, vm: &VmMetadata, launch: &Launch) -> Result<()> {
    let mut api = connect(vm).await?;
    match launch.source {
        Source::Snapshot(_) => api.send(requests::load_snapshot(launch.mode != StartMode::Stopped)).await?,
        Source::Boot { is_build_step, .. } => {
            let arguments =
                kernel_arguments("vsock", is_build_step, "reboot=k i8042.noaux i8042.nomux i8042.dumbkbd");
            for request in requests::boot(vm.machine, arguments) {
                api.send(request).await?;
            }
        }
    }
    // A snapshot holds the limits from when it was taken, which may have changed since.
    for drive in [IMAGE, DISK] {
        api.send(requests::limit_rate(drive, vmm.limits.disk_rate.0, vmm.limits.disk_operations.into()))
            .await?;
    }
    Ok(())
}

/// Each snapshot resets Firecracker's record of dirty pages, so one that is thrown away would corrupt
/// the next. So the link to the base is removed before asking, and is put back only by a snapshot that
/// was kept. Without it, all of memory is saved.
pub async fn capture(vm: &VmMetadata, pid: u32, working_set: Vec<u8>) -> Result<Capture> {
    static EXACT_HOLES: OnceLock<bool> = OnceLock::new();
    let base = ChecksummedFile::open(&vm.base())
        .ok()
        .filter(|base| base.file.metadata().is_ok_and(|file| file.len() == vm.machine.memory_bytes))
        .filter(|_| *EXACT_HOLES.get_or_init(|| files::holes_are_exact(&vm.folder).unwrap_or(false)));
    // A page that the guest has written and then freed is still in a diff, as zeros.
    let max_bytes =
        base.as_ref().and_then(|_| procfs::peak_memory(pid)).unwrap_or(u64::MAX).min(vm.machine.memory_bytes);
    fs::File::open(&vm.folder)
        .and_then(|folder| space::ensure_room(&folder, max_bytes))
        .context("saving the memory")?;
    checksums::unlink(&vm.base()).context("preparing the snapshot")?;
    // A supervisor that died may have left these, and a diff would be written on top.
    drop([SAVED_STATE, SAVED_MEMORY].map(|name| open_and_unlink(&root(vm).join(name))));
    let mut api = connect(vm).await?;
    api.send(requests::pause()).await?;
    airlock_common::crash::point("snapshot.stopped");
    let kind = if base.is_some() { SnapshotType::Diff } else { SnapshotType::Full };
    let created = api.send(requests::create_snapshot(kind)).await;
    let [state, pages] = [SAVED_STATE, SAVED_MEMORY].map(|name| open_and_unlink(&root(vm).join(name)));
    created?;
    let reading = "reading Firecracker's snapshot";
    let state = state.and_then(read_state).context(reading)?;
    let pages = pages.context(reading)?;
    let changed = files::data_ranges(&pages).context(reading)?;
    let memory_bytes = vm.machine.memory_bytes;
    Ok(Capture { state, pages, changed, freed: Vec::new(), base, memory_bytes, working_set })
}

pub async fn resume(vm: &VmMetadata) -> Result<()> {
    connect(vm).await?.send(requests::resume()).await
}

pub async fn rescan_disk(vm: &VmMetadata) -> Result<()> {
    connect(vm).await?.send(requests::reopen_drive(DISK)).await
}

pub async fn replace_image(vm: &VmMetadata, image: &Path) -> Result<()> {
    fs::remove_file(root(vm).join(IMAGE))
        .and_then(|()| share_file(vm, IMAGE, image))
        .context("linking the image")?;
    connect(vm).await?.send(requests::reopen_drive(IMAGE)).await
}

/// Repairs a VM that was left at any step of a snapshot. After a resume, vsock waits for the guest to
/// confirm a reset that only a snapshot sends. A snapshot that can't be written sends it too.
pub async fn recover(vm: &VmMetadata) -> Result<()> {
    let mut api = connect(vm).await?;
    api.send(requests::pause()).await?;
    let _ = api.send(requests::create_unwritable_snapshot()).await;
    drop([SAVED_STATE, SAVED_MEMORY].map(|name| open_and_unlink(&root(vm).join(name))));
    Ok(())
}

fn open_and_unlink(path: &Path) -> std::io::Result<fs::File> {
    let file = files::open_untrusted(path);
    let _ = fs::remove_file(path);
    file
}
