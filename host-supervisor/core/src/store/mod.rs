//! Records. Each is a JSON document under its kind and id, on this host or in a cluster's etcd.
//!
//! Every write counts against its owner's rate. [`Store::put`] is for what a key asks for, and is refused by that
//! rate, by the quota for records, and by a record's size. [`Store::put_always`] is for what has happened already, or
//! must stay possible, such as a pause.

mod backend;
mod reloads;
mod sizes;
mod sqlite;
pub mod suite;

use std::sync::{Arc, Mutex};

use airlock_common::OPERATOR;
use airlock_common::config::Config;
use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;
use airlock_common::locks::lock;
use airlock_common::units::{self, MIB};

pub use self::backend::{Record, RecordStore, Row};
pub(crate) use self::reloads::Reloads;
use self::sizes::Sizes;
pub use self::sqlite::Sqlite;
use crate::account::{Allocation, Ledger, Meter, Requests, Resource};
use crate::records::SandboxRecord;

/// A request's body can't reach this, even with all the variables that a process can have.
const MAX_RECORD_BYTES: u64 = 4 * MIB;
/// etcd takes 1.5 MiB in a request, and a sandbox's record grows when it is paused or lost.
const MAX_SHARED_RECORD_BYTES: u64 = 1472 << 10;

pub struct Store {
    home: Home,
    local: Sqlite,
    shared: Option<Arc<dyn RecordStore>>,
    /// These leave out the local copies of shared records.
    sizes: Mutex<Sizes>,
    ledger: Ledger,
    requests: Requests,
}

impl Meter for Store {
    fn measure(&self, owner: &str, resource: Resource) -> u64 {
        if resource != Resource::Records {
            return 0;
        }
        let local = lock(&self.sizes).bytes_of(owner);
        local + self.shared.as_ref().map_or(0, |shared| shared.bytes_of(owner))
    }
}

impl Store {
    pub fn open(home: &Home) -> Result<Self> {
        let local = Sqlite::open(home)?;
        Ok(Self {
            home: home.clone(),
            sizes: local.sizes()?.into(),
            local,
            shared: None,
            ledger: Ledger::default(),
            requests: Requests::new(home.clone()),
        })
    }

    pub(crate) fn with_shared(self, shared: Option<Arc<dyn RecordStore>>) -> Self {
        if shared.is_some() {
            // Recovery reads these next, and reports an error.
            for copy in self.all::<SandboxRecord>().iter().flatten().filter(|record| record.is_shared()) {
                lock(&self.sizes).remove(SandboxRecord::KIND, copy.key());
            }
        }
        Self { shared, ..self }
    }

    /// The store's writes are checked against this, once the store is one of its meters.
    pub(crate) fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub(crate) fn requests(&self) -> &Requests {
        &self.requests
    }

    /// The record then survives the supervisor's death. To survive the host's, it needs [`Self::sync`] too.
    pub(crate) async fn put<R: Record>(&self, record: &R) -> Result<()> {
        self.put_all(&[record]).await
    }

    /// Stores all of the records, or none. They must have one owner.
    ///
    /// Like `delete`, it may write to two stores, so the caller must not be cancelled during it.
    pub(crate) async fn put_all<R: Record>(&self, records: &[&R]) -> Result<()> {
        let Some(&first) = records.first() else { return Ok(()) };
        let rows = self.rows(records)?;
        let _room = self.reserve_rows(&rows, self.shared_store_of(first))?;
        self.write(&rows, self.shared_store_of(first), R::HAS_NODE).await
    }

    /// As [`Self::put_all`], but no limit refuses it.
    pub(crate) async fn put_always<R: Record>(&self, records: &[&R]) -> Result<()> {
        let Some(&first) = records.first() else { return Ok(()) };
        self.write(&self.rows(records)?, self.shared_store_of(first), R::HAS_NODE).await
    }

    /// Makes the checks of [`Self::put`], and holds room for the record's growth.
    pub(crate) fn reserve<R: Record>(&self, record: &R) -> Result<Option<Allocation>> {
        self.reserve_rows(&[self.row(record)?], self.shared_store_of(record))
    }

    pub(crate) fn check_write_rate(&self, owner: &str) -> Result<()> {
        if owner == OPERATOR { Ok(()) } else { self.requests.of(owner).check_write_rate() }
    }

    fn reserve_rows(&self, rows: &[Row], shared: Option<&dyn RecordStore>) -> Result<Option<Allocation>> {
        let Some(Row { owner, .. }) = rows.first().filter(|row| row.owner != OPERATOR) else {
            return Ok(None);
        };
        self.check_write_rate(owner)?;
        let max = if shared.is_some() { MAX_SHARED_RECORD_BYTES } else { MAX_RECORD_BYTES };
        let mut growth = 0;
        for Row { kind, id, json, .. } in rows {
            let local = lock(&self.sizes).size(kind, id);
            let before = local + shared.map_or(0, |shared| shared.size(kind, id));
            let after = json.len() as u64;
            if after > max.max(before) {
                let [size, max] = [after, max].map(units::size);
                return Err(error!(
                    Invalid,
                    "the {kind}'s record would take {size}, and the most is {max}; give less metadata, fewer \
                     variables or fewer rules"
                ));
            }
            growth += after.saturating_sub(before);
        }
        // The file's errors are the operator's to see, and its next create shows them.
        let config = Config::load(&self.home).unwrap_or_default();
        self.ledger.reserve(&config, owner, Resource::Records, growth).map(Some)
    }

    async fn write(&self, rows: &[Row], shared: Option<&dyn RecordStore>, has_node: bool) -> Result<()> {
        if let Some(Row { owner, .. }) = rows.first().filter(|row| row.owner != OPERATOR) {
            self.requests.of(owner).count_written(rows.iter().map(|row| row.json.len() as u64).sum());
        }
        let Some(shared) = shared else { return self.write_local(rows, false).await };
        if has_node && !rows[0].was_local {
            return self.put_new(shared, rows).await;
        }
        shared.put(rows).await?;
        if has_node {
            return self.write_local(rows, true).await;
        }
        // Any local copy dates from before this node joined the cluster.
        for row in rows {
            self.delete_row(row.kind, &row.id).await?;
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

    async fn write_local(&self, rows: &[Row], are_copies: bool) -> Result<()> {
        self.local.put(rows).await?;
        let mut sizes = lock(&self.sizes);
        for Row { kind, id, owner, json, .. } in rows {
            match are_copies {
                true => sizes.remove(kind, id),
                false => sizes.insert(kind, id, owner, json.len() as u64),
            }
        }
        Ok(())
    }

    async fn delete_row(&self, kind: &str, id: &str) -> Result<()> {
        self.local.delete(kind, id).await.map(|()| lock(&self.sizes).remove(kind, id))
    }

    fn rows<R: Record>(&self, records: &[&R]) -> Result<Vec<Row>> {
        records.iter().map(|record| self.row(*record)).collect()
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
        self.write_local(&[self.row(record)?], self.shared_store_of(record).is_some()).await
    }

    pub(crate) async fn delete_local<R: Record>(&self, record: &R) -> Result<()> {
        self.delete_row(R::KIND, record.key()).await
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
