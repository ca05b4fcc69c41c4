//! The entries in SQLite, and the limits on how many stay.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use rusqlite::{Connection, Result, Row};

use super::entry::{Class, Entry, Subject};
use super::page::Page;

/// This counts each class apart.
const MAX_PER_SANDBOX: i64 = 5_000;

/// How many entries each owner has of each class.
type Counts = HashMap<(String, i64), i64>;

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

const KEEP_NEWEST: &str = "
    DELETE FROM entries WHERE class = ?1 AND sandbox = ?2 AND serial <=
    (SELECT serial FROM entries WHERE class = ?1 AND sandbox = ?2 ORDER BY serial DESC LIMIT 1 OFFSET ?3)";

const REMOVE_OLDEST: &str = "
    DELETE FROM entries WHERE serial IN
    (SELECT serial FROM entries WHERE class = ? AND owner = ? ORDER BY serial LIMIT ?)";

pub(super) struct Table {
    connection: Connection,
    counts: Counts,
}

impl Table {
    pub fn open(path: &Path) -> Result<Self> {
        let connection = Connection::open(path)?;
        connection.execute_batch(SCHEMA)?;
        Ok(Self { counts: count(&connection)?, connection })
    }

    /// Returns how many entries each owner has.
    pub fn counts(&self) -> HashMap<String, u64> {
        let mut by_owner = HashMap::new();
        for ((owner, _), count) in &self.counts {
            *by_owner.entry(owner.clone()).or_default() += *count as u64;
        }
        by_owner
    }

    /// An owner who then has more of a class than `max_of` allows loses its own oldest, and no other owner any.
    pub fn add(&mut self, entries: &[(Class, Entry)], max_of: impl Fn(&str) -> u64) -> Result<()> {
        let transaction = self.connection.transaction()?;
        let mut changed = Counts::new();
        for (class, Entry { unix_ms, sandbox: Subject { id, name, owner }, kind, detail, from_guest }) in
            entries
        {
            let row = (id, name, owner, *unix_ms as i64, kind, detail, from_guest, *class as i64);
            transaction
                .prepare_cached("INSERT INTO entries VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?)")?
                .execute(row)?;
            *changed.entry((owner.clone(), *class as i64)).or_default() += 1;
        }
        let grown =
            entries.iter().map(|(class, entry)| (*class as i64, &entry.sandbox.id, &entry.sandbox.owner));
        for (class, sandbox, owner) in grown.collect::<HashSet<_>>() {
            let removed =
                transaction.prepare_cached(KEEP_NEWEST)?.execute((class, sandbox, MAX_PER_SANDBOX))?;
            if removed > 0 {
                transaction.prepare_cached(MARK_CUT)?.execute((class, sandbox))?;
                *changed.entry((owner.clone(), class)).or_default() -= removed as i64;
            }
        }
        for (key @ (owner, class), count) in &mut changed {
            *count += self.counts.get(key).unwrap_or(&0);
            if let excess @ 1.. = *count - max_of(owner) as i64 {
                *count -= transaction.prepare_cached(REMOVE_OLDEST)?.execute((class, owner, excess))? as i64;
            }
        }
        transaction.commit()?;
        self.counts.extend(changed);
        Ok(())
    }

    pub fn remove_before(&mut self, unix_ms: u64) -> Result<()> {
        if self.connection.execute("DELETE FROM entries WHERE unix_ms < ?", [unix_ms as i64])? > 0 {
            self.counts = count(&self.connection)?;
        }
        Ok(())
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

fn count(connection: &Connection) -> Result<Counts> {
    connection
        .prepare("SELECT owner, class, count(*) FROM entries GROUP BY class, owner")?
        .query_map([], |row| Ok(((row.get(0)?, row.get(1)?), row.get(2)?)))?
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(table: &mut Table, class: Class, owner: &str, id: &str, times: std::ops::Range<u64>) {
        let sandbox = Subject { id: id.into(), owner: owner.into(), ..Subject::default() };
        let entry = |unix_ms| (class, Entry { unix_ms, sandbox: sandbox.clone(), ..Entry::default() });
        table.add(&times.map(entry).collect::<Vec<_>>(), |_| 8_000).unwrap();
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

        add(&mut table, Class::Reported, "large", "l", 10..5_010);
        (1..=100).for_each(|id| add(&mut table, Class::Reported, "busy", &id.to_string(), 10..110));
        assert_eq!(["quiet", "large", "busy"].map(|owner| table.counts()[owner]), [10, 5_000, 8_002]);
        assert_eq!(table.counts, count(&table.connection).unwrap());
        assert_eq!((times(&table, "0"), times(&table, "q").len()), (vec![0, 1], 10));

        table.remove_before(5).unwrap();
        assert_eq!((times(&table, "0"), times(&table, "q")), (vec![], vec![5, 6, 7, 8, 9]));
        assert_eq!(table.subjects().unwrap()[0].id, "100");
        assert_eq!(table.counts()["quiet"], 5);
    }
}
