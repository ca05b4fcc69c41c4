//! Keeps this node's sandboxes the same as those that etcd says it owns.
//!
//! A sandbox's record in etcd names one node, and counts how often that has changed. Together those are a fencing
//! token: a node's local copy is valid only while both match. Every write to a record is a transaction that needs
//! the writer's lease and the revision that it last saw, so two nodes can never both change one.
//!
//! A sandbox changes nodes in one of two ways:
//!
//! - **Hand-over.** Its node pauses it, writes the new node's name, and destroys its own copy.
//! - **Takeover.** Its node has no lease, so another writes its own name. The sandbox goes back to its last pause
//!   or checkpoint, or is lost if it has none. The old node's fence closed before its lease ran out, and it
//!   evicts its stale copies before that fence opens again.
//!
//! Either way the new node gets only the record, and downloads the files when they are first needed. A crash can
//! fall between a write to etcd and the local change that goes with it, so [`LocalNode::reconcile`] compares the
//! two from time to time. The decisions here are pure functions.

use std::collections::HashSet;

use airlock_common::error::{Result, error};
use airlock_common::{ids, units};
use airlock_core::cluster::Requirements;
use airlock_core::records::{SandboxRecord, State};
use airlock_core::sandbox::{Request, Sandbox};
use airlock_core::store::{Record, RecordStore};
use tokio::task::JoinSet;

use super::etcd::{Action, Condition};
use super::local_node::LocalNode;
use super::records::{node_key, record_key};

/// Puts a sandbox whose node is gone back to its last pause or checkpoint.
fn rewind(mut record: SandboxRecord) -> SandboxRecord {
    if matches!(record.state, State::Paused { .. }) {
        return record;
    }
    record.state = State::Lost { cause: "its node died".into() };
    if let Some(upload) = record.last_upload().cloned() {
        record.setup.image = upload.image;
        record.setup.machine = upload.machine;
        if let Some(saved) = upload.saved {
            let folder = upload.has_memory.then(|| format!("paused-{}", ids::new()));
            record.state = State::Paused { folder, saved, wakes: false };
        }
    }
    record
}

/// Whether a local copy is left over from a time when `node` owned the sandbox.
fn is_stale(node: &str, local: &SandboxRecord, shared: Option<&SandboxRecord>) -> bool {
    let Some(local) = &local.placement else { return false };
    let shared = shared.and_then(|shared| shared.placement.as_ref());
    !shared.is_some_and(|shared| shared.node == node && local.node == node && shared.moves == local.moves)
}

/// What a node does about one of etcd's records.
#[derive(Debug, PartialEq)]
enum Repair {
    None,
    RewriteRecord,
    Receive,
    /// The record may be a create's, in its last moment, so it is only a suspect until the next round.
    Suspect,
    TakeOver,
    DeleteRecord,
}

/// Decides for a record that names this node.
fn repair_own(shared: &SandboxRecord, local: Option<&State>, is_suspect: bool) -> Repair {
    match local {
        Some(state) if serde_json::json!(state) == serde_json::json!(shared.state) => Repair::None,
        Some(_) => Repair::RewriteRecord,
        None if shared.needs_download() => Repair::Receive,
        None if !is_suspect => Repair::Suspect,
        None if shared.last_upload().is_some() => Repair::TakeOver,
        None => Repair::DeleteRecord,
    }
}

/// Decides for another node's record. Only a sandbox's task can end it, so an expired one needs a live node.
fn repair_other(shared: &SandboxRecord, is_node_alive: bool, now_ms: u64) -> Repair {
    let has_expired = shared.expires_ms.is_some_and(|end| end < now_ms);
    // One that is to be paused would be parted from its volume.
    let must_stay = Requirements::to_resume(shared).volume_node().is_some()
        && shared.timeout_policy.is_some_and(|policy| policy.pauses && !policy.is_suspended);
    if has_expired && !is_node_alive && !must_stay { Repair::TakeOver } else { Repair::None }
}

