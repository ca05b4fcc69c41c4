//! Moves all of a node's sandboxes to the others.

use airlock_common::error::{Context, Result, error};
use airlock_common::refusal::Refusal;
use airlock_core::cluster::Requirements;
use airlock_core::records::SandboxRecord;
use airlock_core::sandbox::Request;

use super::local_node::LocalNode;
use super::peer_rpc::PeerRequest;

impl LocalNode {
    /// Drains any node, or with `undo` lets it take sandboxes again. Returns the sandboxes that moved.
    pub async fn drain(&self, node: &str, undo: bool) -> Result<Vec<SandboxRecord>> {
        let node = self.node(node).ok_or_else(|| Refusal::NoNode(node.into()).into_error())?;
        self.call(&node, PeerRequest::Drain { undo }).await
    }

    pub(crate) async fn drain_here(&self, undo: bool) -> Result<Vec<SandboxRecord>> {
        let marker = self.draining_marker();
        match undo {
            true if !marker.exists() => Ok(()),
            true => std::fs::remove_file(marker),
            false => std::fs::write(marker, ""),
        }
        .context("marking the node")?;
        self.publish().await?;
        let mut moved = Vec::new();
        let here = || {
            self.records
                .mirror
                .sandboxes()
                .into_iter()
                .filter(|record| !undo && record.node() == Some(self.name()))
        };
        // The list is read again each time, since a create that was under way may add one more.
        while let Some(record) = here().find(|record| Requirements::to_resume(record).volume_node().is_none())
        {
            match self.move_away(&record).await {
                Ok(()) => moved.extend(self.record(&record.id).as_deref().cloned()),
                Err(_) if self.record(&record.id).is_none() => {}
                Err(error) => {
                    let moving = format!("moving sandbox {}, after {} others", record.id, moved.len());
                    return Err(error.with_prefix(moving));
                }
            }
        }
        let staying: Vec<_> = here().map(|record| record.id.clone()).collect();
        if staying.is_empty() {
            return Ok(moved);
        }
        Err(error!(
            Refused,
            "{} moved, but these stay, since only {} has their volumes: {}; remove them, or keep the node up",
            moved.len(),
            self.name(),
            staying.join(", ")
        ))
    }

    async fn move_away(&self, record: &SandboxRecord) -> Result<()> {
        let sandbox = self.owned_sandbox(&record.id).await?;
        let running_on = sandbox.view().vmm.map(|(_, version)| version);
        let saved = Requirements::to_resume(record);
        let target = self.place(&Requirements { vmm: running_on.as_ref().or(saved.vmm), ..saved }, 1).pop();
        let target = target.ok_or_else(|| {
            error!(Exhausted, "no other node can run it; add one with the same VMM and CPU")
        })?;
        sandbox.request(Request::HandOver { to: target.name.clone(), may_pause: true }).await?;
        if running_on.is_some() {
            // To wake a sandbox twice does no harm, so a lost reply needs only another try.
            let wake = PeerRequest::Wake { sandbox: record.id.clone() };
            match self.try_call(&target, &wake).await {
                Some(outcome) => outcome,
                None => self.call(&target, wake).await,
            }?;
        }
        Ok(())
    }
}
