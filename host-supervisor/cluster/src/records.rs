//! The cluster's records. Each write is one transaction, which holds only while this node's lease does.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

use airlock_common::config::{Config, Quota};
use airlock_common::error::{Error, ErrorKind, Result, error};
use airlock_common::fence::Fence;
use airlock_common::home::Home;
use airlock_common::locks::lock;
use airlock_core::account::{Ledger, Resource, Usage};
use airlock_core::records::{KeyRecord, SandboxRecord};
use airlock_core::store::{Record, RecordStore, Row};
use async_trait::async_trait;
use tokio::time::Instant;

use super::admission::{Admission, Guard, admit};
use super::claims::{ClaimLease, claim_key};
use super::etcd::{Action, Condition, Etcd};
use super::mirror::Mirror;
use super::tally::{Part, Share};

/// etcd takes 128 steps and 1.5 MiB in a transaction. Only a wide fork has more.
const MAX_ROWS: usize = 100;
const MAX_BYTES: usize = 1 << 20;
/// Each conflict means that another write has succeeded, so only a flood of them lasts this long.
const CONFLICT_DEADLINE: Duration = Duration::from_secs(20);

pub struct SharedRecords {
    pub mirror: Mirror,
    pub node: String,
    pub fence: Fence,
    /// This is zero while the node has no lease.
    pub(super) lease: AtomicI64,
    /// The uploads that are under way. A record may name one only while its pin stands.
    pub(super) uploads: Mutex<HashSet<String>>,
    pub(super) claim_lease: ClaimLease,
    /// The bytes that each owner needs other nodes to free, until those are asked.
    pub(super) shortfalls: Mutex<HashMap<String, u64>>,
    /// Where quotas are read, and what knows this node's own use. It is set before the node has a lease.
    pub(super) account: OnceLock<(Home, Ledger)>,
}

/// A row, with what its transaction must know of it.
struct Change<'a> {
    row: &'a Row,
    key: String,
    sandbox: Option<SandboxRecord>,
    share: Option<Share>,
}

impl<'a> Change<'a> {
    fn of(row: &'a Row) -> Self {
        let key = record_key(row.kind, &row.id);
        let sandbox =
            if row.kind == SandboxRecord::KIND { serde_json::from_str(&row.json).ok() } else { None };
        Self { share: Share::of(&key, &row.json, sandbox.as_ref()), row, key, sandbox }
    }

    /// Returns the idempotency key of a sandbox that is new.
    fn request(&self) -> Option<&str> {
        self.sandbox.as_ref().filter(|_| !self.row.was_local)?.idempotency_key()
    }
}

/// The revision of a record that no node owns. A write depends on it, so that one which was held up in a member of
/// etcd, and given up, can't undo a later one.
struct LastSeen {
    key: String,
    modified: i64,
}

impl LastSeen {
    fn condition(&self) -> Condition {
        Condition::Modified(self.key.clone(), self.modified)
    }
}

/// Returns how many records of this size fit in one transaction.
pub(super) fn rows_per_transaction(bytes: usize) -> usize {
    (MAX_BYTES / bytes.max(1)).clamp(1, MAX_ROWS)
}

pub(super) fn overtaken() -> Error {
    error!(Unavailable, "the cluster changed meanwhile; try again")
}

pub fn record_key(kind: &str, id: &str) -> String {
    format!("records/{kind}/{id}")
}

pub(super) fn node_key(node: &str) -> String {
    format!("nodes/{node}")
}

pub(super) fn pin_key(upload: &str) -> String {
    format!("pins/{upload}")
}

impl SharedRecords {
    pub(super) fn new(etcd: Etcd, node: &str) -> Self {
        Self {
            mirror: Mirror::new(etcd),
            node: node.into(),
            fence: Fence::closed(),
            lease: 0.into(),
            uploads: Mutex::default(),
            claim_lease: ClaimLease::default(),
            shortfalls: Mutex::default(),
            account: OnceLock::new(),
        }
    }

    /// Returns whether the conditions held.
    pub(super) async fn try_write(
        &self,
        mut conditions: Vec<Condition>,
        actions: Vec<Action>,
    ) -> Result<bool> {
        self.fence.check()?;
        conditions.extend([
            Condition::Exists(node_key(&self.node)),
            Condition::Leased(node_key(&self.node), self.lease.load(SeqCst)),
        ]);
        self.mirror.transact(&conditions, actions).await
    }

    pub(super) async fn write(&self, conditions: Vec<Condition>, actions: Vec<Action>) -> Result<()> {
        self.try_write(conditions, actions).await?.then_some(()).ok_or_else(overtaken)
    }

