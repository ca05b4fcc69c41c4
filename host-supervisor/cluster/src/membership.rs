//! Holds this node's lease, and keeps its view of the cluster current.
//!
//! The fence is open only while all of these are so:
//!
//! - The lease can't have run out.
//! - Since it was granted, the node has read everything, and destroyed the sandboxes that others took.
//! - The node's view is no older than a lease may be. Each renewal learns etcd's revision from a quorum, and
//!   counts only when the watch has reached that revision.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use airlock_common::error::{Context, Error, ErrorKind, Result};
use airlock_common::key_files;
use airlock_common::locks::lock;
use airlock_common::refusal::Refusal;
use airlock_common::task::spawn_uncancellable;
use airlock_core::mounts::VolumeRecord;
use airlock_core::records::{KeyRecord, SnapshotRecord, TemplateRecord};
use airlock_core::remote::RemoteStorage;
use airlock_core::store::Record;
use airlock_core::supervisor::Supervisor;
use airlock_egress::SecretRecord;
use sha2::{Digest, Sha256};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

use super::connection::Connection;
use super::etcd::{Action, Condition};
use super::format::{self, FINGERPRINT_KEY, FIRST_FORMAT, NEWEST_FORMAT};
use super::local_node::{LeaseState, LocalNode};
use super::placement::Node;
use super::records::{node_key, record_key};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);
/// A login costs etcd much time, and a wrong setting does not mend itself soon.
const REFUSED_RETRY_INTERVAL: Duration = Duration::from_secs(2);
const MAX_RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);
const ROUNDS_PER_RECONCILE: u64 = 10;
const ROUNDS_PER_GC: u64 = 3600;
const JOIN_DEADLINE: Duration = Duration::from_secs(15);
const SHARED_KEYS: [&str; 4] = ["ca.pem", "cluster.pem", "secrets.key", "tokens.key"];

#[derive(Clone, Copy)]
struct Renewal {
    lease: i64,
    /// etcd had reached this when it renewed the lease.
    revision: i64,
    /// The fence may stay open until then.
    until: Instant,
}

impl Connection {
    /// Starts the tasks that hold a lease and follow etcd, for as long as the supervisor runs.
    pub fn join(
        self,
        supervisor: Arc<Supervisor>,
        operator_advice: fn(&Refusal) -> String,
    ) -> Arc<LocalNode> {
        let node = LocalNode::new(self, supervisor, operator_advice);
        node.share_account();
        tokio::spawn(node.clone().run_maintenance());
        tokio::spawn(node.clone().run_membership());
        node
    }
}

impl LocalNode {
    async fn run_membership(self: Arc<Self>) {
        let (renewed, renewals) = watch::channel(None);
        let cut_flows = async {
            loop {
                self.records.fence.closing().await;
                tracing::warn!(
                    "this node's lease may have run out, or its view is stale, so it stops serving"
                );
                self.supervisor.gateway().revise();
            }
        };
        tokio::join!(self.hold_lease(renewed), self.stay_current(renewals), cut_flows);
    }

    /// Waits a little for the fence to open, and otherwise says why it doesn't. That is for the operator only.
    pub async fn joined(&self) -> Result<()> {
        let end = Instant::now() + JOIN_DEADLINE;
        while let Err(closed) = self.records.fence.check() {
            let error = lock(&self.lease_state).last_error.clone().unwrap_or(closed);
            if error.kind() == ErrorKind::Invalid || Instant::now() >= end {
                return Err(error);
            }
            let _ = timeout(RETRY_INTERVAL, self.records.fence.opened()).await;
        }
        Ok(())
    }

    fn update(&self, change: impl FnOnce(&mut LeaseState)) {
        let mut state = lock(&self.lease_state);
        change(&mut state);
        let held = state.held.filter(|(lease, _)| *lease == state.caught_up_under);
        let until = held.zip(state.current_until).map(|((_, held), current)| held.min(current));
        self.records.fence.open_until(until.unwrap_or_else(Instant::now));
    }

