//! This host as a member of its cluster, and what it knows of the others.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use airlock_common::config::Config;
use airlock_common::error::{Error, Result};
use airlock_common::locks::{KeyedLocks, lock};
use airlock_common::procfs;
use airlock_common::refusal::Refusal;
use airlock_core::account::memory_limit;
use airlock_core::cluster::Requirements;
use airlock_core::records::SandboxRecord;
use airlock_core::supervisor::Supervisor;
use airlock_vmm::VmmVersion;
use tokio::time::Instant;

use super::connection::Connection;
use super::format::has_encryption_started;
use super::mirror::SANDBOXES;
use super::placement::{Load, Node, choose};
use super::records::{SharedRecords, node_key};

const MAX_TEMPLATES_LISTED: usize = 256;

pub struct LocalNode {
    pub(crate) connection: Connection,
    pub(crate) records: Arc<SharedRecords>,
    pub(crate) supervisor: Arc<Supervisor>,
    pub(crate) lease_state: Mutex<LeaseState>,
    /// What runs this node's sandboxes, while `serve` does.
    pub(crate) serving: Mutex<Option<VmmVersion>>,
    /// A sandbox's id is locked while it comes to this node or is evicted from it.
    pub(crate) changing_ownership: KeyedLocks,
    /// A refusal reaches another node only as text, so the operator's advice is added before it is sent.
    pub(crate) operator_advice: fn(&Refusal) -> String,
    this: Weak<Self>,
}

#[derive(Default)]
pub(crate) struct LeaseState {
    /// The lease, and the time before which etcd surely keeps it.
    pub held: Option<(i64, Instant)>,
    /// The lease under which the node last read everything, and evicted what others had taken.
    pub caught_up_under: i64,
    /// The time until which the node may act on what its watch has brought.
    pub current_until: Option<Instant>,
    pub last_error: Option<Error>,
}

impl LocalNode {
    pub(crate) fn new(
        connection: Connection,
        supervisor: Arc<Supervisor>,
        operator_advice: fn(&Refusal) -> String,
    ) -> Arc<Self> {
        Arc::new_cyclic(|this| Self {
            records: connection.records.clone(),
            connection,
            supervisor,
            lease_state: Mutex::default(),
            serving: Mutex::default(),
            changing_ownership: Default::default(),
            operator_advice,
            this: this.clone(),
        })
    }

    /// The core's trait passes only `&self`, and some of its work must be spawned.
    pub(crate) fn to_arc(&self) -> Arc<Self> {
        self.this.upgrade().expect("a node is only ever in an Arc")
    }

    pub fn name(&self) -> &str {
        &self.records.node
    }

    /// Finds a node that has a lease.
    pub fn node(&self, name: &str) -> Option<Node> {
        self.records.mirror.get(&node_key(name)).0
    }

    /// Returns the nodes that have a lease, by name.
    pub fn nodes(&self) -> Vec<Node> {
        let documents = self.records.mirror.under(&node_key(""));
        documents.iter().filter_map(|json| serde_json::from_str(json).ok()).collect()
    }

    /// Any node may do what the first does. This only spares the others the work.
    pub(crate) fn is_first(&self) -> bool {
        self.nodes().first().is_some_and(|first| first.name == self.name())
    }

    pub(crate) fn record(&self, id: &str) -> Option<Arc<SandboxRecord>> {
        self.records.mirror.sandbox(id).map(|(record, _)| record)
    }

    pub(crate) async fn fresh_record(&self, id: &str) -> Result<Option<Arc<SandboxRecord>>> {
        self.records.mirror.refresh(&format!("{SANDBOXES}{id}")).await.map(|()| self.record(id))
    }

    /// While this file exists, the node takes no new sandbox.
    pub(crate) fn draining_marker(&self) -> PathBuf {
        self.supervisor.home().path().join("draining")
    }

    /// Returns what this node tells the others of itself.
    pub(crate) fn status(&self) -> Node {
        let config = Config::load(self.supervisor.home()).unwrap_or_default();
        Node {
            name: self.name().into(),
            identity: self.connection.identity.clone(),
            address: self.connection.address,
            build: lock(&self.serving).clone(),
            cpus: procfs::cpus(),
            memory_limit: memory_limit(&config.limits),
            is_draining: self.draining_marker().exists(),
            is_full: self.supervisor.check_room(&config).is_err(),
            warm: self.supervisor.pooled_templates().into_iter().take(MAX_TEMPLATES_LISTED).collect(),
            releases: airlock_vmm::kept_releases(self.supervisor.home()),
            cached: self.supervisor.templates().cached().take(MAX_TEMPLATES_LISTED).collect(),
            encrypt: Some(self.connection.storage.encrypt),
            shares_volumes: config.shared_volumes().is_some(),
        }
    }

    /// Says whether a node encrypts what it sends to the bucket.
    pub fn encryption(&self, node: &Node) -> &'static str {
        match node.encrypt {
            None => "unsupported",
            Some(false) => "off",
            Some(true) if has_encryption_started(&self.records.mirror) => "on",
            Some(true) => "waiting",
        }
    }

    /// Returns each node's load, whether or not that node is alive.
    pub fn loads(&self) -> BTreeMap<String, Load> {
        let mut loads = BTreeMap::<String, Load>::new();
        for record in self.records.mirror.sandboxes() {
            let load = loads.entry(record.node().unwrap_or_default().into()).or_default();
            load.add(record.setup.machine, record.is_running());
        }
        loads
    }

    pub(crate) fn place(&self, requirements: &Requirements, count: usize) -> Vec<Node> {
        choose(&self.nodes(), self.loads(), requirements, self.name(), count)
    }
}