impl LocalNode {
    fn is_stale(&self, sandbox: &Sandbox) -> bool {
        sandbox.with_record(|local| is_stale(self.name(), local, self.record(&local.id).as_deref()))
    }

    /// A sandbox that is waiting on the network delays no other's eviction.
    pub(crate) async fn evict_stale(&self) {
        let mut evictions = JoinSet::new();
        for sandbox in self.supervisor.list().into_iter().filter(|sandbox| self.is_stale(sandbox)) {
            let node = self.to_arc();
            evictions.spawn(async move {
                let id = sandbox.with_record(|record| record.id.clone());
                let _changing = node.changing_ownership.lock(&id, || ()).await;
                if !sandbox.is_removed() && node.is_stale(&sandbox) {
                    sandbox.evict().await;
                }
            });
        }
        evictions.join_all().await;
    }

    /// Returns the sandbox that etcd says is this node's, which may have only just been given to it.
    pub(crate) async fn owned_sandbox(&self, id: &str) -> Result<Sandbox> {
        if let Some(sandbox) = self.supervisor.get(id).filter(|sandbox| !self.is_stale(sandbox)) {
            return Ok(sandbox);
        }
        let _changing = self.changing_ownership.lock(id, || ()).await;
        match self.supervisor.get(id) {
            Some(sandbox) if self.is_stale(&sandbox) => sandbox.evict().await,
            Some(sandbox) => return Ok(sandbox),
            None => {}
        }
        match self.record(id).filter(|record| record.node() == Some(self.name()) && record.needs_download()) {
            Some(record) => self.supervisor.receive(SandboxRecord::clone(&record)).await,
            None => Err(error!(Unavailable, "sandbox {id} is not on this node; try again")),
        }
    }

    /// The transaction checks that the sandbox's node has no lease, or is this one.
    pub(crate) async fn take_from_dead_node(&self, id: &str) -> Result<Sandbox> {
        let (record, modified) =
            self.records.mirror.sandbox(id).ok_or_else(|| error!(NotFound, "sandbox {id} was removed"))?;
        let key = record_key(SandboxRecord::KIND, id);
        let mut conditions = vec![Condition::Modified(key.clone(), modified)];
        let old_node = record.node().filter(|node| *node != self.name());
        conditions.extend(old_node.map(|node| Condition::Modified(node_key(node), 0)));
        let taken = rewind(SandboxRecord::clone(&record)).moved_to(self.name());
        self.records
            .write(conditions, vec![Action::Put(key, serde_json::json!(taken).to_string(), 0)])
            .await?;
        self.owned_sandbox(id).await
    }

    /// Repairs what crashes and outages have left. It takes the last round's suspects, and returns this one's.
    pub(crate) async fn reconcile(&self, suspects: HashSet<String>) -> HashSet<String> {
        let mut new_suspects = HashSet::new();
        let is_first = self.is_first();
        let alive: HashSet<String> = self.nodes().into_iter().map(|node| node.name).collect();
        for record in self.records.mirror.sandboxes() {
            let id = &record.id;
            let node = record.node().unwrap_or_default();
            let local = self.supervisor.get(id);
            let repair = if node == self.name() {
                let state = local.as_ref().map(|sandbox| sandbox.with_record(|local| local.state.clone()));
                repair_own(&record, state.as_ref(), suspects.contains(id))
            } else if is_first {
                repair_other(&record, alive.contains(node), units::now_ms())
            } else {
                Repair::None
            };
            let repaired = match repair {
                Repair::None => Ok(()),
                Repair::RewriteRecord => {
                    tokio::spawn(async move { local?.request(Request::RewriteRecord).await.ok() });
                    Ok(())
                }
                Repair::Receive => self.owned_sandbox(id).await.map(drop),
                Repair::Suspect => {
                    new_suspects.insert(id.clone());
                    Ok(())
                }
                Repair::TakeOver => self.take_from_dead_node(id).await.map(drop),
                Repair::DeleteRecord => self.records.delete(SandboxRecord::KIND, id).await,
            };
            if let Err(error) = repaired {
                tracing::info!(sandbox = id, "{error}");
            }
        }
        new_suspects
    }
}

