//! Removes the files that no record needs.

use std::collections::HashSet;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::Duration;

use airlock_common::block_store::BlockStore;
use airlock_common::error::Result;
use airlock_common::home::Folder;
use airlock_common::{files, ids};
use tokio::task::block_in_place;
use tokio::time::{sleep, timeout};

use super::registry::Supervisor;
use crate::records::{State, TemplateRecord};
use crate::sandbox::Sandbox;
use crate::template;

const FIRST_WAIT: Duration = Duration::from_secs(1);
const MAX_WAIT: Duration = Duration::from_secs(8);

impl Supervisor {
    /// Waits until no build or other work is under way, and holds new work back while the guards live.
    ///
    /// New work queues behind this wait. In a cluster, the work before it may be waiting on etcd or the bucket, so
    /// there it steps out of the queue from time to time.
    async fn stop_work(&self) -> Result<impl Send + '_> {
        let mut wait = if self.storage.is_some() { FIRST_WAIT } else { Duration::MAX };
        loop {
            let no_builds = self.templates.block_builds()?;
            match timeout(wait, self.work.write()).await {
                Ok(no_work) => return Ok((no_builds, no_work)),
                Err(_) => drop(no_builds),
            }
            sleep(wait).await;
            wait = (wait * 2).min(MAX_WAIT);
        }
    }

    /// Returns the bytes freed, here and in a cluster's bucket.
    pub async fn collect_garbage(&self) -> Result<u64> {
        let here = self.collect_local_garbage().await?;
        // A node that has no lease may not know the cluster's volumes.
        if self.fence().is_open() {
            block_in_place(|| self.volumes.collect_garbage())?;
        }
        block_in_place(airlock_common::heap::trim);
        block_in_place(|| BlockStore(&self.home).trim());
        match &self.storage {
            Some(storage) => Ok(here + storage.collect_garbage().await?),
            None => Ok(here),
        }
    }

    /// Removes the images, boot snapshots, layers and VMM binaries that nothing refers to, and the copies of
    /// snapshots that a bucket has.
    async fn collect_local_garbage(&self) -> Result<u64> {
        let _no_work = self.stop_work().await?;
        let _no_spares = self.pool.close().await;
        self.launcher.reaper.finish().await;
        let home = &self.home;
        let templates = self.store.all::<TemplateRecord>()?;
        let mut images: HashSet<String> = templates.iter().map(|template| template.image.clone()).collect();
        images.extend(template::debian_images(home));
        let mut vmms = self.launcher.vmms_in_use().await;
        let mut sizes_in_use = Vec::new();
        // Sandboxes come first: one that is checkpointed and removed meanwhile is then seen in its checkpoint.
        for view in self.list().iter().map(Sandbox::view) {
            sizes_in_use.push((view.record.setup.image.clone(), view.record.setup.machine));
            images.insert(view.record.setup.image);
            vmms.extend(view.vmm.map(|(_, build)| build));
            if let State::Paused { saved, .. } = view.record.state {
                vmms.push(saved.build);
            }
        }
        for snapshot in self.snapshots.list() {
            images.insert(snapshot.record.setup.image.clone());
            vmms.extend(snapshot.record.memory().map(|saved| saved.build.clone()));
        }
        let freed = block_in_place(|| {
            let unused_images = home
                .ids(Folder::Images)
                .into_iter()
                .filter(|id| !images.contains(id))
                .map(|id| home.entry(Folder::Images, &id));
            let garbage: Vec<PathBuf> = unused_images
                .chain(self.templates.take_stale_boots(&images, &templates, &sizes_in_use))
                .chain(self.snapshots.idle_copies())
                .chain(airlock_vmm::unused_binaries(home, &vmms))
                .collect();
            // Each folder is first renamed into scratch, so that a crash can't leave half of it in place.
            let discard = |folder: &PathBuf| {
                let size = files::size_on_disk(folder);
                let renamed = home.entry(Folder::Scratch, &ids::new());
                files::discard(if std::fs::rename(folder, &renamed).is_ok() { &renamed } else { folder });
                size
            };
            let remove = |file: PathBuf| {
                let size = file.metadata().map_or(0, |file| file.len().min(file.blocks() * 512));
                std::fs::remove_file(file).map_or(0, |()| size)
            };
            garbage
                .iter()
                .map(discard)
                .chain(
                    template::stale_cache(home, self.templates.caches(), &templates).into_iter().map(remove),
                )
                .sum()
        });
        block_in_place(|| self.templates.caches().rescan());
        self.templates.reload().map(|()| freed)
    }
}
