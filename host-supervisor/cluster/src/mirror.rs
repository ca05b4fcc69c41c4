//! A copy of all that the cluster keeps in etcd, so that no read waits on the network.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use airlock_common::error::{ErrorKind, Result, error};
use airlock_common::locks::lock;
use airlock_core::records::SandboxRecord;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::time::timeout;

use super::etcd::{Action, Condition, Etcd, KeyValue};
use super::tally::Tally;

pub const SANDBOXES: &str = "records/sandbox/";
const WATCH_DEADLINE: Duration = Duration::from_secs(5);
/// A node writes this key only to see the write come back through its watch.
const BEACON: &str = "beacon";
const STALL_DEADLINE: Duration = Duration::from_secs(3);

pub struct Mirror {
    pub(super) etcd: Etcd,
    replica: Mutex<Replica>,
    advanced: Notify,
}

/// Changes come by the watch, in order, and sooner by this node's own reads and writes.
#[derive(Default)]
struct Replica {
    entries: BTreeMap<String, Entry>,
    /// Every change up to this revision is here.
    revision: i64,
    tally: Tally,
    /// Whether a watch can go on from `revision`.
    is_loaded: bool,
}

struct Entry {
    value: Option<String>,
    /// A record is parsed once, since each request looks at one and each placement at all.
    sandbox: Option<Arc<SandboxRecord>>,
    modified: i64,
    /// The revision that this is known to be true at.
    known_at: i64,
}

impl Replica {
    fn update(&mut self, KeyValue { key, value, modified }: KeyValue, known_at: i64) {
        if known_at <= self.revision || self.entries.get(&key).is_some_and(|entry| entry.known_at > known_at)
        {
            return;
        }
        let sandbox = value
            .as_deref()
            .filter(|_| key.starts_with(SANDBOXES))
            .and_then(|json| serde_json::from_str(json).ok());
        self.tally.set(&key, value.as_deref(), sandbox.as_ref());
        // A deletion is remembered until the watch gets there, so that it can't bring the old value back.
        if value.is_some() || self.entries.contains_key(&key) {
            self.entries.insert(key, Entry { value, sandbox: sandbox.map(Arc::new), modified, known_at });
        }
    }

    fn follow(&mut self, changes: Vec<KeyValue>) {
        let last = changes.last().map_or(self.revision, |change| change.modified);
        for change in changes {
            let key = change.key.clone();
            let at = change.modified;
            let is_deletion = change.value.is_none();
            self.update(change, at);
            if is_deletion && self.entries.get(&key).is_some_and(|entry| entry.value.is_none()) {
                self.entries.remove(&key);
            }
        }
        self.revision = last;
    }

    fn under(&self, prefix: &str) -> impl Iterator<Item = &Entry> {
        self.entries
            .range(prefix.to_owned()..)
            .take_while(move |(key, _)| key.starts_with(prefix))
            .map(|(_, entry)| entry)
    }
}

impl Mirror {
    pub fn new(etcd: Etcd) -> Self {
        Self { etcd, replica: Mutex::default(), advanced: Notify::new() }
    }

