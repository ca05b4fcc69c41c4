//! Controls a running QEMU through its monitor.

use std::fs::File;

use airlock_common::error::{Context, Result, error};
use airlock_common::task::blocking;

use super::command::socket_path;
use super::memory;
use super::qmp::{Qmp, Request};
use crate::capture::Capture;
use crate::metadata::VmMetadata;

async fn monitor(vm: &VmMetadata) -> Result<Qmp> {
    Qmp::connect(&socket_path(vm, "qmp")).await
}

/// Waits until the state has been read, so that a bad state fails before anything relies on it.
pub async fn wait_until_loaded(vm: &VmMetadata) -> Result<()> {
    let mut qmp = monitor(vm).await?;
    while qmp.run(Request::QueryStatus {}).await?["status"] == "inmigrate" {
        tokio::task::yield_now().await;
    }
    Ok(())
}

pub async fn resume(vm: &VmMetadata) -> Result<()> {
    monitor(vm).await?.run(Request::Cont {}).await.map(drop)
}

pub async fn capture(vm: &VmMetadata, pid: u32) -> Result<Capture> {
    let mut qmp = monitor(vm).await?;
    qmp.run(Request::Stop {}).await?;
    airlock_common::crash::point("snapshot.stopped");
    // A stopped QEMU still hands the guest what was left in a serial port's socket. If that happens
    // while memory is being read, the devices' state shows it.
    let mut state = qmp.device_state().await?;
    for _ in 0..10 {
        let metadata = vm.clone();
        let (pages, changed) =
            blocking(move || memory::changed_pages(&metadata, pid).context("reading QEMU's memory")).await?;
        let before = std::mem::replace(&mut state, qmp.device_state().await?);
        if before == state {
            return Ok(Capture {
                state,
                pages,
                changed,
                base: Some(File::open(vm.base()).context("opening the base memory")?),
                memory_bytes: vm.machine.memory_bytes,
            });
        }
    }
    Err(error!(Unavailable, "QEMU's devices did not come to rest"))
}
