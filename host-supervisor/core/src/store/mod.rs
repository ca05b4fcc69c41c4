//! Records. Each is a JSON document under its kind and id, on this host or in a cluster's etcd.

mod backend;
mod reloads;
mod sqlite;
pub mod suite;

use std::sync::Arc;

use airlock_common::error::{Context, Result};
use airlock_common::home::Home;

pub use self::backend::{Record, RecordStore, Row};
pub(crate) use self::reloads::Reloads;
use self::sqlite::Sqlite;

pub struct Store {
    local: Sqlite,
    shared: Option<Arc<dyn RecordStore>>,
}

impl Store {
    pub fn open(home: &Home) -> Result<Self> {
        Ok(Self { local: Sqlite::open(home)?, shared: None })
    }

    pub(crate) fn with_shared(self, shared: Option<Arc<dyn RecordStore>>) -> Self {
        Self { shared, ..self }
    }

    /// The record then survives the supervisor's death. To survive the host's, it needs [`Self::sync`] too.
    pub(crate) async fn put<R: Record>(&self, record: &R) -> Result<()> {
        self.put_all(&[record]).await
    }

    /// Stores all of the records, or none. They must have one owner.
    ///
    /// Like `delete`, it may write to two stores, so the caller must not be cancelled during it.
    pub(crate) async fn put_all<R: Record>(&self, records: &[&R]) -> Result<()> {
        let rows = records.iter().map(|record| self.row(*record)).collect::<Result<Vec<_>>>()?;
        let Some(shared) = records.first().and_then(|first| self.shared_store_of(*first)) else {
            return self.local.put(&rows).await;
        };
        if R::HAS_NODE && !rows[0].was_local {
            return self.put_new(shared, &rows).await;
        }
        shared.put(&rows).await?;
        if R::HAS_NODE {
            return self.local.put(&rows).await;
        }
        // Any local copy dates from before this node joined the cluster.
        for row in &rows {
            self.local.delete(row.kind, &row.id).await?;
        }
        Ok(())
    }

    /// Whether other nodes may change the record too.
    pub(crate) fn is_shared(&self, record: &impl Record) -> bool {
        self.shared_store_of(record).is_some()
    }

    /// The local copies come first. Another node may answer a create from the shared record alone, so a crash
    /// must not leave that without its sandbox. A copy that the cluster lacks is evicted.
    async fn put_new(&self, shared: &dyn RecordStore, rows: &[Row]) -> Result<()> {
        self.local.put(rows).await?;
        let outcome = shared.put(rows).await;
        for row in rows.iter().filter(|_| outcome.is_err()) {
            let _ = self.local.delete(row.kind, &row.id).await;
        }
        outcome
    }

    fn shared_store_of(&self, record: &impl Record) -> Option<&dyn RecordStore> {
        self.shared.as_deref().filter(|_| record.is_shared())
    }

    fn row<R: Record>(&self, record: &R) -> Result<Row> {
        Ok(Row {
            kind: R::KIND,
            id: record.key().into(),
            owner: record.owner().into(),
            json: serde_json::to_string(record).context(format_args!("saving the {}'s record", R::KIND))?,
            was_local: R::HAS_NODE && record.is_shared() && self.local.has(R::KIND, record.key())?,
        })
    }

    pub(crate) async fn delete<R: Record>(&self, record: &R) -> Result<()> {
        if let Some(shared) = self.shared_store_of(record) {
            shared.delete(R::KIND, record.key()).await?;
        }
        self.delete_local(record).await
    }

    /// Stores a record on this host alone, as the cluster has it already.
    pub(crate) async fn put_local<R: Record>(&self, record: &R) -> Result<()> {
        self.local.put(&[self.row(record)?]).await
    }

    pub(crate) async fn delete_local<R: Record>(&self, record: &R) -> Result<()> {
        self.local.delete(R::KIND, record.key()).await
    }

    /// Of a kind that nodes own, this returns only this node's.
    pub(crate) fn all<R: Record>(&self) -> Result<Vec<R>> {
        let mut documents = self.local.all(R::KIND)?;
        if let Some(shared) = self.shared.as_ref().filter(|_| !R::HAS_NODE) {
            documents.extend(shared.all(R::KIND)?);
        }
        let records: Result<_, _> = documents.iter().map(|json| serde_json::from_str(json)).collect();
        records.context(format_args!("reading the {} records", R::KIND))
    }

    /// Makes all changes so far durable.
    pub(crate) fn sync(&self) -> Result<()> {
        tokio::task::block_in_place(|| self.local.sync())
    }
}