    /// Asks etcd when a key last changed. The mirror is left alone, so that it gets that transaction whole.
    pub(super) async fn modified_now(&self, key: &str) -> Result<i64> {
        Ok(self.mirror.etcd.read(Some(key)).await?.0.first().map_or(0, |pair| pair.modified))
    }

    /// Returns the condition that this node still owns a sandbox. A copy from before it last moved is stale,
    /// even if it has come back; `moves` is the copy's count, if that is known.
    fn if_owned(&self, id: &str, moves: Option<u64>, must_exist: bool) -> Result<Condition> {
        let is_owned = |record: &SandboxRecord| {
            let placement = record.placement.as_ref();
            placement.is_some_and(|at| at.node == self.node && moves.is_none_or(|moves| moves == at.moves))
        };
        let modified = match self.mirror.sandbox(id) {
            Some((record, modified)) if is_owned(&record) => modified,
            None if !must_exist => 0,
            _ => {
                return self
                    .fence
                    .check()
                    .and(Err(error!(Unavailable, "sandbox {id} is another node's now; try again")));
            }
        };
        Ok(Condition::Modified(record_key(SandboxRecord::KIND, id), modified))
    }

    /// Returns the conditions that this node owns the sandboxes, and that the uploads they name are still pinned.
    fn conditions(&self, changes: &[Change]) -> Result<Vec<Condition>> {
        let mut conditions = Vec::new();
        for Change { row, sandbox, .. } in changes {
            let Some(placement) = sandbox.as_ref().and_then(|sandbox| sandbox.placement.as_ref()) else {
                continue;
            };
            // A hand-over's record has counted its move already.
            let moves = placement.moves.saturating_sub((placement.node != self.node).into());
            conditions.push(self.if_owned(&row.id, Some(moves), row.was_local)?);
        }
        let is_named = |upload: &&String| changes.iter().any(|change| change.row.json.contains(*upload));
        conditions.extend(
            lock(&self.uploads).iter().filter(is_named).map(|upload| Condition::Exists(pin_key(upload))),
        );
        Ok(conditions)
    }

    /// Checks the changes against their owner's quota, by all that the mirror has.
    fn admit(&self, owner: &str, changes: &[Change]) -> Result<Option<Admission>> {
        let shares =
            || changes.iter().filter_map(|change| Some((change.key.as_str(), change.share.as_ref()?)));
        let growth = self.mirror.with_tally(|tally, _| tally.growth(shares()));
        // The operator makes keys, whatever their owner's quota is.
        if growth == Usage::default() || changes[0].row.kind == KeyRecord::KIND {
            return Ok(None);
        }
        let (quota, on_node) = match self.account.get() {
            Some((home, ledger)) => {
                // The error would quote the config, which is not for a key's eyes.
                let unreadable =
                    |_| error!(Other, "config.toml has an error, which the operator's next create shows");
                (Config::load(home).map_err(unreadable)?.quota_of(owner), ledger.used_on_node(owner))
            }
            None => (Quota::default(), Usage::default()),
        };
        let own = Part::Published(self.node.clone());
        self.mirror.with_tally(|tally, revision| {
            let used = tally.sum(owner, |part| *part != own).replacing(Usage::default(), on_node);
            admit(owner, &quota, used, tally.growth(shares()), revision)
        })
    }

