//! What the core asks of the other nodes, if there are any. `airlock-cluster` implements it.

use std::sync::Arc;

use airlock_common::error::Result;
use airlock_common::ids;
use airlock_vmm::{Machine, VmmVersion};
use async_trait::async_trait;

use crate::mounts::{Location, Mount};
use crate::records::{SandboxRecord, State};
use crate::sandbox::Sandbox;
use crate::supervisor::ForkOptions;

const NODE_KEY_PREFIX: &str = "airlock-node-";

/// Returns an idempotency key for a request that a node passes on, and that has none.
pub fn new_idempotency_key() -> String {
    format!("{NODE_KEY_PREFIX}{}", ids::new())
}

pub fn is_made_by_node(idempotency_key: &str) -> bool {
    idempotency_key.starts_with(NODE_KEY_PREFIX)
}

/// What a node must have in order to run a sandbox.
pub struct Requirements<'a> {
    pub template: &'a str,
    pub machine: Machine,
    /// The VMM that saved the memory which the sandbox starts from.
    pub vmm: Option<&'a VmmVersion>,
    /// These are the places of its volumes.
    pub volumes: Vec<&'a Location>,
}

pub fn locations(mounts: &[Mount]) -> Vec<&Location> {
    mounts.iter().filter_map(Mount::volume).map(|volume| &volume.location).collect()
}

impl<'a> Requirements<'a> {
    pub fn to_resume(record: &'a SandboxRecord) -> Self {
        let upload = record.last_upload().filter(|upload| upload.has_memory);
        Self {
            template: &record.setup.template,
            machine: record.setup.machine,
            vmm: upload.and_then(|upload| upload.saved.as_ref()).map(|saved| &saved.build),
            volumes: locations(&record.setup.mounts),
        }
    }

    /// Returns the only node that has one of the volumes, if there is such a volume.
    pub fn volume_node(&self) -> Option<&'a str> {
        self.volumes.iter().find_map(|location| match location {
            Location::Node(node) => Some(node.as_str()),
            Location::Home | Location::Shared => None,
        })
    }
}

/// Nodes go by their names. The methods that are not async answer from this node's copy of the cluster's state.
#[async_trait]
pub trait Cluster: Send + Sync {
    fn this_node(&self) -> &str;

    /// Whether a node has its lease.
    fn is_alive(&self, node: &str) -> bool;

    /// Returns the nodes that have their lease, this one included.
    fn live_nodes(&self) -> Vec<String>;

    fn sandbox(&self, id: &str) -> Option<Arc<SandboxRecord>>;

    /// Reads a record as the cluster has it now.
    async fn fresh_sandbox(&self, id: &str) -> Result<Option<Arc<SandboxRecord>>>;

    fn sandboxes(&self) -> Vec<Arc<SandboxRecord>>;

    /// Finds the sandbox that a create with this idempotency key has made.
    fn made_under(&self, owner: &str, key: &str) -> Option<Arc<SandboxRecord>>;

    /// As [`Self::made_under`], but if there is none, it clears the way for a new try on this node.
    async fn begin_create(&self, owner: &str, key: &str) -> Result<Option<Arc<SandboxRecord>>>;

    /// Returns what a request that got no reply has made. If that is nothing, it never will make anything.
    async fn settle(&self, owner: &str, key: &str) -> Result<Vec<SandboxRecord>>;

    fn fits_here(&self, requirements: &Requirements) -> bool;

    /// Picks the best node that has room.
    fn best_node(&self, requirements: &Requirements) -> Option<String>;

    /// A build's uploads and log are on one node, so all of an owner's go to the same.
    fn build_node(&self, owner: &str) -> Option<String>;

    /// Returns the sandbox that the cluster says is this node's, which may have only just been given to it.
    async fn receive(&self, id: &str) -> Result<Sandbox>;

    /// Asks a live node to give its paused sandbox to this one.
    async fn request_hand_over(&self, node: &str, id: &str) -> Result<()>;

    /// Takes a sandbox from a node that has no lease.
    async fn take_over(&self, id: &str) -> Result<Sandbox>;

    /// Forks onto other nodes too, if this one is crowded. It makes as many as it can, and fails only for none.
    async fn fork(&self, source: Sandbox, count: u32, options: ForkOptions) -> Result<Vec<SandboxRecord>>;

    /// Shows a sandbox that was running on a node which has no lease as lost.
    fn effective_record(&self, record: &SandboxRecord) -> SandboxRecord {
        match record.node() {
            Some(node) if record.is_running() && !self.is_alive(node) => SandboxRecord {
                state: State::Lost { cause: format!("its node, {node}, has died or been cut off") },
                ..record.clone()
            },
            _ => record.clone(),
        }
    }
}
