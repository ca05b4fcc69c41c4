//! In a cluster, decides which node must answer a request, and takes a sandbox over if its node is gone.
//!
//! The front end passes the request on. The node that gets it checks the credentials; they matter here only
//! because no stranger's request may cause anything costly.

use std::collections::BTreeSet;
use std::sync::Arc;

use airlock_common::error::Result;

use super::scope::{Tenant, Tenants};
use crate::cluster::{Cluster, Requirements};
use crate::mounts::{Location, VolumeRecord};
use crate::records::{SandboxRecord, State};

/// What a request wants of a sandbox.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Intent {
    Describe,
    Resume,
    Remove,
    /// Any other request about the sandbox, such as a pause or a new timeout.
    Control,
    /// A request for the guest itself.
    UseGuest,
}

pub enum Route {
    Here,
    Forward {
        node: String,
    },
    /// The sandbox's node is gone, and this record answers the request.
    Describe(Box<SandboxRecord>),
    Refuse(Unreachable),
}

/// Why a request can't be met for a sandbox whose node is gone.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unreachable {
    NoSnapshot,
    /// Only a resume gives up what happened since the last snapshot.
    NeedsResume,
    /// The sandbox has a volume that only its node has.
    VolumeOnNode,
}

/// What to do about a sandbox whose node has no lease.
#[derive(Debug, PartialEq)]
enum Orphan {
    Describe,
    LeaveAlone,
    Refuse(Unreachable),
    TakeOverHere,
    TakeOverWhereItFits,
}

/// The node may only be cut off, so a sandbox that ran there is left alone until its owner gives up on that.
fn decide_orphan(intent: Intent, is_authorized: bool, is_paused: bool, has_upload: bool) -> Orphan {
    match intent {
        Intent::Describe => Orphan::Describe,
        Intent::UseGuest if !is_paused || !is_authorized => Orphan::LeaveAlone,
        Intent::Remove => Orphan::TakeOverHere,
        _ if !has_upload => Orphan::Refuse(Unreachable::NoSnapshot),
        Intent::Control if !is_paused => Orphan::Refuse(Unreachable::NeedsResume),
        _ => Orphan::TakeOverWhereItFits,
    }
}

/// Routes one request.
pub struct Router<'a> {
    cluster: &'a Arc<dyn Cluster>,
    is_forwarded: bool,
}

impl Tenants {
    /// There is none outside a cluster. `is_forwarded` says that another node passed the request here.
    pub fn router(&self, is_forwarded: bool) -> Option<Router<'_>> {
        self.cluster.as_ref().map(|cluster| Router { cluster, is_forwarded })
    }
}

