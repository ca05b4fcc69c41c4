//! Each owner's use beside its quota, for `key ls` and the metrics.

use std::collections::{BTreeMap, BTreeSet};

use airlock_common::config::Config;

use super::registry::Supervisor;
use crate::account::Resource;

pub struct ResourceUse {
    pub resource: Resource,
    pub used: u64,
    pub limit: Option<u64>,
}

pub type Account = [ResourceUse; Resource::ALL.len()];

impl Supervisor {
    /// Covers every owner that has a key. A broken config shows as the built-in limits.
    pub fn accounts(&self) -> BTreeMap<String, Account> {
        let config = Config::load(&self.home).unwrap_or_default();
        let owners: BTreeSet<_> = self.keys().list().into_iter().map(|key| key.owner).collect();
        let with_account = |owner: String| {
            let account = self.account(&config, &owner);
            (owner, account)
        };
        tokio::task::block_in_place(|| owners.into_iter().map(with_account).collect())
    }

    /// It may read the disk.
    pub(crate) fn account(&self, config: &Config, owner: &str) -> Account {
        let quota = config.quota_of(owner);
        Resource::ALL.map(|resource| ResourceUse {
            resource,
            used: self.ledger.used(owner, resource),
            limit: resource.limit(&quota),
        })
    }
}
