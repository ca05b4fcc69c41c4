//! Controls a running QEMU through its monitor.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use airlock_common::error::{Context, Result, error};
use tokio::task::block_in_place;

use super::command::socket_path;
use super::memory::{Baseline, Changes};
use super::qmp::{Qmp, Request};
use crate::capture::Capture;
use crate::metadata::VmMetadata;

const LOAD_DEADLINE: Duration = Duration::from_secs(60);

async fn monitor(vm: &VmMetadata) -> Result<Qmp> {
    Qmp::connect(&socket_path(vm, "qmp")).await
}

/// Waits until the state has been read, so that a bad state fails before anything relies on it.
pub async fn wait_until_loaded(vm: &VmMetadata) -> Result<()> {
    let loaded = async {
        let mut qmp = monitor(vm).await?;
        while qmp.run(Request::QueryStatus {}).await?["status"] == "inmigrate" {
            tokio::task::yield_now().await;
        }
        Ok(())
    };
    let late = |_| error!(Unavailable, "QEMU did not finish loading the saved state");
    tokio::time::timeout(LOAD_DEADLINE, loaded).await.map_err(late)?
}

pub async fn resume(vm: &VmMetadata) -> Result<()> {
    monitor(vm).await?.run(Request::Cont {}).await.map(drop)
}

pub async fn resize_disk(vm: &VmMetadata, size: u64) -> Result<()> {
    monitor(vm).await?.run(Request::BlockResize { device: "disk", size }).await.map(drop)
}

/// The old file stays open until QEMU ends, unless it is the one that QEMU started with.
pub async fn replace_image(vm: &VmMetadata, image: &Path) -> Result<()> {
    let file = File::open(image).context("opening the image")?;
    let mut qmp = monitor(vm).await?;
    let drives = qmp.run(Request::QueryBlock {}).await?;
    let drive = drives.as_array().into_iter().flatten().find(|drive| drive["device"] == "image");
    let path =
        drive.and_then(|drive| drive["qdev"].as_str()).ok_or_else(|| error!(Other, "QEMU has no image"))?;
    let set = qmp.add_fd(&file).await?;
    let node_name = &format!("image-{set}");
    let filename = &format!("/dev/fdset/{set}");
    let add = Request::BlockdevAdd {
        driver: "file",
        node_name,
        filename,
        read_only: true,
        locking: "off",
        drop_cache: false,
    };
    qmp.run(add).await?;
    qmp.run(Request::QomSet { path, property: "drive", value: node_name }).await.map(drop)
}

pub fn read_baseline(vm: &VmMetadata) -> Result<Baseline> {
    block_in_place(|| Baseline::read(vm)).context("opening the base memory")
}

pub async fn capture(vm: &VmMetadata, pid: u32, baseline: Baseline, working_set: Vec<u8>) -> Result<Capture> {
    let mut qmp = monitor(vm).await?;
    qmp.run(Request::Stop {}).await?;
    airlock_common::crash::point("snapshot.stopped");
    // A stopped QEMU still hands the guest what was left in a serial port's socket. If that happens
    // while memory is being read, the devices' state shows it.
    let mut state = qmp.device_state().await?;
    for _ in 0..10 {
        let Changes { pages, changed, freed } =
            block_in_place(|| baseline.changes(vm, pid)).context("reading QEMU's memory")?;
        let before = std::mem::replace(&mut state, qmp.device_state().await?);
        if before == state {
            return Ok(Capture {
                state,
                pages,
                changed,
                freed,
                base: Some(baseline.last),
                memory_bytes: vm.machine.memory_bytes,
                working_set,
            });
        }
    }
    Err(error!(Unavailable, "QEMU's devices did not come to rest"))
}
