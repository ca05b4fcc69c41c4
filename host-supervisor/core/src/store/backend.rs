//! What a record is, and what can keep records.

use airlock_common::OPERATOR;
use airlock_common::error::Result;
use airlock_egress::SecretRecord;
use async_trait::async_trait;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::mounts::{Location, VolumeRecord};
use crate::records::{KeyRecord, SandboxRecord, SnapshotRecord, TemplateRecord};

pub trait Record: Serialize + DeserializeOwned + Sync {
    const KIND: &'static str;
    /// One node owns such a record and has a local copy, and only that node may change it.
    const HAS_NODE: bool;
    fn key(&self) -> &str;
    fn owner(&self) -> &str;
    /// Whether the record belongs to the cluster, if there is one.
    fn is_shared(&self) -> bool;
}

pub struct Row {
    pub kind: &'static str,
    pub id: String,
    pub owner: String,
    pub json: String,
    /// This node has had the record, so if the cluster lacks it, another node has taken and removed it.
    pub was_local: bool,
}

/// A place where records are kept: SQLite, or a cluster's etcd.
#[async_trait]
pub trait RecordStore: Send + Sync {
    /// Stores all of the rows, or none.
    async fn put(&self, rows: &[Row]) -> Result<()>;
    async fn delete(&self, kind: &str, id: &str) -> Result<()>;
    /// Reads never wait on the network.
    fn all(&self, kind: &str) -> Result<Vec<String>>;

    /// Returns the bytes of an owner's records, with no scan. [`super::Store`] itself tallies SQLite's.
    fn bytes_of(&self, _owner: &str) -> u64 {
        0
    }

    /// Returns the bytes of one record, or zero if there is none.
    fn size(&self, _kind: &str, _id: &str) -> u64 {
        0
    }
}

macro_rules! record {
    ($type:ty, $kind:literal, has_node: $has_node:literal, shared: $is_shared:expr) => {
        impl Record for $type {
            const KIND: &'static str = $kind;
            const HAS_NODE: bool = $has_node;
            fn key(&self) -> &str {
                &self.id
            }
            fn owner(&self) -> &str {
                &self.owner
            }
            fn is_shared(&self) -> bool {
                let is_shared: fn(&Self) -> bool = $is_shared;
                is_shared(self)
            }
        }
    };
}
record!(TemplateRecord, "template", has_node: false, shared: |template| template.owner != OPERATOR);
record!(SandboxRecord, "sandbox", has_node: true, shared: |sandbox| sandbox.placement.is_some());
record!(SnapshotRecord, "snapshot", has_node: false, shared: |snapshot| snapshot.manifest.is_some());
record!(SecretRecord, "secret", has_node: false, shared: |secret| secret.owner != OPERATOR);
record!(KeyRecord, "key", has_node: false, shared: |_| true);
record!(VolumeRecord, "volume", has_node: false, shared: |volume| volume.location != Location::Home);
