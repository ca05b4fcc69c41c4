//! This node as the core's [`Cluster`].

use std::sync::Arc;

use airlock_common::error::{Result, error};
use airlock_core::cluster::{Cluster, Requirements};
use airlock_core::records::SandboxRecord;
use airlock_core::sandbox::Sandbox;
use airlock_core::supervisor::ForkOptions;
use async_trait::async_trait;
use sha2::{Digest, Sha256};

use super::local_node::LocalNode;
use super::peer_rpc::PeerRequest;

#[async_trait]
impl Cluster for LocalNode {
    fn this_node(&self) -> &str {
        self.name()
    }

    fn is_alive(&self, node: &str) -> bool {
        self.node(node).is_some()
    }

    fn live_nodes(&self) -> Vec<String> {
        self.nodes().into_iter().map(|node| node.name).collect()
    }

    fn sandbox(&self, id: &str) -> Option<Arc<SandboxRecord>> {
        self.record(id)
    }

    async fn fresh_sandbox(&self, id: &str) -> Result<Option<Arc<SandboxRecord>>> {
        self.fresh_record(id).await
    }

    fn sandboxes(&self) -> Vec<Arc<SandboxRecord>> {
        self.records.mirror.sandboxes()
    }

    fn made_under(&self, owner: &str, key: &str) -> Option<Arc<SandboxRecord>> {
        self.records_under(owner, key).pop()
    }

    async fn begin_create(&self, owner: &str, key: &str) -> Result<Option<Arc<SandboxRecord>>> {
        self.find_or_clear(owner, key).await
    }

    async fn settle(&self, owner: &str, key: &str) -> Result<Vec<SandboxRecord>> {
        self.settle_request(owner, key).await
    }

    fn fits_here(&self, requirements: &Requirements) -> bool {
        let load = self.loads().remove(self.name()).unwrap_or_default();
        self.node(self.name()).is_some_and(|node| node.fits(load, requirements))
    }

    fn best_node(&self, requirements: &Requirements) -> Option<String> {
        self.place(requirements, 1).pop().map(|node| node.name)
    }

    /// This is rendezvous hashing, so a node that comes or goes moves few owners.
    fn build_node(&self, owner: &str) -> Option<String> {
        let serving = self.nodes().into_iter().filter(|node| node.build.is_some()).map(|node| node.name);
        serving.max_by_key(|node| <[u8; 32]>::from(Sha256::digest(format!("{owner} {node}"))))
    }

    async fn receive(&self, id: &str) -> Result<Sandbox> {
        self.owned_sandbox(id).await
    }

    async fn request_hand_over(&self, node: &str, id: &str) -> Result<()> {
        let node = self.node(node).ok_or_else(|| error!(Unavailable, "node {node} has no lease"))?;
        self.call(&node, PeerRequest::HandOver { sandbox: id.into(), to: self.name().into() }).await.map(drop)
    }

    async fn take_over(&self, id: &str) -> Result<Sandbox> {
        self.take_from_dead_node(id).await
    }

    async fn fork(&self, source: Sandbox, count: u32, options: ForkOptions) -> Result<Vec<SandboxRecord>> {
        self.fork_across_nodes(source, count, options).await
    }
}
