//! What a node does about a request that may have been tried before. [`super::claims`] tells why that is safe.

use std::sync::Arc;

use airlock_common::error::Result;
use airlock_core::cluster::is_made_by_node;
use airlock_core::records::SandboxRecord;
use airlock_core::store::{Record, RecordStore};

use super::claims::claim_key;
use super::etcd::{Action, Condition};
use super::local_node::LocalNode;
use super::mirror::SANDBOXES;

impl LocalNode {
    pub(crate) fn records_under(&self, owner: &str, key: &str) -> Vec<Arc<SandboxRecord>> {
        let keys = self.records.mirror.with_tally(|tally, _| tally.made_under(owner, key));
        keys.iter().filter_map(|key| self.record(key.strip_prefix(SANDBOXES)?)).collect()
    }

    /// No other try of the request may be under way on this node.
    pub(crate) async fn find_or_clear(&self, owner: &str, key: &str) -> Result<Option<Arc<SandboxRecord>>> {
        let claim = claim_key(owner, key);
        // This is read first, so that a claim is never taken for that of a sandbox that is gone.
        let (_, claimed_at) = self.records.mirror.get::<()>(&claim);
        for record in self.records_under(owner, key) {
            // A write that seemed to fail has reached etcd, and the VM was ended.
            let is_leftover = record.node() == Some(self.name())
                && !record.needs_download()
                && record.last_upload().is_none()
                && self.supervisor.get(&record.id).is_none();
            if !is_leftover {
                return Ok(Some(record));
            }
            self.records.delete(SandboxRecord::KIND, &record.id).await?;
        }
        // A client may use its key again once the sandbox is gone. A node never does.
        if claimed_at != 0 && !is_made_by_node(key) {
            let unchanged = vec![Condition::Modified(claim.clone(), claimed_at)];
            self.records.try_write(unchanged, vec![Action::Delete(claim)]).await?;
        }
        Ok(None)
    }

    /// Returns what a request that got no reply has made. If that is nothing, it never will make anything.
    pub(crate) async fn settle_request(&self, owner: &str, key: &str) -> Result<Vec<SandboxRecord>> {
        self.records.close_claim(owner, key).await?;
        Ok(self.records_under(owner, key).into_iter().map(Arc::unwrap_or_clone).collect())
    }
}
