//! Forks and checkpoints that are removed with another sandbox. They also go with this supervisor, since the
//! next would not know what they depend on.

use std::sync::Arc;

use airlock_common::error::Result;
use airlock_common::ids::Named;

use super::registry::Supervisor;
use crate::sandbox::{Request, Sandbox};
use crate::snapshot::Snapshot;

impl Supervisor {
    pub async fn remove_sandboxes_with(&self, sandboxes: &[Sandbox], parent: &Sandbox) {
        for sandbox in sandboxes {
            let dependent = sandbox.clone();
            let parent = parent.clone();
            tokio::spawn(async move {
                tokio::select! {
                    () = parent.removed() => drop(dependent.request(Request::Remove).await),
                    () = dependent.removed() => {}
                }
            });
            // If the record can't be written, the dependency still holds while this supervisor runs.
            let _ = sandbox.request(Request::MakeEphemeral).await;
        }
    }

    pub async fn remove_checkpoint_with(&self, checkpoint: &Arc<Snapshot>, parent: Sandbox) -> Result<()> {
        // The task keeps only the id, since holding the checkpoint would keep its files after an earlier removal.
        let snapshots = self.snapshots.clone();
        let id = checkpoint.id().to_owned();
        let mut exiting = self.exiting.subscribe();
        tokio::spawn(async move {
            tokio::select! {
                () = parent.removed() => {}
                _ = exiting.wait_for(|&is_exiting| is_exiting) => {}
            }
            snapshots.remove(snapshots.find(&id)?).await
        });
        // Without a record, the next supervisor takes its folder for a leftover.
        self.store.delete(&checkpoint.record).await
    }

    /// Also waits for the removals under way, which the process's end would cut short with guest memory on the disk.
    pub(super) async fn remove_dependent_checkpoints(&self) {
        self.exiting.send_replace(true);
        self.exiting.closed().await;
    }
}
