//! The cluster's records. Each write is one transaction, which holds only while this node's lease does.

use std::collections::HashSet;
use std::sync::Mutex;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::SeqCst;

use airlock_common::error::{Result, error};
use airlock_common::fence::Fence;
use airlock_common::locks::lock;
use airlock_core::records::SandboxRecord;
use airlock_core::store::{Record, RecordStore, Row};
use async_trait::async_trait;

use super::etcd::{Action, Condition, Etcd};
use super::mirror::Mirror;

/// etcd takes 128 steps in a transaction. Only a wide fork has more.
const MAX_ROWS: usize = 100;

pub struct SharedRecords {
    pub mirror: Mirror,
    pub node: String,
    pub fence: Fence,
    /// This is zero while the node has no lease.
    pub(super) lease: AtomicI64,
    /// The uploads that are under way. A record may name one only while its pin stands.
    pub(super) uploads: Mutex<HashSet<String>>,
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
        let overtaken = || error!(Unavailable, "the cluster changed meanwhile; try again");
        self.try_write(conditions, actions).await?.then_some(()).ok_or_else(overtaken)
    }

    /// For a sandbox, returns the condition that this node still owns it.
    fn if_owned(&self, kind: &str, id: &str, must_exist: bool) -> Result<Option<Condition>> {
        let modified = match self.mirror.sandbox(id) {
            _ if kind != SandboxRecord::KIND => return Ok(None),
            Some((record, modified)) if record.node() == Some(&self.node) => modified,
            None if !must_exist => 0,
            _ => {
                return self
                    .fence
                    .check()
                    .and(Err(error!(Unavailable, "sandbox {id} is another node's now; try again")));
            }
        };
        Ok(Some(Condition::Modified(record_key(kind, id), modified)))
    }
}

#[async_trait]
impl RecordStore for SharedRecords {
    async fn put(&self, rows: &[Row]) -> Result<()> {
        for rows in rows.chunks(MAX_ROWS) {
            let owned =
                rows.iter().filter_map(|row| self.if_owned(row.kind, &row.id, row.was_local).transpose());
            let mut conditions = owned.collect::<Result<Vec<_>>>()?;
            let is_named = |upload: &&String| rows.iter().any(|row| row.json.contains(*upload));
            conditions.extend(
                lock(&self.uploads).iter().filter(is_named).map(|upload| Condition::Exists(pin_key(upload))),
            );
            let puts = rows
                .iter()
                .map(|row| Action::Put(record_key(row.kind, &row.id), row.json.clone(), 0))
                .collect();
            self.write(conditions, puts).await?;
        }
        Ok(())
    }

    async fn delete(&self, kind: &str, id: &str) -> Result<()> {
        let conditions = self.if_owned(kind, id, false)?.into_iter().collect();
        self.write(conditions, vec![Action::Delete(record_key(kind, id))]).await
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
        let owned_by = |node: &str, was_local| {
            let json = serde_json::to_string(&sandbox.clone().moved_to(node)).unwrap();
            [Row { kind: "sandbox", id: sandbox.id.clone(), owner: "team".into(), json, was_local }]
        };
        a.put(&owned_by("a", false)).await.unwrap();
        assert!(
            b.put(&owned_by("b", false)).await.is_err() && b.delete("sandbox", &sandbox.id).await.is_err()
        );
        a.put(&owned_by("b", true)).await.unwrap();
        assert!(a.put(&owned_by("a", true)).await.is_err());
        b.mirror.load().await.unwrap();
        b.delete("sandbox", &sandbox.id).await.unwrap();
        a.mirror.load().await.unwrap();
        assert!(a.put(&owned_by("a", true)).await.is_err(), "a removed sandbox must stay so");
    }
}