    async fn back_off(&self, error: Error) {
        let error = self.records.mirror.etcd.explain(error);
        let earlier = lock(&self.lease_state).last_error.replace(error.clone());
        if earlier.is_none() {
            tracing::warn!("{error}");
        }
        sleep(if error.kind() == ErrorKind::Invalid { REFUSED_RETRY_INTERVAL } else { RETRY_INTERVAL }).await;
    }

    /// Renewals are frequent, since they are also how a dead member is noticed.
    fn renewal_interval(&self) -> Duration {
        (self.connection.lease / 4).min(MAX_RENEWAL_INTERVAL)
    }

    /// An outage may begin just before a renewal counts, so the fence allows for that as well as for the lease.
    /// etcd waits longer still before it lets another node act.
    async fn hold_lease(&self, renewed: watch::Sender<Option<Renewal>>) {
        let quarter = self.connection.lease / 4;
        let second = Duration::from_secs(1);
        let fence_ttl = self.connection.lease + quarter + second;
        let etcd_ttl = self.connection.lease * 3 / 2 + 3 * second;
        loop {
            let until = Instant::now() + fence_ttl;
            let lease = self.records.lease.load(SeqCst);
            let renewal = if lease == 0 { Ok(None) } else { self.records.mirror.renew(lease, quarter).await };
            match renewal {
                Ok(Some(revision)) => {
                    self.update(|state| state.held = Some((lease, until)));
                    renewed.send_replace(Some(Renewal { lease, revision, until }));
                    sleep(self.renewal_interval()).await;
                }
                Ok(None) => {
                    self.update(|state| state.held = None);
                    match self.register(etcd_ttl).await {
                        Ok(()) => self.update(|state| state.last_error = None),
                        Err(error) => self.back_off(error).await,
                    }
                }
                Err(error) => self.back_off(error).await,
            }
        }
    }

    async fn register(&self, ttl: Duration) -> Result<()> {
        self.check_fingerprint().await?;
        let mirror = &self.records.mirror;
        let key = node_key(self.name());
        mirror.refresh(&key).await?;
        let (earlier, modified) = mirror.get::<Node>(&key);
        let taken = Refusal::NodeNameTaken(self.name().into()).into_error();
        if earlier.is_some_and(|earlier| earlier.identity != self.connection.identity) {
            return Err(taken);
        }
        let lease = mirror.etcd.grant(ttl).await?;
        let status = serde_json::json!(self.status()).to_string();
        if !mirror
            .transact(&[Condition::Modified(key.clone(), modified)], vec![Action::Put(key, status, lease)])
            .await?
        {
            return Err(taken);
        }
        self.records.lease.store(lease, SeqCst);
        tracing::info!(node = self.name(), "joined the cluster");
        Ok(())
    }

    /// The first node sets the fingerprint. The keys are random, so their hash gives nothing away.
    async fn check_fingerprint(&self) -> Result<()> {
        let mut hash = Sha256::new();
        for name in SHARED_KEYS {
            let key = std::fs::read(key_files::folder(self.supervisor.home()).join(name))
                .context(format_args!("reading keys/{name}"))?;
            // Until a restart, this node would encrypt with a key that has just been overwritten.
            if name == "secrets.key" && !self.connection.storage.keys.is_from(&key) {
                return Err(Refusal::NodeKeysDiffer.into_error());
            }
            hash.update(key);
        }
        let mirror = &self.records.mirror;
        let own = (FIRST_FORMAT, hex::encode(hash.finalize()));
        let set = Action::Put(FINGERPRINT_KEY.into(), serde_json::json!(own).to_string(), 0);
        mirror.transact(&[Condition::Modified(FINGERPRINT_KEY.into(), 0)], vec![set]).await?;
        mirror.refresh(FINGERPRINT_KEY).await?;
        match mirror.get::<(u32, String)>(FINGERPRINT_KEY).0 {
            Some((..=NEWEST_FORMAT, theirs)) if theirs == own.1 => Ok(()),
            Some((..=NEWEST_FORMAT, _)) => Err(Refusal::NodeKeysDiffer.into_error()),
            _ => Err(format::too_new()),
        }
    }