#[cfg(test)]
mod tests {
    use airlock_core::records::{Placement, Upload};
    use serde_json::json;

    use super::*;

    fn running_on(node: &str) -> SandboxRecord {
        let placement = Some(Placement { node: node.into(), ..Placement::default() });
        SandboxRecord {
            placement,
            state: State::Running { vm: "v".into() },
            ..crate::records::tests::sandbox()
        }
    }

    fn uploaded(mut record: SandboxRecord, has_memory: bool) -> SandboxRecord {
        let build = json!({"backend": "qemu", "version": "1", "cpu": "c", "devices": 1});
        let saved = serde_json::from_value(json!({"build": build, "quiesced": true})).unwrap();
        let machine = record.setup.machine;
        let image = "earlier".into();
        record.set_last_upload(Upload { manifest: "m".into(), serial: 0, image, machine, saved, has_memory });
        record
    }

    #[test]
    fn a_copy_is_stale_once_the_sandbox_has_moved_even_if_it_came_back() {
        let local = running_on("a");
        assert!(!is_stale("a", &local, Some(&local)));
        assert!(is_stale("a", &local, None));
        let moved = local.clone().moved_to("b");
        assert!(is_stale("a", &local, Some(&moved)) && is_stale("a", &moved, Some(&moved)));
        let back = moved.moved_to("a");
        assert!(is_stale("a", &local, Some(&back)) && !is_stale("a", &back, Some(&back)));
    }

    #[test]
    fn a_sandbox_outside_the_cluster_is_never_stale() {
        assert!(!is_stale("a", &SandboxRecord { placement: None, ..running_on("a") }, None));
    }

    #[test]
    fn a_takeover_goes_back_to_the_last_upload_and_waits_for_a_resume() {
        assert!(matches!(rewind(running_on("a")).state, State::Lost { .. }));
        let disk_only = rewind(uploaded(running_on("a"), false));
        assert!(matches!(disk_only.state, State::Paused { folder: None, wakes: false, .. }));
        let paused = rewind(uploaded(running_on("a"), true));
        assert!(matches!(paused.state, State::Paused { folder: Some(_), wakes: false, .. }));
        assert_eq!(paused.setup.image, "earlier");
        assert_eq!(json!(rewind(paused.clone())), json!(paused));
    }

    #[test]
    fn a_record_with_no_sandbox_gets_one_round_of_grace() {
        let record = running_on("a");
        assert_eq!(repair_own(&record, None, false), Repair::Suspect);
        assert_eq!(repair_own(&record, None, true), Repair::DeleteRecord);
        assert_eq!(repair_own(&uploaded(record.clone(), true), None, true), Repair::TakeOver);
        assert_eq!(repair_own(&record.moved_to("a"), None, false), Repair::Receive);
    }

    #[test]
    fn the_owning_node_corrects_a_state_that_etcd_missed() {
        let record = running_on("a");
        assert_eq!(repair_own(&record, Some(&record.state), true), Repair::None);
        assert_eq!(
            repair_own(&record, Some(&State::Lost { cause: String::new() }), false),
            Repair::RewriteRecord
        );
    }

    #[test]
    fn another_nodes_sandbox_is_taken_unasked_only_if_it_has_expired_and_its_node_is_dead() {
        let record = SandboxRecord { expires_ms: Some(10), ..running_on("b") };
        assert_eq!(repair_other(&record, false, 11), Repair::TakeOver);
        assert_eq!(repair_other(&record, true, 11), Repair::None);
        assert_eq!(repair_other(&record, false, 9), Repair::None);
        assert_eq!(repair_other(&SandboxRecord { expires_ms: None, ..record }, false, 11), Repair::None);
    }
}
