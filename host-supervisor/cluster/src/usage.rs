//! Tells this node's account what the other nodes hold, and tells them what only this one can see.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use airlock_common::config::Config;
use airlock_common::error::Result;
use airlock_common::task::blocking;
use airlock_core::account::{Meter, Resource, Usage};
use airlock_core::supervisor::Supervisor;

use super::etcd::Action;
use super::local_node::LocalNode;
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
}

fn usage_on_node(supervisor: &Supervisor) -> Result<Vec<(String, Usage)>> {
    let config = Config::load(supervisor.home())?;
    let owners: BTreeSet<String> = supervisor.keys().list().into_iter().map(|key| key.owner).collect();
    let measure = |owner: String| {
        let mut usage = supervisor.ledger().used_on_node(&owner);
        let step = Resource::Storage.limit(&config.quota_of(&owner)).unwrap_or(0) / STORAGE_STEPS;
        usage[Resource::Storage] -= usage[Resource::Storage] % step.max(1);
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
                let _ = node.publish_usage().await;
            }
        });
    }

    /// The keys go with the node's lease. So one that an earlier lease left is written again once it is gone.
    async fn publish_usage(&self) -> Result<()> {
        let supervisor = self.supervisor.clone();
        let own = Part::Published(self.name().into());
        for (owner, usage) in blocking(move || usage_on_node(&supervisor)).await? {
            if usage == self.records.mirror.with_tally(|tally, _| tally.sum(&owner, |part| *part == own)) {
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
