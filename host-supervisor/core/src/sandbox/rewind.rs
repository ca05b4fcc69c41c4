//! Automatic checkpoints, and the hold that lets a user look at a restored one before it goes on.
//!
//! A request that matches `checkpoint_on` waits in the gateway while the task takes a checkpoint. The guest in it has
//! sent the request, and has no answer. A restore resets its connection, so its client sends that request again.
//!
//! A hold has two parts. The agent keeps the restored commands frozen, so that no client uses up its retries; and
//! the task takes no matching request from the gateway, which also stops those of programs that are not frozen.

use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use airlock_common::config::Config;
use airlock_common::error::{Result, error};
use airlock_common::home::Folder;
use airlock_common::{files, units};
use airlock_protocol::guest::WakeRequest;
use tokio::task::block_in_place;

use super::health::PING_INTERVAL;
use super::task::SandboxTask;
use crate::layout::disk_path;
use crate::records::SandboxRecord;
use crate::snapshot::Snapshot;

const DEFAULT_KEPT_CHECKPOINTS: u32 = 20;

impl SandboxTask {
    /// The request goes out whatever comes of this, so only the history tells of a failure.
    pub(super) async fn checkpoint_for(&mut self, trigger: String) -> Result<()> {
        let trigger = self.recorder.without_values(&trigger);
        let taking = async {
            self.check_disk_not_full()?;
            self.make_room_for_checkpoint().await?;
            self.snapshot(Some(String::new()), Some(trigger.clone())).await
        };
        let outcome = taking.await.map(drop);
        outcome
            .inspect_err(|error| self.recorder.triggered("checkpoint_failed", &error.to_string(), &trigger))
    }

    /// A checkpoint that nobody asked for must not fill the disk, which would stall every guest. The oldest one
    /// gives way to it, if that is enough.
    async fn make_room_for_checkpoint(&self) -> Result<()> {
        let home = &self.deps.home;
        let copied = match block_in_place(|| files::has_reflinks(&home.folder(Folder::Scratch))) {
            Ok(true) => 0,
            _ => disk_path(home, &self.record).metadata().map_or(0, |disk| disk.blocks() * 512),
        };
        let reserved = Config::load(home)?.limits.free_disk.0;
        let needed = reserved.saturating_add(self.record.setup.machine.memory_bytes + copied);
        let free = || home.free_space().unwrap_or(u64::MAX);
        if let missing @ 1.. = needed.saturating_sub(free())
            && let Some(oldest) = self.prunable_checkpoints(1).into_iter().next()
            && files::size_on_disk(&oldest.folder) >= missing
        {
            self.deps.snapshots.remove(oldest).await?;
        }
        if free() >= needed {
            return Ok(());
        }
        let [free, needed] = [free(), needed].map(units::size);
        Err(error!(Exhausted, "the host's disk has {free} free, and a checkpoint needs {needed}"))
    }

    /// Returns the automatic checkpoints before the newest `keep`, oldest first. The one that the sandbox was rolled
    /// back to is left out, since the user may want to try again from there.
    fn prunable_checkpoints(&self, keep: usize) -> Vec<Arc<Snapshot>> {
        let mut oldest = self.deps.snapshots.automatic(&self.record.id);
        oldest.truncate(oldest.len().saturating_sub(keep));
        oldest.retain(|checkpoint| self.record.rolled_back_to.as_ref() != Some(&checkpoint.record.id));
        oldest
    }

    pub(super) async fn prune_checkpoints(&self) {
        let keep = self.record.setup.keep_checkpoints.unwrap_or(DEFAULT_KEPT_CHECKPOINTS);
        self.remove_checkpoints(self.prunable_checkpoints(keep as usize)).await;
    }

    pub(super) async fn remove_checkpoints(&self, checkpoints: Vec<Arc<Snapshot>>) {
        for checkpoint in checkpoints {
            if let Err(error) = self.deps.snapshots.remove(checkpoint).await {
                tracing::warn!(sandbox = self.record.id, "removing an automatic checkpoint: {error}");
            }
        }
    }

    /// The guest thaws first, so that a failure leaves a hold that can be released again.
    pub(super) async fn release(&mut self) -> Result<()> {
        if !self.record.is_held {
            return Ok(());
        }
        if let Some(live) = &self.live {
            live.guest
                .wake(WakeRequest { hold: Some(false), ..WakeRequest::default() }, PING_INTERVAL)
                .await?;
        }
        self.commit(SandboxRecord { is_held: false, ..self.record.clone() }).await?;
        self.emit_event("released", "");
        Ok(())
    }
}
