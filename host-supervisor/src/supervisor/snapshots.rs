//! The requests about stored state: `diff`, `rollback`, `import` and `gc`.

use std::collections::HashSet;
use std::path::PathBuf;
use std::sync::Arc;

use airlock_protocol::guest::Difference;
use tokio::task::block_in_place;

use super::Supervisor;
use crate::error::{Context, Result, blocking, error};
use crate::home::Folder;
use crate::sandbox::{BOOT_DEADLINE, DISK_FILE, Request, Restore, Sandbox, Start};
use crate::snapshot::diff::{self, Report};
use crate::snapshot::{Snapshot, archive};
use crate::store::{SnapshotRecord, State, TemplateRecord};
use crate::template::{self, image};
use crate::vmm::Pace;
use crate::{files, ids, units, vmm};

impl Supervisor {
    /// The files that differ since the checkpoint, or else since the template.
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
                let reading = tokio::spawn(async move { supervisor.report_of(&checkpoint).await });
                reading.await.context("a task failed").flatten().context("reading the checkpoint")?
            }
            None => Report::new(),
        };
        Ok(block_in_place(|| diff::between(&before, &after)))
    }

    /// The host never parses a guest's disk, so a passing VM reads it. Its workload must not run: either
    /// it is restored frozen and never woken, or it is booted afresh.
    async fn report_of(&self, checkpoint: &Snapshot) -> Result<Report> {
        let _working = self.begin_work().await?;
        self.host.need_files(checkpoint).await?;
        let (host, scratch, mut setup) =
            (&self.host, self.host.home.scratch()?, checkpoint.record.setup.clone());
        let frozen = checkpoint.record.memory().filter(|saved| saved.quiesced);
        let start = match Start::choose(host, &mut setup, frozen, &checkpoint.folder, Restore::default())
            .await
        {
            Ok(start) => start,
            Err(_) => Start::choose(host, &mut setup, None, &checkpoint.folder, Restore::default()).await?,
        };
        let disk = scratch.path().join(DISK_FILE);
        block_in_place(|| files::clone(&checkpoint.folder.join(DISK_FILE), &disk))
            .context("copying the disk")?;
        let live = start.launch(&host.home, &setup, disk, Pace::Running).await?;
        let reading = async {
            if start.is_cold() {
                live.guest.wake(Default::default(), BOOT_DEADLINE).await?;
            }
            diff::report(&live.guest).await
        };
        let report = live.vm.watching(reading).await;
        live.end(error!(Other, "the checkpoint has been read")).await;
        report
    }

    /// Counts as work, so that `gc` can't take the checkpoint's image before the sandbox's record names it.
    pub async fn roll_back(&self, sandbox: &Sandbox, checkpoint: &str, how: Restore) -> Result<()> {
        let _working = self.begin_work().await?;
        let checkpoint = self.host.snapshots.find(checkpoint)?;
        self.host.need_files(&checkpoint).await?;
        sandbox.request(Request::Rollback(checkpoint, how)).await
    }

    pub async fn import(
        &self,
        export: PathBuf,
        owner: String,
        name: String,
        trust: bool,
    ) -> Result<Arc<Snapshot>> {
        let (_working, host) = (self.begin_work().await?, self.host.clone());
        blocking(move || {
            let (record, folder) = archive::import(&host.home, &export, trust)?;
            let record =
                SnapshotRecord { id: ids::new(), owner, name, created_ms: units::now_ms(), ..record };
            host.snapshots.commit(&host.home, &host.store, record, folder)
        })
        .await
    }

    /// Returns the bytes freed, here and in a cluster's bucket.
    pub async fn collect_garbage(&self) -> Result<u64> {
        let here = self.collect_local_garbage().await?;
        block_in_place(crate::heap::trim);
        match &self.host.cluster {
            Some(cluster) => Ok(here + cluster.collect_garbage().await?),
            None => Ok(here),
        }
    }

    /// Removes the images, boot snapshots, layers and VMM binaries that nothing refers to, and the copies of
    /// snapshots that a bucket has.
    async fn collect_local_garbage(&self) -> Result<u64> {
        let _no_builds = self.host.templates.without_builds()?;
        let _alone = self.work.write().await;
        let _no_spares = self.host.pool.close().await;
        let (home, templates) = (&self.host.home, self.host.store.all::<TemplateRecord>()?);
        let mut images: HashSet<String> = templates.iter().map(|template| template.image.clone()).collect();
        images.extend(image::from_debian(home));
        let mut builds = self.host.backends.in_use().await;
        // Sandboxes first: one that is checkpointed and removed meanwhile is then seen in its checkpoint.
        for view in self.list().iter().map(Sandbox::view) {
            images.insert(view.record.setup.image);
            builds.extend(view.vmm.map(|(_, build)| build));
            if let State::Paused { saved, .. } = view.record.state {
                builds.push(saved.build);
            }
        }
        for snapshot in self.host.snapshots.list() {
            images.insert(snapshot.record.setup.image.clone());
            builds.extend(snapshot.record.memory().map(|saved| saved.build.clone()));
        }
        Ok(block_in_place(|| {
            let unused_images = home
                .ids(Folder::Images)
                .into_iter()
                .filter(|id| !images.contains(id))
                .map(|id| home.entry(Folder::Images, &id));
            let garbage: Vec<PathBuf> = unused_images
                .chain(template::stale_boots(home, &images, &templates))
                .chain(self.host.snapshots.idle_copies())
                .chain(vmm::unused_binaries(home, &builds))
                .collect();
            // By way of scratch, so that a crash can't leave half of one where it would be taken for whole.
            let discard = |folder: &PathBuf| {
                let (size, doomed) = (files::size_on_disk(folder), home.entry(Folder::Scratch, &ids::new()));
                files::discard(if std::fs::rename(folder, &doomed).is_ok() { &doomed } else { folder });
                size
            };
            let remove = |file: PathBuf| {
                let size = file.metadata().map_or(0, |file| file.len());
                std::fs::remove_file(file).map_or(0, |()| size)
            };
            garbage
                .iter()
                .map(discard)
                .chain(template::stale_cache(home, &templates).into_iter().map(remove))
                .sum()
        }))
    }
}
