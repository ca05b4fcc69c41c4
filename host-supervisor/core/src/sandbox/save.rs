//! Pauses and snapshots. Whatever fails, the guest is left running.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use airlock_common::config::Config;
use airlock_common::error::{Context, Result};
use airlock_common::home::Folder;
use airlock_common::refusal::Refusal;
use airlock_common::{OPERATOR, checksums, crash, files, ids, units};
use airlock_egress::names;
use airlock_vmm::{MEMORY_FILE, STATE_FILE, WORKING_SET_FILE};
use tokio::task::block_in_place;

use super::task::SandboxTask;
use crate::account::{Allocation, Resource};
use crate::layout::{DISK_FILE, disk_path, names_path};
use crate::live_vm::LiveVm;
use crate::records::{SandboxRecord, SaveInfo, SnapshotRecord, State};
use crate::snapshot::Snapshot;

/// Holds a snapshot's part of its owner's quota, until the catalog counts it.
struct SnapshotRoom {
    allocation: Allocation,
    config: Config,
    bytes: u64,
}

impl SnapshotRoom {
    fn fit(&mut self, bytes: u64) -> Result<()> {
        self.allocation.grow(&self.config, Resource::Storage, bytes.saturating_sub(self.bytes))?;
        self.bytes = self.bytes.max(bytes);
        Ok(())
    }
}

impl SandboxTask {
    pub(super) async fn pause(&mut self, wakes: bool) -> Result<()> {
        self.pause_as(self.record.clone(), wakes, true).await
    }

    pub(super) async fn suspend(&mut self, keep_memory: bool) -> Result<()> {
        let mut suspended = self.record.clone();
        let policy = suspended.timeout_policy.get_or_insert_default();
        policy.is_suspended = true;
        suspended.expires_ms = policy.retention_ms.map(|ms| units::now_ms() + ms);
        // A request must not come back to a guest that has lost its processes, unasked.
        let wakes = policy.wakes && keep_memory;
        if let State::Lost { .. } = suspended.state {
            let _upload = self.upload_if_lost(&mut suspended).await?;
            return self.commit(suspended).await;
        }
        self.pause_as(suspended, wakes, keep_memory).await
    }

    /// `paused` is the record to be, but for its state.
    pub(super) async fn pause_as(
        &mut self,
        mut paused: SandboxRecord,
        wakes: bool,
        keep_memory: bool,
    ) -> Result<()> {
        if let State::Paused { wakes: current, .. } = &mut paused.state {
            *current = wakes;
            return self.commit(paused).await;
        }
        self.check_disk_not_full()?;
        let Some(live) = self.live.take() else { return Ok(()) };
        self.hide_guest();
        let folder = format!("paused-{}", ids::new());
        let memory = self.folder().join(&folder);
        let folder = keep_memory.then_some(folder);
        let saving = async {
            let saved = if keep_memory {
                self.save_memory(&live, &memory).await
            } else {
                self.save_disk(&live).await
            }?;
            let disk = disk_path(&self.deps.home, &self.record);
            let _upload =
                self.upload(&mut paused, &disk, keep_memory.then_some(&memory), Some(&saved)).await?;
            self.commit(SandboxRecord { state: State::Paused { folder, saved, wakes }, ..paused }).await
        };
        if let Err(error) = saving.await {
            files::discard(&memory);
            self.live = Some(live);
            self.resume_after_capture(false).await;
            return Err(error.with_prefix("the sandbox was not paused"));
        }
        crash::point("pause.recorded");
        live.end(Refusal::InterruptedByPause { id: self.record.id.clone() }.into_error()).await;
        self.emit_event("paused", "");
        Ok(())
    }

    async fn resume_after_capture(&mut self, captured: bool) {
        let Some(live) = &self.live else { return };
        if let Err(error) = live.resume(captured).await {
            self.mark_lost(format!("its VM did not go on after a snapshot: {error}")).await;
        }
    }

    async fn save_disk(&self, live: &LiveVm) -> Result<SaveInfo> {
        let (_, saved) = live.stop().await?;
        block_in_place(|| files::sync(&disk_path(&self.deps.home, &self.record)))
            .context("saving its disk")?;
        Ok(saved)
    }

    /// The disk stays where it is.
    async fn save_memory(&self, live: &LiveVm, destination: &Path) -> Result<SaveInfo> {
        let scratch = self.deps.home.scratch()?;
        let (capture, saved) = live.stop().await?;
        let save = || {
            capture.write_into(scratch.path())?;
            files::sync(&disk_path(&self.deps.home, &self.record))?;
            // There is none if the guest has looked nothing up.
            let _ = files::sync(&names_path(&self.deps.home, &self.record));
            files::commit(scratch.path(), destination)?;
            files::sync(&self.deps.home.folder(Folder::Sandboxes))
        };
        block_in_place(save).context("saving its memory")?;
        crash::point("pause.saved");
        Ok(saved)
    }

