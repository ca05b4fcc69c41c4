//! Spreads forks over the nodes, by way of a temporary checkpoint in the bucket.

use std::collections::BTreeMap;

use airlock_common::error::Result;
use airlock_core::cluster::Requirements;
use airlock_core::records::SandboxRecord;
use airlock_core::sandbox::Sandbox;
use airlock_core::supervisor::{ForkOptions, ForkSource, MAX_FORKS};
use tokio::task::JoinSet;

use super::local_node::LocalNode;
use super::peer_rpc::PeerRequest;
use super::placement::Node;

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
        for (target, count) in counts.into_values() {
            let this = self.to_arc();
            let checkpoint = checkpoint.clone();
            let options = options.clone();
            forking.spawn(async move {
                let request = PeerRequest::Fork {
                    snapshot: checkpoint.record.id.clone(),
                    count,
                    options: options.clone(),
                };
                match this.call(&target, request).await {
                    Err(_) if target.name != this.name() => {
                        this.supervisor.fork_with(ForkSource::Snapshot(checkpoint), count, options).await
                    }
                    outcome => outcome,
                }
            });
        }
        let outcomes = forking.join_all().await;
        let _ = self.supervisor.snapshots().remove(checkpoint).await;
        match outcomes.iter().all(Result::is_err) {
            true => outcomes.into_iter().collect::<Result<Vec<_>>>().map(|none| none.concat()),
            false => Ok(outcomes.into_iter().flatten().flatten().collect()),
        }
    }
}
