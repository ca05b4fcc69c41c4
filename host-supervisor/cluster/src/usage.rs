//! Tells this node's account what the other nodes hold, and tells them what only this one can see.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use airlock_common::config::Config;
use airlock_common::error::Result;
use airlock_common::locks::lock;
use airlock_common::task::blocking;
use airlock_common::units::GIB;
use airlock_core::account::{Meter, Resource, Usage};
use airlock_core::supervisor::Supervisor;

use super::etcd::Action;
use super::local_node::LocalNode;
use super::peer_rpc::PeerRequest;
use super::records::SharedRecords;
use super::tally::{Part, usage_key, usage_to_json};

const PUBLISH_INTERVAL: Duration = Duration::from_secs(2);
/// Files change with most requests, so their bytes are published only in whole steps of the quota.
const STORAGE_STEPS: u64 = 1024;

/// This node's own sandboxes have allocations, and the core's meters see the other shared records.
impl Meter for SharedRecords {
    fn measure(&self, owner: &str, resource: Resource) -> u64 {
        let is_elsewhere = |part: &Part| match part {
            Part::Stored => false,
            Part::Sandboxes(node) | Part::Running(node) | Part::Published(node) => *node != self.node,
        };
        self.mirror.with_tally(|tally, _| tally.sum(owner, is_elsewhere)[resource])
    }

    fn evict_later(&self, owner: &str, resource: Resource, amount: u64) -> bool {
        let is_cached_elsewhere = resource == Resource::Storage
            && self.published(owner, |node| node != self.node)[resource] >= amount;
        if is_cached_elsewhere {
            let mut shortfalls = lock(&self.shortfalls);
            let shortfall = shortfalls.entry(owner.into()).or_default();
            *shortfall = amount.max(*shortfall);
        }
        is_cached_elsewhere
    }
}

impl SharedRecords {
    /// Adds up what the nodes that `by` picks have published of an owner's use.
    fn published(&self, owner: &str, by: impl Fn(&str) -> bool) -> Usage {
        let counts = |part: &Part| matches!(part, Part::Published(node) if by(node));
        self.mirror.with_tally(|tally, _| tally.sum(owner, counts))
    }
}

fn storage_step(config: &Config, owner: &str) -> u64 {
    (Resource::Storage.limit(&config.quota_of(owner)).unwrap_or(0) / STORAGE_STEPS).clamp(1, GIB)
}

fn usage_on_node(supervisor: &Supervisor) -> Result<Vec<(String, Usage)>> {
    let config = Config::load(supervisor.home())?;
    let owners: BTreeSet<String> = supervisor.keys().list().into_iter().map(|key| key.owner).collect();
    let measure = |owner: String| {
        let mut usage = supervisor.ledger().used_on_node(&owner);
        usage[Resource::Storage] -= usage[Resource::Storage] % storage_step(&config, &owner);
        (owner, usage)
    };
    Ok(owners.into_iter().map(measure).collect())
}

impl LocalNode {
    /// Makes the supervisor's quotas the cluster's, for as long as it runs.
    pub(crate) fn share_account(self: &Arc<Self>) {
        let ledger = self.supervisor.ledger();
        ledger.add_meter(&self.records);
        let _ = self.records.account.set((self.supervisor.home().clone(), ledger.clone()));
        let node = self.clone();
        tokio::spawn(async move {
            loop {
                tokio::time::sleep(PUBLISH_INTERVAL).await;
                node.records.fence.opened().await;
                node.request_evictions();
                let _ = node.publish_usage().await;
            }
        });
    }

    /// Only its own node can empty a cache, which would otherwise keep its owner out of all the others.
    fn request_evictions(self: &Arc<Self>) {
        let shortfalls = std::mem::take(&mut *lock(&self.records.shortfalls));
        let config = if shortfalls.is_empty() { None } else { Config::load(self.supervisor.home()).ok() };
        let Some(config) = config else { return };
        for (owner, shortfall) in shortfalls {
            // Less than a step might not change what is published.
            let bytes = shortfall.saturating_add(storage_step(&config, &owner));
            for other in self.nodes().into_iter().filter(|other| other.name != self.name()) {
                if self.records.published(&owner, |node| node == other.name)[Resource::Storage] > 0 {
                    let node = self.clone();
                    let request = PeerRequest::Evict { owner: owner.clone(), bytes };
                    tokio::spawn(async move { node.call(&other, request).await });
                }
            }
        }
    }

    /// The keys go with the node's lease. So one that an earlier lease left is written again once it is gone.
    async fn publish_usage(&self) -> Result<()> {
        let supervisor = self.supervisor.clone();
        for (owner, usage) in blocking(move || usage_on_node(&supervisor)).await? {
            if usage == self.records.published(&owner, |node| node == self.name()) {
                continue;
            }
            let key = usage_key(self.name(), &owner);
            let action = match usage == Usage::default() {
                true => Action::Delete(key),
                false => Action::Put(key, usage_to_json(usage), self.records.lease.load(SeqCst)),
            };
            self.records.write(Vec::new(), vec![action]).await?;
        }
        Ok(())
    }
}
