//! The entries in SQLite, and the limits on how many stay.

use std::collections::HashSet;
use std::path::Path;

use rusqlite::{Connection, Result, Row};

use super::entry::{Class, Entry, Subject};
use super::page::Page;

/// These two count each class apart.
const MAX_PER_SANDBOX: i64 = 5_000;
const MAX_IN_ALL: i64 = 50_000;
/// Counting all entries is slow, so the limit on them is applied after this many more.
const ENTRIES_PER_SWEEP: usize = 1_000;

const SCHEMA: &str = "
    PRAGMA auto_vacuum = FULL;
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    PRAGMA journal_size_limit = 4194304;
    PRAGMA cache_size = -512;
    CREATE TABLE IF NOT EXISTS entries (
        serial INTEGER PRIMARY KEY, sandbox TEXT, name TEXT, owner TEXT, unix_ms INTEGER, kind TEXT, detail TEXT,
        from_guest INTEGER, class INTEGER
    );
    CREATE INDEX IF NOT EXISTS by_sandbox ON entries (sandbox, class);
    CREATE INDEX IF NOT EXISTS by_owner ON entries (class, owner)";

const ENTRY_COLUMNS: &str = "sandbox, name, owner, unix_ms, kind, detail, from_guest";

/// The oldest entry that stays becomes a gap, so that a flood can't erase others unnoticed.
const MARK_CUT: &str = "
    UPDATE entries SET kind = 'gap', detail = 'older entries were removed to make room', from_guest = 0
    WHERE serial = (SELECT min(serial) FROM entries WHERE class = ? AND sandbox = ?)";

pub(super) struct Table {
    connection: Connection,
    added_since_sweep: usize,
}

impl Table {
    pub fn open(path: &Path) -> Result<Self> {
        let connection = Connection::open(path)?;
        connection.execute_batch(SCHEMA)?;
        // An earlier supervisor may have added some too.
        Ok(Self { connection, added_since_sweep: ENTRIES_PER_SWEEP })
    }

    pub fn add(&mut self, entries: &[(Class, Entry)]) -> Result<()> {
        let transaction = self.connection.transaction()?;
        for (class, Entry { unix_ms, sandbox: Subject { id, name, owner }, kind, detail, from_guest }) in
            entries
        {
            let row = (id, name, owner, *unix_ms as i64, kind, detail, from_guest, *class as i64);
            transaction
                .prepare_cached("INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)")?
                .execute(row)?;
        }
        let grown: HashSet<_> = entries.iter().map(|(class, entry)| (*class, &entry.sandbox.id)).collect();
        for (class, sandbox) in grown {
            if keep_newest(&transaction, class as i64, "sandbox", sandbox, MAX_PER_SANDBOX)? > 0 {
                transaction.prepare_cached(MARK_CUT)?.execute((class as i64, sandbox))?;
            }
        }
        self.added_since_sweep += entries.len();
        if self.added_since_sweep >= ENTRIES_PER_SWEEP {
            self.added_since_sweep = 0;
            for class in [Class::Requested, Class::Observed, Class::Reported, Class::Refused] {
                share_among_owners(&transaction, class as i64, MAX_IN_ALL)?;
            }
        }
        transaction.commit()
    }

    pub fn remove_before(&self, unix_ms: u64) -> Result<()> {
        self.connection.execute("DELETE FROM entries WHERE unix_ms < ?", [unix_ms as i64]).map(drop)
    }

    /// The sandbox with the newest entry comes first.
    pub fn subjects(&self) -> Result<Vec<Subject>> {
        let query = "SELECT sandbox, name, owner FROM entries
            WHERE serial IN (SELECT max(serial) FROM entries GROUP BY sandbox) ORDER BY serial DESC";
        self.connection.prepare(query)?.query_map([], subject)?.collect()
    }

    /// The oldest comes first.
    pub fn entries(&self, sandbox: Option<&str>) -> Result<Vec<Entry>> {
        let filter = if sandbox.is_some() { "sandbox = ?" } else { "? IS NULL" };
        let query = format!("SELECT {ENTRY_COLUMNS} FROM entries WHERE {filter} ORDER BY unix_ms, serial");
        self.connection.prepare(&query)?.query_map([sandbox], entry)?.collect()
    }

