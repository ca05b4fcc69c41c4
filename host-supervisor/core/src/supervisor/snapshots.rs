//! The requests about stored state: `diff`, `rollback` and `import`.

use std::path::PathBuf;
use std::sync::Arc;

use airlock_common::error::{Context, Result, error};
use airlock_common::task::{blocking, spawn_uncancellable};
use airlock_common::{files, ids, units};
use airlock_protocol::guest::Difference;
use airlock_vmm::StartMode;
use tokio::task::block_in_place;

use super::registry::Supervisor;
use crate::launcher::RestoreOptions;
use crate::layout::DISK_FILE;
use crate::live_vm::BOOT_DEADLINE;
use crate::records::SnapshotRecord;
use crate::sandbox::{Request, Sandbox};
use crate::snapshot::diff::{self, Report};
use crate::snapshot::{Snapshot, archive};

impl Supervisor {
    /// Returns the files that differ since the checkpoint, or else since the template.
    pub async fn diff(
        self: &Arc<Self>,
        sandbox: &Sandbox,
        since: Option<Arc<Snapshot>>,
    ) -> Result<Vec<Difference>> {
        if since.as_ref().is_some_and(|since| since.record.setup.image != sandbox.view().record.setup.image) {
            return Err(error!(
                Invalid,
                "the checkpoint and the sandbox come from different templates, so they can't be compared"
            ));
        }
        let after = diff::report(&*sandbox.guest().await?).await?;
        let before = match since {
            Some(checkpoint) => {
                let supervisor = self.clone();
                let reading = spawn_uncancellable(async move { supervisor.report_of(&checkpoint).await });
                reading.await.context("reading the checkpoint")?
            }
            None => Report::new(),
        };
        Ok(block_in_place(|| diff::between(&before, &after)))
    }

    /// The host never parses a guest's disk, so a temporary VM reads it. Its workload must not run: either
    /// it is restored frozen and never woken, or it is booted afresh.
    async fn report_of(&self, checkpoint: &Snapshot) -> Result<Report> {
        let _working = self.begin_work().await?;
        self.snapshots.fetch_files(checkpoint).await?;
        let scratch = self.home.scratch()?;
        let mut setup = checkpoint.record.setup.clone();
        let frozen = checkpoint.record.memory().filter(|saved| saved.quiesced);
        let original = checkpoint.folder.join(DISK_FILE);
        let options = RestoreOptions::default();
        let plan = match self.launcher.plan(&mut setup, frozen, &checkpoint.folder, &original, options).await
        {
            Ok(plan) => plan,
            Err(_) => self.launcher.plan(&mut setup, None, &checkpoint.folder, &original, options).await?,
        };
        let disk = scratch.path().join(DISK_FILE);
        block_in_place(|| files::clone(&original, &disk)).context("copying the disk")?;
        let live = self.launcher.launch(&plan, &setup, disk, StartMode::Running).await?;
        let reading = async {
            if plan.is_cold() {
                live.guest.wake(Default::default(), BOOT_DEADLINE).await?;
            }
            diff::report(&live.guest).await
        };
        let report = live.vm.while_alive(reading).await;
        live.end(error!(Other, "the checkpoint has been read")).await;
        report
    }

    /// This counts as work, so that `gc` can't take the checkpoint's image before the sandbox's record names it.
    pub async fn roll_back(
        &self,
        sandbox: &Sandbox,
        checkpoint: &str,
        options: RestoreOptions,
        hold: bool,
    ) -> Result<()> {
        let _working = self.begin_work().await?;
        let checkpoint = self.snapshots.find(checkpoint)?;
        let _image = self.templates.pin_image(&checkpoint.record.setup.image);
        self.snapshots.fetch_files(&checkpoint).await?;
        sandbox.request(Request::Rollback { checkpoint, options, hold }).await
    }

    pub async fn import(
        &self,
        export: PathBuf,
        owner: String,
        name: String,
        trust: bool,
    ) -> Result<Arc<Snapshot>> {
        let _working = self.begin_work().await?;
        let home = self.home.clone();
        let (record, folder) = blocking(move || archive::import(&home, &export, trust)).await?;
        let _image = self.templates.pin_image(&record.setup.image);
        let record = SnapshotRecord { id: ids::new(), owner, name, created_ms: units::now_ms(), ..record };
        self.snapshots.commit(record, folder).await
    }
}
