//! Records in SQLite.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard};

use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;
use airlock_common::locks::lock;
use async_trait::async_trait;
use rusqlite::Connection;

use super::backend::{RecordStore, Row};
use super::sizes::Sizes;

/// The version of the whole home: the records, and the files that they name.
const FORMAT: u32 = 1;

pub struct Sqlite {
    connection: Mutex<Connection>,
    log: PathBuf,
}

impl Sqlite {
    pub fn open(home: &Home) -> Result<Self> {
        let path = home.database();
        let opening = format!("opening {}", path.display());
        let connection = Connection::open(&path).context(&opening)?;
        let format: u32 =
            connection.pragma_query_value(None, "user_version", |row| row.get(0)).context(&opening)?;
        if format > FORMAT {
            return Err(error!(
                Refused,
                "{} is in format {format}, from a newer Airlock; upgrade this one",
                path.display()
            ));
        }
        connection
            .execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL")
            .context(&opening)?;
        if format == 0 {
            let schema = format!(
                "BEGIN;
                 CREATE TABLE records (kind TEXT, id TEXT, owner TEXT NOT NULL, json TEXT NOT NULL, PRIMARY KEY (kind, id));
                 PRAGMA user_version = {FORMAT};
                 COMMIT"
            );
            connection.execute_batch(&schema).context(&opening)?;
        }
        Ok(Self { connection: Mutex::new(connection), log: home.path().join("airlock.db-wal") })
    }

    fn connection(&self) -> MutexGuard<'_, Connection> {
        lock(&self.connection)
    }

    pub fn has(&self, kind: &str, id: &str) -> Result<bool> {
        let connection = self.connection();
        let query = connection.prepare_cached("SELECT 1 FROM records WHERE kind = ? AND id = ?");
        query
            .and_then(|mut query| query.exists((kind, id)))
            .context(format_args!("reading the {kind} records"))
    }

    /// It reads no record's text.
    pub(super) fn sizes(&self) -> Result<Sizes> {
        let read = || -> rusqlite::Result<Sizes> {
            let connection = self.connection();
            let mut query = connection.prepare("SELECT kind, id, owner, octet_length(json) FROM records")?;
            let mut sizes = Sizes::default();
            for row in query.query_map([], |row| <(String, String, String, u32)>::try_from(row))? {
                let (kind, id, owner, bytes) = row?;
                sizes.insert(&kind, &id, &owner, bytes.into());
            }
            Ok(sizes)
        };
        read().context("measuring the records")
    }

    /// Makes the write-ahead log durable. It takes no lock, so creates don't wait for the disk.
    pub fn sync(&self) -> Result<()> {
        airlock_common::files::sync(&self.log).context("syncing the records")
    }
}

#[async_trait]
impl RecordStore for Sqlite {
    async fn put(&self, rows: &[Row]) -> Result<()> {
        let saving = "saving a record";
        let mut connection = self.connection();
        let transaction = connection.transaction().context(saving)?;
        for Row { kind, id, owner, json, .. } in rows {
            let statement = transaction.prepare_cached("REPLACE INTO records VALUES (?, ?, ?, ?)");
            statement.and_then(|mut statement| statement.execute((kind, id, owner, json))).context(saving)?;
        }
        transaction.commit().context(saving)
    }

    async fn delete(&self, kind: &str, id: &str) -> Result<()> {
        let deleted = self.connection().execute("DELETE FROM records WHERE kind = ? AND id = ?", (kind, id));
        deleted.map(drop).context(format_args!("deleting the {kind}'s record"))
    }

    fn all(&self, kind: &str) -> Result<Vec<String>> {
        let reading = format!("reading the {kind} records");
        let connection = self.connection();
        let mut query =
            connection.prepare_cached("SELECT json FROM records WHERE kind = ?").context(&reading)?;
        query.query_map([kind], |row| row.get(0)).and_then(Iterator::collect).context(&reading)
    }
}