    /// A checkpoint that has a `trigger` is automatic.
    pub(super) async fn snapshot(
        &mut self,
        keep_as: Option<String>,
        trigger: Option<String>,
    ) -> Result<Arc<Snapshot>> {
        let deps = self.deps.clone();
        if self.record.owner == OPERATOR {
            deps.snapshots.check_name(keep_as.as_deref().unwrap_or_default())?;
        }
        let is_charged = keep_as.is_some() && self.record.owner != OPERATOR;
        let mut room = is_charged.then(|| self.reserve_snapshot()).transpose()?;
        let scratch = deps.home.scratch()?;
        let (saved, stopped) = self.copy_state(scratch.path()).await.context("no snapshot was taken")?;
        if let Some(room) = &mut room {
            room.fit(files::size_on_disk(scratch.path())).context("no snapshot was taken")?;
        }
        let mut next = self.record.clone();
        let mut upload = None;
        if keep_as.is_some() {
            let disk = scratch.path().join(DISK_FILE);
            block_in_place(|| self.sum_disk(&disk)).context("no snapshot was taken")?;
            let memory = saved.as_ref().map(|_| scratch.path());
            upload = self
                .upload(&mut next, &disk, memory, saved.as_ref())
                .await
                .context("no snapshot was taken")?;
        }
        let record = SnapshotRecord {
            manifest: upload.as_ref().and(next.last_upload()).map(|stored| stored.manifest.clone()),
            bytes: None,
            id: ids::new(),
            owner: self.record.owner.clone(),
            name: keep_as.clone().unwrap_or_default(),
            created_ms: units::now_ms(),
            sandbox: self.record.id.clone(),
            parent: self.record.parent.clone(),
            setup: self.record.setup.clone(),
            has_memory: saved.is_some(),
            saved,
            stopped_ms: units::millis(stopped),
            names: names::read(&names_path(&deps.home, &self.record)),
            notes: self.record.notes.clone(),
            trigger,
        };
        let snapshot = match keep_as {
            Some(_) => deps.snapshots.commit(record, scratch).await?,
            None => block_in_place(|| Snapshot::temporary(record, scratch))?,
        };
        drop(room);
        if let Some(name) = &keep_as {
            let id = &snapshot.record.id;
            deps.monitor.emit_event("checkpointed", &self.record, id);
            match &snapshot.record.trigger {
                Some(trigger) => self.recorder.triggered("checkpointed", id, trigger),
                None => self.recorder.event("checkpointed", format!("{id} {name}").trim_end()),
            }
        }
        if let Some(live) = &self.live {
            live.vm.count_changes_from(&snapshot.folder);
        }
        if self.record.parent != snapshot.as_parent() {
            let recorded = self.commit(SandboxRecord { parent: snapshot.as_parent(), ..next }).await;
            // The checkpoint stands even if that fails. But a cluster promises to go back no further than it.
            if let (Err(error), Some(_)) = (recorded, upload) {
                // The caller never learns its id, so it would stay for good.
                let _ = deps.snapshots.remove(snapshot).await;
                return Err(error);
            }
        }
        Ok(snapshot)
    }

    /// Only a snapshot shows how much of the memory is in use, so this holds room for all of it.
    fn reserve_snapshot(&self) -> Result<SnapshotRoom> {
        let config = Config::load(&self.deps.home)?;
        let allocation =
            self.allocation.ledger().reserve(&config, &self.record.owner, Resource::Snapshots, 1)?;
        let mut room = SnapshotRoom { allocation, config, bytes: 0 };
        let disk = disk_path(&self.deps.home, &self.record).metadata().map_or(0, |disk| disk.blocks() * 512);
        room.fit(disk + self.record.setup.machine.memory_bytes).map(|()| room)
    }

    /// Reads only what has been written since the last checkpoint, where the two share their other blocks.
    fn sum_disk(&self, disk: &Path) -> std::io::Result<()> {
        let parent = self.record.parent.as_ref().and_then(|parent| self.deps.snapshots.find(parent).ok());
        checksums::write(disk, parent.as_ref().map(|parent| parent.folder.join(DISK_FILE)).as_deref())
    }

    /// Fills a snapshot's folder. Returns how the memory was saved, and how long the guest stood still.
    async fn copy_state(&mut self, folder: &Path) -> Result<(Option<SaveInfo>, Duration)> {
        let disk = disk_path(&self.deps.home, &self.record);
        let copy_disk =
            || block_in_place(|| files::clone(&disk, &folder.join(DISK_FILE))).context("copying the disk");
        let Some(live) = &self.live else {
            copy_disk()?;
            let State::Paused { folder: Some(memory), saved, .. } = &self.record.state else {
                return Ok((None, Duration::ZERO));
            };
            for name in [MEMORY_FILE, STATE_FILE] {
                checksums::link(&self.folder().join(memory).join(name), &folder.join(name))
                    .context("linking the memory")?;
            }
            let hint = self.folder().join(memory).join(WORKING_SET_FILE);
            let _ = std::fs::hard_link(hint, folder.join(WORKING_SET_FILE));
            return Ok((Some(saved.clone()), Duration::ZERO));
        };
        let began = Instant::now();
        let stopped = live.stop().await.and_then(|stopped| copy_disk().map(|_| stopped));
        crash::point("checkpoint.copied");
        self.resume_after_capture(stopped.is_ok()).await;
        let downtime = began.elapsed();
        crash::point("checkpoint.resumed");
        let (capture, saved) = stopped?;
        block_in_place(|| capture.write_into(folder)).context("saving the memory")?;
        crash::point("checkpoint.merged");
        Ok((Some(saved), downtime))
    }
}
