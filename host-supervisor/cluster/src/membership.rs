//! Holds this node's lease, and keeps its view of the cluster current.
//!
//! The fence is open only while both are so: the lease can't have run out, and since it was granted the node
//! has read everything, and destroyed the sandboxes that others took.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use airlock_common::error::{Context, Error, Result, error};
use airlock_common::key_files;
use airlock_common::locks::lock;
use airlock_common::refusal::Refusal;
use airlock_common::task::spawn_uncancellable;
use airlock_core::records::{KeyRecord, SnapshotRecord, TemplateRecord};
use airlock_core::remote::RemoteStorage;
use airlock_core::store::Record;
use airlock_core::supervisor::Supervisor;
use airlock_egress::SecretRecord;
use sha2::{Digest, Sha256};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::connection::Connection;
use super::etcd::{Action, Condition};
use super::local_node::{LeaseState, LocalNode};
use super::placement::Node;
use super::records::{node_key, record_key};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);
const ROUNDS_PER_RECONCILE: u64 = 10;
const ROUNDS_PER_GC: u64 = 3600;
const JOIN_DEADLINE: Duration = Duration::from_secs(15);
const FINGERPRINT_KEY: &str = "fingerprint";
const SHARED_KEYS: [&str; 4] = ["ca.pem", "cluster.pem", "secrets.key", "tokens.key"];
/// The version of all that is in etcd and the bucket.
const FORMAT: u32 = 1;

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
        let resync = Notify::new();
        let cut_flows = async {
            loop {
                self.records.fence.closing().await;
                tracing::warn!("this node's lease may have run out, so it serves nothing for the cluster");
                self.supervisor.gateway().revise();
            }
        };
        tokio::join!(self.hold_lease(&resync), self.stay_current(&resync), cut_flows);
    }

    /// Waits a little for the fence to open, and otherwise says why it doesn't.
    pub async fn joined(&self) -> Result<()> {
        let _ = timeout(JOIN_DEADLINE, self.records.fence.opened()).await;
        self.records
            .fence
            .check()
            .map_err(|closed| lock(&self.lease_state).last_error.clone().unwrap_or(closed))
    }

    fn update(&self, change: impl FnOnce(&mut LeaseState)) {
        let mut state = lock(&self.lease_state);
        change(&mut state);
        let held = state.held.filter(|(lease, _)| *lease == state.caught_up_under);
        self.records.fence.open_until(held.map_or_else(Instant::now, |(_, until)| until));
    }

    fn note_error(&self, error: Error) {
        let earlier = lock(&self.lease_state).last_error.replace(error.clone());
        if earlier.is_none() {
            tracing::warn!("{error}");
        }
    }

    /// An outage may begin just before a renewal, so the fence allows for that as well as for the lease. etcd
    /// waits longer still before it lets another node act.
    async fn hold_lease(&self, resync: &Notify) {
        let renewal_interval = self.connection.lease / 4;
        let second = Duration::from_secs(1);
        let fence_ttl = self.connection.lease + renewal_interval + second;
        let etcd_ttl = self.connection.lease * 3 / 2 + 3 * second;
        loop {
            let asked = Instant::now();
            let lease = self.records.lease.load(SeqCst);
            let renewal = async {
                if lease != 0 && self.records.mirror.etcd.renew(lease, renewal_interval).await? {
                    return Ok(lease);
                }
                self.update(|state| state.held = None);
                self.register(etcd_ttl).await.inspect(|_| resync.notify_one())
            };
            match renewal.await {
                Ok(lease) => {
                    self.update(|state| {
                        state.held = Some((lease, asked + fence_ttl));
                        state.last_error = None;
                    });
                    sleep(renewal_interval).await;
                }
                Err(error) => {
                    self.note_error(error);
                    // The watch may be as dead, and never say so.
                    resync.notify_one();
                    sleep(RETRY_INTERVAL).await;
                }
            }
        }
    }

    async fn register(&self, ttl: Duration) -> Result<i64> {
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
        Ok(lease)
    }

    /// The first node sets the fingerprint. The keys are random, so their hash gives nothing away.
    async fn check_fingerprint(&self) -> Result<()> {
        let mut hash = Sha256::new();
        for name in SHARED_KEYS {
            hash.update(
                std::fs::read(key_files::folder(self.supervisor.home()).join(name))
                    .context(format_args!("reading keys/{name}"))?,
            );
        }
        let mirror = &self.records.mirror;
        let own = (FORMAT, hex::encode(hash.finalize()));
        let set = Action::Put(FINGERPRINT_KEY.into(), serde_json::json!(own).to_string(), 0);
        mirror.transact(&[Condition::Modified(FINGERPRINT_KEY.into(), 0)], vec![set]).await?;
        mirror.refresh(FINGERPRINT_KEY).await?;
        match mirror.get::<(u32, String)>(FINGERPRINT_KEY).0 {
            Some(theirs) if theirs == own => Ok(()),
            Some((FORMAT, _)) => Err(Refusal::NodeKeysDiffer.into_error()),
            _ => Err(error!(Refused, "the cluster is in a newer format; upgrade this Airlock")),
        }
    }

    async fn stay_current(self: &Arc<Self>, resync: &Notify) {
        resync.notified().await;
        loop {
            tokio::select! {
                Err(error) = self.catch_up_and_follow() => {
                    self.note_error(error);
                    sleep(RETRY_INTERVAL).await;
                }
                () = resync.notified() => {}
            }
        }
    }

    async fn catch_up_and_follow(self: &Arc<Self>) -> Result<std::convert::Infallible> {
        let lease = self.records.lease.load(SeqCst);
        if lease == 0 {
            // It may not be this cluster's node at all, and must destroy nothing.
            return std::future::pending().await;
        }
        self.records.mirror.load().await?;
        let node = self.clone();
        spawn_uncancellable(async move {
            node.supervisor.reload_shared().await?;
            node.evict_stale().await;
            Ok(())
        })
        .await?;
        self.update(|state| state.caught_up_under = lease);
        let cached = [KeyRecord::KIND, SecretRecord::KIND, SnapshotRecord::KIND, TemplateRecord::KIND]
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