impl Router<'_> {
    fn to_node(&self, node: Option<String>) -> Route {
        node.filter(|node| node != self.cluster.this_node())
            .map_or(Route::Here, |node| Route::Forward { node })
    }

    pub fn to_builder(&self, owner: &str) -> Route {
        self.to_node(if self.is_forwarded { None } else { self.cluster.build_node(owner) })
    }

    /// If no node has room, this node's own refusal says so.
    pub fn to_new_sandbox(&self, requirements: &Requirements) -> Route {
        self.to_node(self.cluster.best_node(requirements))
    }

    /// A removal or a create needs no files, so it `may_stay_here` if the volume's node is gone.
    pub fn to_volume(&self, volume: &VolumeRecord, may_stay_here: bool) -> Route {
        match &volume.location {
            Location::Node(node) if !may_stay_here || self.cluster.is_alive(node) => {
                self.to_node(Some(node.clone()))
            }
            _ => Route::Here,
        }
    }

    /// A new volume joins its owner's others, so that one sandbox can mount them all.
    pub fn to_new_volume(&self, tenant: &Tenant) -> Route {
        let newest = tenant.volumes().pop().filter(|_| !self.is_forwarded);
        newest.map_or(Route::Here, |volume| self.to_volume(&volume, true))
    }

    pub fn fits_here(&self, requirements: &Requirements) -> bool {
        self.cluster.fits_here(requirements)
    }

    /// Routes a create that is a retry to the sandbox which its first try made.
    pub fn to_earlier_create(&self, tenant: &Tenant, idempotency_key: &str) -> Option<Route> {
        let record = self.cluster.made_under(&tenant.owner, idempotency_key)?;
        Some(self.to_node(record.node().filter(|node| self.cluster.is_alive(node)).map(String::from)))
    }

    /// Returns the sandbox of a create that was passed on and got no reply. If there is none, there will be none.
    pub async fn settle_create(
        &self,
        tenant: &Tenant,
        idempotency_key: &str,
    ) -> Result<Option<SandboxRecord>> {
        let made = self.cluster.settle(&tenant.owner, idempotency_key).await?;
        Ok(made.first().map(|record| self.cluster.effective_record(record)))
    }

    /// A request for another owner's sandbox stays here, where it is not found.
    pub async fn to_own_sandbox(&self, tenant: &Tenant, id: &str, intent: Intent) -> Result<Route> {
        let record = match self.cluster.sandbox(id) {
            None => self.cluster.fresh_sandbox(id).await?,
            known => known,
        };
        match record {
            Some(record) if record.owner == tenant.owner => self.to_sandbox(id, intent, true).await,
            _ => Ok(Route::Here),
        }
    }

    /// Returns the other nodes that hold some of these sandboxes. A forwarded request is for this node's only.
    pub fn other_holders(&self, tenant: &Tenant, ids: &[&str]) -> BTreeSet<String> {
        let records = ids.iter().filter_map(|id| self.cluster.sandbox(id));
        let own = records.filter(|record| record.owner == tenant.owner);
        own.filter_map(|record| record.node().map(String::from)).filter(|node| self.may_ask(node)).collect()
    }

    /// Returns the other nodes that may have a sandbox's history. Nothing says where one that is gone was.
    pub fn others_with_history(&self, tenant: &Tenant, id: &str) -> BTreeSet<String> {
        match self.cluster.sandbox(id).filter(|record| record.owner == tenant.owner) {
            Some(_) => self.other_holders(tenant, &[id]),
            None => self.cluster.live_nodes().into_iter().filter(|node| self.may_ask(node)).collect(),
        }
    }

    fn may_ask(&self, node: &str) -> bool {
        !self.is_forwarded && node != self.cluster.this_node() && self.cluster.is_alive(node)
    }

    /// `has_token` says that the front end has checked a token of this sandbox.
    pub async fn to_guest(&self, id: &str, has_token: bool) -> Result<Route> {
        self.to_sandbox(id, Intent::UseGuest, has_token).await
    }

    async fn to_sandbox(&self, id: &str, intent: Intent, is_authorized: bool) -> Result<Route> {
        let cluster = self.cluster;
        let record = match cluster.sandbox(id) {
            Some(record) if record.node() == Some(cluster.this_node()) => Some(record),
            // What this node knows may be a moment old.
            known if self.is_forwarded || intent == Intent::Resume || (is_authorized && known.is_none()) => {
                cluster.fresh_sandbox(id).await?
            }
            known => known,
        };
        let Some(record) = record else { return Ok(Route::Here) };
        let node = record.node().unwrap_or_default();
        let requirements = Requirements::to_resume(&record);
        let is_paused = matches!(record.state, State::Paused { .. });
        if node == cluster.this_node() {
            return cluster.receive(id).await.map(|_| Route::Here);
        }
        if cluster.is_alive(node) {
            let is_wanted_here = intent == Intent::Resume && is_paused && cluster.fits_here(&requirements);
            if !is_wanted_here {
                return Ok(Route::Forward { node: node.into() });
            }
            // The reply may be lost, or another node may have been quicker, so only the record tells.
            let _ = cluster.request_hand_over(node, id).await;
            return match cluster.fresh_sandbox(id).await?.as_ref().and_then(|record| record.node()) {
                Some(node) if node != cluster.this_node() => Ok(Route::Forward { node: node.into() }),
                Some(_) => cluster.receive(id).await.map(|_| Route::Here),
                None => Ok(Route::Here),
            };
        }
        match decide_orphan(intent, is_authorized, is_paused, record.last_upload().is_some()) {
            Orphan::Describe => return Ok(Route::Describe(cluster.effective_record(&record).into())),
            Orphan::LeaveAlone => return Ok(Route::Here),
            Orphan::Refuse(reason) => return Ok(Route::Refuse(reason)),
            Orphan::TakeOverWhereItFits if requirements.volume_node().is_some() => {
                return Ok(Route::Refuse(Unreachable::VolumeOnNode));
            }
            Orphan::TakeOverWhereItFits if !cluster.fits_here(&requirements) => {
                if let node @ Some(_) = cluster.best_node(&requirements) {
                    return Ok(self.to_node(node));
                }
            }
            Orphan::TakeOverWhereItFits | Orphan::TakeOverHere => {}
        }
        cluster.take_over(id).await.map(|_| Route::Here)
    }
}

#[test]
fn a_sandbox_that_may_still_run_is_taken_only_by_a_resume_or_a_removal() {
    use Intent::*;
    let is_taken = |intent, is_authorized, is_paused, has_upload| {
        let verdict = decide_orphan(intent, is_authorized, is_paused, has_upload);
        matches!(verdict, Orphan::TakeOverHere | Orphan::TakeOverWhereItFits)
    };
    let taken_by = |is_paused, has_upload| {
        let all = [Describe, Resume, Remove, Control, UseGuest].into_iter();
        all.filter(|&intent| is_taken(intent, true, is_paused, has_upload)).collect::<Vec<_>>()
    };
    assert_eq!(taken_by(false, false), [Remove]);
    assert_eq!(taken_by(false, true), [Resume, Remove]);
    assert_eq!(taken_by(true, true), [Resume, Remove, Control, UseGuest]);
    assert!(!is_taken(UseGuest, false, true, true));
}
