//! Admits an owner's requests. See [`crate::account::Requests`].

use std::sync::Arc;

use airlock_common::error::Result;

use super::scope::{Tenant, Tenants};
use crate::account::{OwnerRequests, Resource};
use crate::records::SandboxRecord;

/// A listing reads all of an owner's records, and so costs one more request for each this many bytes of them.
const LISTED_BYTES_PER_REQUEST: u64 = 64 << 10;

impl Tenants {
    /// Returns the cluster's record of a sandbox whose owner has a key, as this node last saw it.
    pub fn shared_sandbox(&self, id: &str) -> Option<Arc<SandboxRecord>> {
        self.cluster.as_ref()?.sandbox(id).filter(|record| self.supervisor.keys().has_key(&record.owner))
    }
}

impl Tenant {
    fn requests(&self) -> Arc<OwnerRequests> {
        self.supervisor().requests().of(&self.owner)
    }

    pub fn check_rate(&self, is_listing: bool) -> Result<()> {
        let ledger = self.supervisor().ledger();
        let listed = if is_listing { ledger.used(&self.owner, Resource::Records) } else { 0 };
        self.requests().take(1 + listed / LISTED_BYTES_PER_REQUEST)
    }

    /// This comes before a request whose writes the store never refuses, as it doesn't a pause's.
    pub fn check_write_rate(&self) -> Result<()> {
        self.requests().check_write_rate()
    }
}