    /// Returns `None` if there is no entry at all of that owner's sandbox.
    pub fn page(&self, owner: &str, sandbox: &str, page: &Page) -> Result<Option<Vec<Entry>>> {
        let theirs = "FROM entries WHERE sandbox = ? AND owner = ?";
        if !self.connection.prepare_cached(&format!("SELECT 1 {theirs}"))?.exists((sandbox, owner))? {
            return Ok(None);
        }
        let order = if page.is_newest_first { "DESC" } else { "ASC" };
        let mut query = self.connection.prepare_cached(&format!(
            "SELECT {ENTRY_COLUMNS} {theirs} AND unix_ms BETWEEN ? AND ? ORDER BY unix_ms {order}, serial {order}"
        ))?;
        let [from, to] =
            [page.unix_ms.start(), page.unix_ms.end()].map(|&ms| i64::try_from(ms).unwrap_or(i64::MAX));
        let entries = query.query_map((sandbox, owner, from, to), entry)?;
        page.pick(entries).map(Some)
    }
}

fn entry(row: &Row) -> Result<Entry> {
    Ok(Entry {
        sandbox: subject(row)?,
        unix_ms: row.get::<_, i64>(3)? as u64,
        kind: row.get(4)?,
        detail: row.get(5)?,
        from_guest: row.get(6)?,
    })
}

fn subject(row: &Row) -> Result<Subject> {
    Ok(Subject { id: row.get(0)?, name: row.get(1)?, owner: row.get(2)? })
}

/// Returns how many were removed.
fn keep_newest(connection: &Connection, class: i64, column: &str, value: &str, count: i64) -> Result<usize> {
    let theirs = format!("FROM entries WHERE class = ?1 AND {column} = ?2");
    let delete = format!(
        "DELETE {theirs} AND serial <= (SELECT serial {theirs} ORDER BY serial DESC LIMIT 1 OFFSET ?3)"
    );
    connection.prepare_cached(&delete)?.execute((class, value, count))
}

/// The owners who have the most entries lose their oldest, so that a busy one can't push out another's.
fn share_among_owners(connection: &Connection, class: i64, mut room: i64) -> Result<()> {
    let counts: Vec<(String, i64)> = connection
        .prepare_cached("SELECT owner, count(*) FROM entries WHERE class = ? GROUP BY owner ORDER BY 2")?
        .query_map([class], |row| Ok((row.get(0)?, row.get(1)?)))?
        .collect::<Result<_>>()?;
    for (index, (owner, count)) in counts.iter().enumerate() {
        let share = room / (counts.len() - index) as i64;
        if *count > share {
            keep_newest(connection, class, "owner", owner, share)?;
        }
        room -= share.min(*count);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(table: &mut Table, class: Class, owner: &str, id: &str, times: std::ops::Range<u64>) {
        let sandbox = Subject { id: id.into(), owner: owner.into(), ..Subject::default() };
        let entry = |unix_ms| (class, Entry { unix_ms, sandbox: sandbox.clone(), ..Entry::default() });
        table.add(&times.map(entry).collect::<Vec<_>>()).unwrap();
    }

    fn times(table: &Table, id: &str) -> Vec<u64> {
        table.entries(Some(id)).unwrap().iter().map(|entry| entry.unix_ms).collect()
    }

    #[test]
    fn a_flood_pushes_out_only_its_own_class_and_its_own_owner() {
        let mut table = Table::open(Path::new(":memory:")).unwrap();
        add(&mut table, Class::Reported, "quiet", "q", 0..10);
        add(&mut table, Class::Requested, "busy", "0", 0..2);
        add(&mut table, Class::Reported, "busy", "0", 10..6_010);
        assert!(times(&table, "0").into_iter().eq((0..2).chain(1_010..6_010)));
        assert_eq!(table.entries(Some("0")).unwrap()[2].kind, "gap");

        (1..=10).for_each(|id| add(&mut table, Class::Reported, "busy", &id.to_string(), 10..5_010));
        assert_eq!(table.entries(None).unwrap().len() as i64, MAX_IN_ALL + 2);
        assert_eq!((times(&table, "0"), times(&table, "q").len()), (vec![0, 1], 10));

        table.remove_before(5).unwrap();
        assert_eq!((times(&table, "0"), times(&table, "q")), (vec![], vec![5, 6, 7, 8, 9]));
        assert_eq!(table.subjects().unwrap()[0].id, "10");
    }
}