    /// Also returns the revision of its last change, which is zero if it is absent.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> (Option<T>, i64) {
        match lock(&self.replica).entries.get(key) {
            Some(Entry { value: Some(json), modified, .. }) => (serde_json::from_str(json).ok(), *modified),
            _ => (None, 0),
        }
    }

    pub fn under(&self, prefix: &str) -> Vec<String> {
        lock(&self.replica).under(prefix).filter_map(|entry| entry.value.clone()).collect()
    }

    pub fn sandbox(&self, id: &str) -> Option<(Arc<SandboxRecord>, i64)> {
        lock(&self.replica)
            .entries
            .get(&format!("{SANDBOXES}{id}"))
            .and_then(|entry| Some((entry.sandbox.clone()?, entry.modified)))
    }

    pub fn sandboxes(&self) -> Vec<Arc<SandboxRecord>> {
        lock(&self.replica).under(SANDBOXES).filter_map(|entry| entry.sandbox.clone()).collect()
    }

    /// `read` also gets a revision, up to which the tally has every change.
    pub fn with_tally<T>(&self, read: impl FnOnce(&Tally, i64) -> T) -> T {
        let replica = lock(&self.replica);
        read(&replica.tally, replica.revision)
    }

    /// Waits until every change up to a revision is here. One of the cluster's keys must have changed at it.
    pub async fn reach(&self, revision: i64) -> Result<()> {
        let reaching = async {
            loop {
                let advanced = self.advanced.notified();
                if lock(&self.replica).revision >= revision {
                    break;
                }
                advanced.await;
            }
        };
        let behind = |_| error!(Unavailable, "this node's view of the cluster's etcd is behind; try again");
        timeout(WATCH_DEADLINE, reaching).await.map_err(behind)
    }

    /// Brings one key up to date now.
    pub async fn refresh(&self, key: &str) -> Result<()> {
        let (mut found, revision) = self.etcd.read(Some(key)).await?;
        lock(&self.replica)
            .update(found.pop().unwrap_or(KeyValue { key: key.into(), value: None, modified: 0 }), revision);
        Ok(())
    }

    /// Returns whether the conditions held.
    pub async fn transact(&self, conditions: &[Condition], actions: Vec<Action>) -> Result<bool> {
        let Some(modified) = self.etcd.transact(conditions, &actions).await? else { return Ok(false) };
        let mut replica = lock(&self.replica);
        for action in actions {
            let (key, value) = match action {
                Action::Put(key, value, _) => (key, Some(value)),
                Action::Delete(key) => (key, None),
            };
            replica.update(KeyValue { key, value, modified }, modified);
        }
        Ok(true)
    }

    pub fn needs_load(&self) -> bool {
        !lock(&self.replica).is_loaded
    }

    /// Reads everything again. No watch may be running.
    pub async fn load(&self) -> Result<()> {
        let before = lock(&self.replica).revision;
        let (pairs, revision) = self.etcd.read(None).await?;
        tracing::info!(keys = pairs.len(), revision, "read everything from etcd");
        let mut replica = lock(&self.replica);
        let Replica { entries, tally, .. } = &mut *replica;
        for (key, _) in entries.extract_if(.., |_, entry| entry.known_at <= revision || revision < before) {
            tally.set(&key, None, None);
        }
        replica.revision = 0;
        pairs.into_iter().for_each(|pair| replica.update(pair, revision));
        replica.revision = revision;
        replica.is_loaded = true;
        self.advanced.notify_waiters();
        Ok(())
    }

    /// Keeps the copy up to date, and tells which keys have changed. It returns `Ok` when it needs a load.
    pub async fn follow(&self, changed: impl Fn(&[String])) -> Result<()> {
        let revision = lock(&self.replica).revision;
        let take = |changes: Vec<KeyValue>| {
            if !changes.is_empty() {
                let keys: Vec<String> = changes.iter().map(|change| change.key.clone()).collect();
                lock(&self.replica).follow(changes);
                changed(&keys);
                self.advanced.notify_waiters();
            }
        };
        self.etcd.watch(revision, take).await?;
        lock(&self.replica).is_loaded = false;
        Ok(())
    }

    /// Renews a lease, and returns the revision that a current copy has, unless the lease has run out.
    pub async fn renew(&self, lease: i64, deadline: Duration) -> Result<Option<i64>> {
        let before = lock(&self.replica).revision;
        let revision = self.etcd.renew(lease, deadline).await?;
        // Revisions go back when etcd is restored from a backup.
        if revision.is_some_and(|revision| revision < before) {
            lock(&self.replica).is_loaded = false;
        }
        Ok(revision)
    }

    /// Waits until the watch has brought every change up to a revision. Returns false if it needs a load instead.
    ///
    /// Only events prove that: before 3.4.25, etcd answers a request for progress ahead of the events that it has
    /// yet to send. A revision that another of etcd's users made brings no event, so after `patience` this node
    /// makes a later one itself.
    pub async fn confirm(&self, revision: i64, patience: Duration) -> Result<bool> {
        loop {
            let mut advanced = std::pin::pin!(self.advanced.notified());
            if self.needs_load() {
                return Ok(false);
            }
            if lock(&self.replica).revision >= revision {
                return Ok(true);
            }
            if timeout(patience, &mut advanced).await.is_ok() {
                continue;
            }
            if let Err(error) = self.etcd.transact(&[], &[Action::Put(BEACON.into(), String::new(), 0)]).await
            {
                // An etcd that is full takes no write, but a load is proof too.
                if self.etcd.explain(error.clone()).kind() == ErrorKind::Invalid {
                    lock(&self.replica).is_loaded = false;
                }
                return Err(error);
            }
            if timeout(STALL_DEADLINE, advanced).await.is_err() {
                self.etcd.leave_member("its watch has stalled");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(10), cases: 2000, ..Default::default() })]

        /// One key is put and deleted. Reads of any revision arrive at any time, between the watch's events.
        #[test]
        fn late_reads_leave_nothing_stale(history in prop::collection::vec((any::<bool>(), prop::option::of(0..12usize)), 1..12)) {
            let at = |index: usize| KeyValue { key: "k".into(), value: history[index].0.then(|| index.to_string()), modified: index as i64 + 1 };
            let mut replica = Replica::default();
            for (index, (_, read)) in history.iter().enumerate() {
                replica.follow(vec![at(index)]);
                if let Some(read) = read.filter(|&read| read < history.len()) {
                    replica.update(at(read), read as i64 + 1);
                }
            }
            prop_assert_eq!(replica.entries.get("k").map(|entry| entry.value.clone()), at(history.len() - 1).value.map(Some));
        }
    }
}
