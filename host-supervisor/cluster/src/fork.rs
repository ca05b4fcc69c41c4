//! Spreads forks over the nodes, by way of a temporary checkpoint in the bucket.

use std::collections::BTreeMap;
use std::sync::Arc;

use airlock_common::error::Result;
use airlock_core::cluster::{Requirements, new_idempotency_key};
use airlock_core::records::SandboxRecord;
use airlock_core::sandbox::Sandbox;
use airlock_core::snapshot::Snapshot;
use airlock_core::supervisor::{ForkOptions, ForkSource, MAX_FORKS};
use tokio::task::JoinSet;

use super::local_node::LocalNode;
use super::peer_rpc::PeerRequest;
use super::placement::Node;
use super::records::rows_per_transaction;

impl LocalNode {
    pub(crate) async fn fork_across_nodes(
        &self,
        source: Sandbox,
        count: u32,
        options: ForkOptions,
    ) -> Result<Vec<SandboxRecord>> {
        let view = source.view();
        let vmm = view.vmm.as_ref().map(|(_, version)| version);
        let requirements = Requirements { vmm, ..Requirements::to_resume(&view.record) };
        let can_spread = count <= MAX_FORKS && view.record.placement.is_some() && view.record.is_running();
        let targets = self.place(&requirements, if can_spread { count as usize } else { 0 });
        let spreads = targets.len() == count as usize && targets.iter().any(|node| node.name != self.name());
        let checkpoint = if spreads { source.snapshot(Some(String::new())).await.ok() } else { None };
        let Some(checkpoint) = checkpoint else {
            return self.supervisor.fork_with(ForkSource::Sandbox(source), count, options).await;
        };

        let mut counts = BTreeMap::<String, (Node, u32)>::new();
        for node in targets {
            counts.entry(node.name.clone()).or_insert((node, 0)).1 += 1;
        }
        let mut forking = JoinSet::new();
        // Each request's children must fit in one transaction, with its claim. Theirs may be the longer records.
        let at_once = rows_per_transaction(2 * serde_json::json!(view.record).to_string().len());
        for (target, count) in counts.into_values() {
            for done in (0..count).step_by(at_once) {
                let count = (count - done).min(at_once as u32);
                forking.spawn(self.to_arc().fork_on(
                    target.clone(),
                    checkpoint.clone(),
                    count,
                    options.clone(),
                ));
            }
        }
        let outcomes = forking.join_all().await;
        let _ = self.supervisor.snapshots().remove(checkpoint).await;
        match outcomes.iter().all(Result::is_err) {
            true => outcomes.into_iter().collect::<Result<Vec<_>>>().map(|none| none.concat()),
            false => Ok(outcomes.into_iter().flatten().flatten().collect()),
        }
    }

    /// Forks here instead, once it is certain that `target` has made nothing.
    async fn fork_on(
        self: Arc<Self>,
        target: Node,
        checkpoint: Arc<Snapshot>,
        count: u32,
        options: ForkOptions,
    ) -> Result<Vec<SandboxRecord>> {
        if target.name != self.name() {
            let key = new_idempotency_key();
            let snapshot = checkpoint.record.id.clone();
            let request = PeerRequest::Fork { snapshot, count, options: options.clone().under_key(&key) };
            let made = match self.try_call(&target, &request).await {
                Some(outcome) => outcome.unwrap_or_default(),
                None => self.settle_request(&checkpoint.record.owner, &key).await?,
            };
            if !made.is_empty() {
                return Ok(made);
            }
        }
        self.supervisor.fork_with(ForkSource::Snapshot(checkpoint), count, options).await
    }
}
