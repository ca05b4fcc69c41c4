//! A cluster's sandbox: its files go to the bucket, and it may go to another node.

use std::fs;
use std::path::Path;

use airlock_common::error::{Context, Result, error};
use airlock_common::files;
use airlock_vmm::{MEMORY_FILE, STATE_FILE};
use tokio::task::block_in_place;

use super::task::SandboxTask;
use crate::integrity;
use crate::layout::{DISK_FILE, JOURNAL_FILE, NAMES_FILE, disk_path, journal_path, names_path};
use crate::records::{SandboxRecord, SaveInfo, State, Upload};
use crate::remote::{UploadGuard, Uploaded};

impl SandboxTask {
    /// Puts a disk, and the memory in a folder, into the bucket, and names them in `next`. The result must be
    /// held until that is committed. For a sandbox that is no cluster's, it does nothing.
    pub(super) async fn upload(
        &self,
        next: &mut SandboxRecord,
        disk: &Path,
        memory: Option<&Path>,
        saved: Option<&SaveInfo>,
    ) -> Result<Option<UploadGuard>> {
        let Some(storage) = self.deps.storage.as_ref().filter(|_| next.placement.is_some()) else {
            return Ok(None);
        };
        // Damage that reached the bucket would get good checksums there.
        block_in_place(|| memory.map(integrity::verify_folder).transpose())?;
        let mut files = vec![(DISK_FILE, disk.to_owned())];
        files.extend(
            memory
                .into_iter()
                .flat_map(|folder| [MEMORY_FILE, STATE_FILE].map(|name| (name, folder.join(name)))),
        );
        files.extend(
            Some((NAMES_FILE, names_path(&self.deps.home, next))).filter(|(_, names)| names.exists()),
        );
        // Only a paused guest's journal is no newer than its memory.
        let journal = journal_path(&self.deps.home, next);
        if memory.is_some() && disk == disk_path(&self.deps.home, next) && journal.exists() {
            files.push((JOURNAL_FILE, journal));
        }
        let Uploaded { guard, manifest, bytes_sent } =
            self.unless_evicted(storage.upload(next, files)).await?;
        self.deps.monitor.count_upload(bytes_sent);
        self.keep_newer_upload(next);
        next.set_last_upload(Upload {
            manifest,
            serial: next.last_upload().map_or(0, |last| last.serial + 1),
            image: next.setup.image.clone(),
            machine: next.setup.machine,
            saved: saved.cloned(),
            has_memory: memory.is_some(),
        });
        Ok(Some(guard))
    }

    /// A node serves again only once its stale copies are gone, and that must not wait for a slow bucket.
    pub(super) async fn unless_evicted<T>(&self, transfer: impl Future<Output = Result<T>>) -> Result<T> {
        tokio::select! {
            outcome = transfer => outcome,
            _ = self.evicted.wait() => Err(error!(Unavailable, "sandbox {} is another node's now; try again", self.record.id)),
        }
    }

    /// A lost sandbox has only its disk, which may be newer than its last upload.
    pub(super) async fn upload_if_lost(&self, next: &mut SandboxRecord) -> Result<Option<UploadGuard>> {
        if !matches!(next.state, State::Lost { .. }) || next.needs_download() {
            return Ok(None);
        }
        self.upload(next, &disk_path(&self.deps.home, &self.record), None, None).await
    }

    /// A write that seemed to fail may have reached etcd. The upload before it may then be gone.
    pub(super) fn keep_newer_upload(&self, next: &mut SandboxRecord) {
        let recorded = self.deps.storage.as_ref().and_then(|storage| storage.last_upload(&next.id));
        if let Some(newer) =
            recorded.filter(|recorded| next.last_upload().is_none_or(|own| own.serial < recorded.serial))
        {
            next.set_last_upload(newer);
        }
    }

    /// Fetches its files, if it has come from another node without them.
    pub(super) async fn download_files(&mut self) -> Result<()> {
        let deps = self.deps.clone();
        let mut next = self.record.clone();
        let Some(storage) = deps.storage.as_ref().filter(|_| next.needs_download()) else { return Ok(()) };
        let upload = next.last_upload().ok_or_else(|| {
            error!(Refused, "sandbox {} was lost with its node, and has no snapshot", next.id)
        })?;
        let scratch = deps.home.scratch()?;
        self.unless_evicted(storage.download(&next.owner, &upload.manifest, scratch.path())).await?;
        let keep = || {
            files::discard(&self.folder());
            fs::create_dir(self.folder())?;
            fs::rename(scratch.path().join(DISK_FILE), disk_path(&deps.home, &next))?;
            let _ = fs::rename(scratch.path().join(NAMES_FILE), names_path(&deps.home, &next));
            let _ = fs::rename(scratch.path().join(JOURNAL_FILE), journal_path(&deps.home, &next));
            if let State::Paused { folder: Some(memory), .. } = &next.state {
                integrity::add_checksums(scratch.path())?;
                files::commit(scratch.path(), &self.folder().join(memory))?;
            }
            disk_path(&deps.home, &next).ancestors().take(3).try_for_each(files::sync)
        };
        block_in_place(keep).context("saving what the bucket gave")?;
        next.placement.iter_mut().for_each(|placement| placement.needs_download = false);
        self.commit(next).await
    }

    pub(super) async fn hand_over(&mut self, to: &str) -> Result<()> {
        if self.record.is_running() {
            self.pause(true).await?;
        }
        let mut next = self.record.clone();
        let _upload = self.upload_if_lost(&mut next).await?;
        // Once its record names another node, that counts for its owner. A failure restores this.
        self.allocation.set(Default::default());
        self.commit(next.moved_to(to)).await?;
        self.destroy("moved", to).await
    }
}