    async fn stay_current(self: &Arc<Self>, mut renewals: watch::Receiver<Option<Renewal>>) {
        // Until it has a lease, it may not be this cluster's node at all, and must destroy nothing.
        let _ = renewals.wait_for(Option::is_some).await;
        loop {
            let lease = renewals.borrow().map_or(0, |renewal| renewal.lease);
            let following = async {
                self.catch_up(lease).await?;
                tokio::select! {
                    outcome = self.follow() => outcome,
                    outcome = self.confirm_renewals(lease, &mut renewals) => outcome,
                }
            };
            if let Err(error) = following.await {
                self.back_off(error).await;
            }
        }
    }

    /// Reads everything, unless the watch can go on from where it was.
    async fn catch_up(self: &Arc<Self>, lease: i64) -> Result<()> {
        if self.records.mirror.needs_load() || lock(&self.lease_state).caught_up_under != lease {
            self.records.mirror.load().await?;
        }
        let node = self.clone();
        spawn_uncancellable(async move {
            node.supervisor.reload_shared().await?;
            node.evict_stale().await;
            Ok(())
        })
        .await?;
        self.update(|state| state.caught_up_under = lease);
        Ok(())
    }

    /// Holds the fence open as the watch reaches each renewal's revision. It returns `Ok` when a load is needed.
    async fn confirm_renewals(
        &self,
        lease: i64,
        renewals: &mut watch::Receiver<Option<Renewal>>,
    ) -> Result<()> {
        loop {
            let latest = *renewals.borrow_and_update();
            let Some(renewal) = latest.filter(|renewal| renewal.lease == lease) else { return Ok(()) };
            if !self.records.mirror.confirm(renewal.revision, self.renewal_interval()).await? {
                return Ok(());
            }
            self.update(|state| {
                state.current_until = Some(renewal.until);
                state.last_error = None;
            });
            let _ = renewals.changed().await;
        }
    }

    async fn follow(&self) -> Result<()> {
        let cached = [
            KeyRecord::KIND,
            SecretRecord::KIND,
            SnapshotRecord::KIND,
            TemplateRecord::KIND,
            VolumeRecord::KIND,
        ]
        .map(|kind| record_key(kind, ""));
        let reload = |keys: &[String]| {
            if keys.iter().any(|key| cached.iter().any(|kind| key.starts_with(kind))) {
                let supervisor = self.supervisor.clone();
                tokio::spawn(async move {
                    supervisor.reload_shared().await.inspect_err(|error| tracing::warn!("{error}"))
                });
            }
        };
        self.records.mirror.follow(reload).await
    }

    /// Tells the other nodes this one's status, if that has changed.
    pub(crate) async fn publish(&self) -> Result<()> {
        let status = self.status();
        if self.node(self.name()).as_ref() == Some(&status) {
            return Ok(());
        }
        let put = Action::Put(
            node_key(self.name()),
            serde_json::json!(status).to_string(),
            self.records.lease.load(SeqCst),
        );
        self.records.write(Vec::new(), vec![put]).await
    }

    async fn run_maintenance(self: Arc<Self>) {
        let mut suspects = Default::default();
        for round in 1.. {
            sleep(MAINTENANCE_INTERVAL).await;
            self.records.fence.opened().await;
            let _ = self.publish().await;
            let _ = self.connection.storage.encrypts().await;
            self.evict_stale().await;
            if round % ROUNDS_PER_RECONCILE == 0 {
                suspects = self.reconcile(suspects).await;
            }
            if round % ROUNDS_PER_GC == 0 && self.is_first() {
                let storage = self.connection.storage.clone();
                tokio::spawn(async move {
                    storage.collect_garbage().await.inspect_err(|error| tracing::warn!("{error}"))
                });
            }
        }
    }
}
