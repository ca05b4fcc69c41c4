//! The `[quota.OWNER]` tables: the most that an owner of API keys may use.

use serde::Deserialize;

use super::Bytes;
use crate::units::{GIB, MIB};

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Quota {
    pub sandboxes: Option<u64>,
    pub cpus: Option<u64>,
    pub memory: Option<Bytes>,
    pub disk: Option<Bytes>,
    pub spares: Option<u64>,
    pub snapshots: Option<u64>,
    pub templates: Option<u64>,
    pub secrets: Option<u64>,
    pub storage: Option<Bytes>,
    pub records: Option<Bytes>,
    /// This is for each second.
    pub requests: Option<u64>,
}

impl Quota {
    /// The host's own limits bound CPUs, memory and disks.
    pub(super) const BUILT_IN: Self = Self {
        sandboxes: Some(1024),
        cpus: None,
        memory: None,
        disk: None,
        spares: Some(32),
        snapshots: Some(1024),
        templates: Some(10_000),
        secrets: Some(10_000),
        // All of those sandboxes may be paused at 8 GiB, with as much again to spare.
        storage: Some(Bytes(16 * 1024 * GIB)),
        records: Some(Bytes(128 * MIB)),
        requests: Some(2000),
    };

    pub(super) fn or(self, other: Self) -> Self {
        Self {
            sandboxes: self.sandboxes.or(other.sandboxes),
            cpus: self.cpus.or(other.cpus),
            memory: self.memory.or(other.memory),
            disk: self.disk.or(other.disk),
            spares: self.spares.or(other.spares),
            snapshots: self.snapshots.or(other.snapshots),
            templates: self.templates.or(other.templates),
            secrets: self.secrets.or(other.secrets),
            storage: self.storage.or(other.storage),
            records: self.records.or(other.records),
            requests: self.requests.or(other.requests),
        }
    }
}
