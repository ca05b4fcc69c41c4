//! Grows a disk while the guest runs, and changes CPUs and memory by a cold boot.

use airlock_common::config::Config;
use airlock_common::error::{Context, Result};
use airlock_common::progress::Progress;
use airlock_common::refusal::Refusal;
use airlock_common::{crash, units};
use airlock_vmm::{Machine, Size};
use tokio::task::block_in_place;

use super::task::SandboxTask;
use crate::launcher::RestoreOptions;
use crate::layout::{disk_path, set_disk_size};
use crate::{image, integrity};

impl SandboxTask {
    /// Takes room for the new size, or refuses it.
    pub(super) fn claim_size(&mut self, options: RestoreOptions, config: &Config) -> Result<Machine> {
        let current = self.record.setup.machine;
        let wanted = current.resized(options.size)?;
        if !options.cold && !wanted.has_cpus_and_memory_of(current) {
            return Err(Refusal::SizeNeedsColdBoot.into_error());
        }
        self.allocation.claim(&self.deps.home, config, wanted).map(|()| wanted)
    }

    pub(super) async fn resize(&mut self, options: RestoreOptions) -> Result<()> {
        // Whatever can refuse the new size does so before the processes end.
        let config = Config::load(&self.deps.home)?;
        let wanted = self.claim_size(options, &config)?;
        if let Some(live) = self.live.as_ref().filter(|_| options.cold) {
            if options.size.disk_bytes != 0 {
                live.grow_file_system(0).await.context("the disk did not grow")?;
            }
            integrity::check_image(&self.deps.home, &self.record.setup.image, &image::FILES)?;
            self.deps.launcher.vmm(options.backend, &config, &Progress::silent()).await?;
            // If the boot fails, only a resume may try it again.
            self.pause_as(self.record.clone(), false, false).await?;
        }
        if self.live.is_none() {
            self.resume(RestoreOptions { size: Size { disk_bytes: 0, ..options.size }, ..options }).await?;
        }
        if options.size.disk_bytes != 0 {
            self.allocation.claim(&self.deps.home, &config, wanted)?;
            self.grow_disk(wanted.disk_bytes).await.context("the disk did not grow")?;
        }
        let [memory, disk] = [wanted.memory_bytes, wanted.disk_bytes].map(units::size);
        self.emit_event("resized", &format!("{} CPUs, {memory} of memory, {disk} of disk", wanted.cpus));
        Ok(())
    }

    /// Each step can be repeated, so the same request finishes one that a crash cut short.
    async fn grow_disk(&mut self, bytes: u64) -> Result<()> {
        let Some(live) = &self.live else { return Ok(()) };
        // An old agent or an old disk fails here, while nothing has changed.
        live.grow_file_system(0).await?;
        let disk = disk_path(&self.deps.home, &self.record);
        let set_size = |bytes| block_in_place(|| set_disk_size(&disk, bytes)).context("lengthening its file");
        let mut next = self.record.clone();
        next.setup.machine.disk_bytes = bytes;
        let recording = async {
            set_size(bytes)?;
            crash::point("resize.lengthened");
            self.commit(next).await
        };
        if let Err(error) = recording.await {
            let _ = set_size(self.record.setup.machine.disk_bytes);
            return Err(error);
        }
        crash::point("resize.recorded");
        let Some(live) = &self.live else { return Ok(()) };
        live.vm.resize_disk(bytes).await?;
        live.grow_file_system(bytes).await
    }
}