    /// Writes the first `count` changes in one transaction, if the quota has room for all of them. `request` is
    /// the idempotency key to claim.
    async fn commit(&self, changes: &[Change<'_>], count: usize, request: Option<&str>) -> Result<()> {
        let owner = &changes[0].row.owner;
        let deadline = Instant::now() + CONFLICT_DEADLINE;
        while Instant::now() < deadline {
            let put = |change: &Change| Action::Put(change.key.clone(), change.row.json.clone(), 0);
            let mut actions: Vec<_> = changes[..count].iter().map(put).collect();
            let mut guards = Vec::new();
            if let Some(request) = request {
                let claim = claim_key(owner, request);
                let is_made = !self.mirror.with_tally(|tally, _| tally.made_under(owner, request)).is_empty();
                if is_made || self.mirror.get::<()>(&claim).1 != 0 {
                    tracing::info!("another try of the request came first");
                    return Err(overtaken());
                }
                self.fence.check()?;
                actions.push(self.claim_lease.put(&self.mirror.etcd, &claim).await?);
                guards.push(Guard { key: claim, revision: 0 });
            }
            if let Some(admission) = self.admit(owner, changes)? {
                actions.push(Action::Put(admission.marker, String::new(), 0));
                guards.extend(admission.guards);
            }
            let mut conditions = self.conditions(&changes[..count])?;
            let unchanged = |guard: &Guard| Condition::ModifiedBefore(guard.key.clone(), guard.revision + 1);
            conditions.extend(guards.iter().map(unchanged));
            let unowned = changes[..count].iter().filter(|change| change.sandbox.is_none());
            let replaced: Vec<_> = unowned.map(|change| self.last_seen(&change.key)).collect();
            conditions.extend(replaced.iter().map(LastSeen::condition));
            match (self.try_write(conditions, actions).await, request) {
                (Ok(true), _) => return Ok(()),
                (Ok(false), _) if self.refresh_changed(&replaced).await? => {}
                (Ok(false), _) => self.catch_up_with(&guards).await?,
                // Other nodes answer the request from its records, so the VMs must stay if those were written.
                (Err(error), Some(request)) if error.kind() == ErrorKind::Unavailable => {
                    let is_settled = self.close_claim(owner, request).await.is_ok();
                    let is_written = is_settled && self.mirror.sandbox(&changes[0].row.id).is_some();
                    return if is_written { Ok(()) } else { Err(error) };
                }
                (Err(error), _) => return Err(error),
            }
        }
        Err(overtaken())
    }

    /// After this, no try of the request can commit, and the mirror has whatever one did.
    pub(super) async fn close_claim(&self, owner: &str, request: &str) -> Result<()> {
        let claim = claim_key(owner, request);
        let put = self.claim_lease.put(&self.mirror.etcd, &claim).await?;
        self.try_write(vec![Condition::Modified(claim.clone(), 0)], vec![put]).await?;
        // The mirror must catch up even if the claim is this node's, since a released node writes none.
        match self.modified_now(&claim).await? {
            0 => Err(overtaken()),
            claimed_at => self.mirror.reach(claimed_at).await,
        }
    }

    fn last_seen(&self, key: &str) -> LastSeen {
        LastSeen { key: key.into(), modified: self.mirror.get::<()>(key).1 }
    }

    /// Brings the keys up to date, and returns whether any had changed.
    async fn refresh_changed(&self, keys: &[LastSeen]) -> Result<bool> {
        let mut has_changed = false;
        for LastSeen { key, modified } in keys {
            self.mirror.refresh(key).await?;
            has_changed |= self.last_seen(key).modified != *modified;
        }
        Ok(has_changed)
    }

    /// Waits for the mirror to have the write that broke a guard. It fails if none did.
    async fn catch_up_with(&self, guards: &[Guard]) -> Result<()> {
        for guard in guards {
            let modified = self.modified_now(&guard.key).await?;
            if modified > guard.revision {
                return self.mirror.reach(modified).await;
            }
        }
        Err(overtaken())
    }
}

#[async_trait]
impl RecordStore for SharedRecords {
    async fn put(&self, rows: &[Row]) -> Result<()> {
        let changes: Vec<_> = rows.iter().map(Change::of).collect();
        let at_once = rows_per_transaction(rows.iter().map(|row| row.json.len()).max().unwrap_or(0));
        for done in (0..changes.len()).step_by(at_once) {
            let rest = &changes[done..];
            let request = changes[0].request().filter(|_| done == 0);
            if let Err(error) = self.commit(rest, rest.len().min(at_once), request).await {
                // Whatever this can't take back, a reconciliation does.
                for Change { row, .. } in changes[..done].iter().filter(|change| change.sandbox.is_some()) {
                    if self.delete(row.kind, &row.id).await.is_err() {
                        break;
                    }
                }
                return Err(error);
            }
        }
        Ok(())
    }

    async fn delete(&self, kind: &str, id: &str) -> Result<()> {
        let key = record_key(kind, id);
        let delete = || vec![Action::Delete(key.clone())];
        if kind == SandboxRecord::KIND {
            return self.write(vec![self.if_owned(id, None, false)?], delete()).await;
        }
        let deadline = Instant::now() + CONFLICT_DEADLINE;
        loop {
            let seen = self.last_seen(&key);
            if self.try_write(vec![seen.condition()], delete()).await? {
                return Ok(());
            }
            if !self.refresh_changed(&[seen]).await? || Instant::now() >= deadline {
                return Err(overtaken());
            }
        }
    }

    fn bytes_of(&self, owner: &str) -> u64 {
        self.mirror.with_tally(|tally, _| tally.sum(owner, |part| *part == Part::Stored)[Resource::Records])
    }

    fn size(&self, kind: &str, id: &str) -> u64 {
        self.mirror.with_tally(|tally, _| tally.size(&record_key(kind, id)))
    }

    fn all(&self, kind: &str) -> Result<Vec<String>> {
        Ok(self.mirror.under(&record_key(kind, "")))
    }
}

#[cfg(test)]
pub mod tests {
    use std::net::TcpListener;
    use std::process::{Child, Command, Stdio};
    use std::time::Duration;

    use airlock_common::config;
    use airlock_common::home::Home;

    use super::*;

    /// Returns a sandbox's record as the first release stored it.
    pub fn sandbox() -> SandboxRecord {
        let mut rows = include_str!("../../core/fixtures/format-1.jsonl").lines();
        rows.find_map(|line| serde_json::from_str::<(String, SandboxRecord)>(line).ok()).unwrap().1
    }

    /// Waits for etcd to start, and takes a long lease.
    async fn join(endpoint: &str, node: &str) -> SharedRecords {
        let ttl = Duration::from_secs(60);
        let end = tokio::time::Instant::now() + ttl;
        let settings = config::Etcd { endpoints: vec![endpoint.into()], ..Default::default() };
        let records =
            SharedRecords::new(Etcd::new(&Home::at("/".as_ref()).unwrap(), &settings, "test").unwrap(), node);
        while records.mirror.etcd.grant(ttl).await.map(|lease| records.lease.store(lease, SeqCst)).is_err() {
            assert!(tokio::time::Instant::now() < end, "etcd did not start");
            tokio::time::sleep(ttl / 600).await;
        }
        let join = Action::Put(node_key(node), "{}".into(), records.lease.load(SeqCst));
        assert!(records.mirror.transact(&[], vec![join]).await.unwrap());
        records.fence.open_until(end);
        records
    }

    struct EtcdProcess(Child);

    impl Drop for EtcdProcess {
        fn drop(&mut self) {
            let _ = self.0.kill().and_then(|()| self.0.wait());
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    #[ignore = "needs etcd on PATH; `scripts/test cluster` runs it"]
    async fn etcd_keeps_records_and_lets_only_their_node_change_sandboxes() {
        let folder = tempfile::tempdir().unwrap();
        let sockets = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [clients, peers] = sockets.map(|socket| format!("http://{}", socket.local_addr().unwrap()));
        let urls = [
            "--listen-client-urls",
            &clients,
            "--advertise-client-urls",
            &clients,
            "--listen-peer-urls",
            &peers,
        ];
        let _etcd = EtcdProcess(
            Command::new("etcd").args(urls).current_dir(&folder).stderr(Stdio::null()).spawn().unwrap(),
        );
        let a = join(&clients, "a").await;
        let b = join(&clients, "b").await;
        airlock_core::store::suite::check(&a).await;

        let sandbox = sandbox();
        let on_a = sandbox.clone().moved_to("a");
        let on_b = on_a.clone().moved_to("b");
        let row = |record: &SandboxRecord, was_local| {
            let json = serde_json::to_string(record).unwrap();
            [Row { kind: "sandbox", id: record.id.clone(), owner: "team".into(), json, was_local }]
        };
        a.put(&row(&on_a, false)).await.unwrap();
        assert!(b.put(&row(&on_b, false)).await.is_err() && b.delete("sandbox", &sandbox.id).await.is_err());
        a.put(&row(&on_b, true)).await.unwrap();
        assert!(a.put(&row(&on_a, true)).await.is_err());
        b.mirror.load().await.unwrap();
        let back_on_a = on_b.moved_to("a");
        b.put(&row(&back_on_a, true)).await.unwrap();
        a.mirror.load().await.unwrap();
        assert!(a.put(&row(&on_a, true)).await.is_err(), "a copy from before the moves is stale");
        a.put(&row(&back_on_a.moved_to("b"), true)).await.unwrap();
        b.mirror.load().await.unwrap();
        b.delete("sandbox", &sandbox.id).await.unwrap();
        a.mirror.load().await.unwrap();
        assert!(a.put(&row(&on_a, true)).await.is_err(), "a removed sandbox must stay so");

        // No watch runs here, so each node's view of the other's write is out of date.
        let template = |json: &str| {
            [Row {
                kind: "template",
                id: "s".into(),
                owner: "team".into(),
                json: json.into(),
                was_local: false,
            }]
        };
        a.put(&template("1")).await.unwrap();
        b.put(&template("2")).await.unwrap();
        assert_eq!(b.all("template").unwrap(), ["2"]);
        a.delete("template", "s").await.unwrap();
        assert_eq!(b.modified_now(&record_key("template", "s")).await.unwrap(), 0);
    }
}
