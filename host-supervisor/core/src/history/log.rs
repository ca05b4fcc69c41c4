//! Queues drafts, stores them in batches, and serves readers.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use airlock_common::config::Config;
use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;
use airlock_common::locks::lock;
use airlock_common::{ids, units};
use rusqlite::ErrorCode;
use tokio::sync::{Notify, broadcast};

use super::entry::{Class, Entry, Subject};
use super::page::Page;
use super::redact::{self, Part, Values};
use super::table::Table;
use crate::account::{Meter, Resource};

const FILE: &str = "history.db";
const BATCH_INTERVAL: Duration = Duration::from_millis(250);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(3600);
/// These count for one sandbox and one class in one batch, and so limit a flood's rate.
const MAX_BATCH: u64 = 512;
const MAX_REQUESTED_BATCH: u64 = 4096;
/// Each entry counts as this much of its owner's storage.
const ENTRY_BYTES: u64 = 1024;
/// An owner's entries of one class take up to this fraction of its storage, within the two bounds below.
const STORAGE_DIVISOR: u64 = 64;
const MIN_PER_OWNER: u64 = 100;
const MAX_PER_OWNER: u64 = 50_000;
const FOLLOWER_QUEUE: usize = 4096;
/// A sandbox has left this host after an entry of one of these kinds.
const LAST_KINDS: [&str; 3] = ["removed", "moved", "evicted"];

/// Gives the names and values of an owner's secrets.
type SecretsOf = Box<dyn Fn(&str) -> Vec<(String, String)> + Send + Sync>;

/// An entry whose text may still hold values.
pub(super) struct Draft {
    pub unix_ms: u64,
    pub sandbox: Arc<Subject>,
    pub class: Class,
    pub kind: &'static str,
    pub parts: Vec<Part>,
    pub variables: Arc<Mutex<Values>>,
}

#[derive(Default)]
struct Queue {
    drafts: Vec<Draft>,
    /// How many drafts each sandbox has offered, those over the limit included.
    offered: HashMap<(String, Class), (Arc<Subject>, u64)>,
}

#[derive(Default)]
struct Stored {
    /// The database is opened at its first use.
    table: Option<Table>,
    /// Each follows one sandbox, or all.
    followers: Vec<(Option<String>, broadcast::Sender<Arc<Entry>>)>,
    is_failing: bool,
}

pub struct Reading {
    pub earlier: Vec<Entry>,
    /// It ends when the one sandbox that it follows is gone.
    pub later: Option<broadcast::Receiver<Arc<Entry>>>,
}

/// All of its methods but `push` wait for the disk.
pub struct History {
    home: Home,
    secrets_of: SecretsOf,
    queue: Mutex<Queue>,
    queued: Notify,
    stored: Mutex<Stored>,
    /// Each owner's number of entries, apart from the table so that a create never waits for it.
    counts: Mutex<HashMap<String, u64>>,
}

impl Meter for History {
    fn measure_on_node(&self, owner: &str, resource: Resource) -> u64 {
        self.measure(owner, resource)
    }

    fn measure(&self, owner: &str, resource: Resource) -> u64 {
        match resource {
            Resource::Storage => lock(&self.counts).get(owner).map_or(0, |count| count * ENTRY_BYTES),
            _ => 0,
        }
    }
}

/// A config that can't be read lowers no limit.
fn max_entries(config: Option<&Config>, owner: &str) -> u64 {
    let storage = config.and_then(|config| config.quota_of(owner).storage).map_or(u64::MAX, |bytes| bytes.0);
    (storage / STORAGE_DIVISOR / ENTRY_BYTES).clamp(MIN_PER_OWNER, MAX_PER_OWNER)
}

fn batch_limit(class: Class) -> u64 {
    if class == Class::Requested { MAX_REQUESTED_BATCH } else { MAX_BATCH }
}

impl History {
    pub(crate) fn new(home: Home, secrets_of: SecretsOf) -> Arc<Self> {
        Arc::new(Self {
            home,
            secrets_of,
            queue: Mutex::default(),
            queued: Notify::new(),
            stored: Mutex::default(),
            counts: Mutex::default(),
        })
    }

    pub(crate) async fn maintain(self: Arc<Self>) {
        let mut expiry = tokio::time::interval(EXPIRY_INTERVAL);
        loop {
            let step: fn(&Self) = tokio::select! {
                () = self.queued.notified() => Self::flush,
                _ = expiry.tick() => Self::expire,
            };
            tokio::time::sleep(BATCH_INTERVAL).await;
            let history = self.clone();
            let _ = tokio::task::spawn_blocking(move || step(&history)).await;
        }
    }

    pub(super) fn push(&self, draft: Draft) {
        let mut queue = lock(&self.queue);
        if queue.drafts.is_empty() {
            self.queued.notify_one();
        }
        let key = (draft.sandbox.id.clone(), draft.class);
        let (_, offered) = queue.offered.entry(key).or_insert_with(|| (draft.sandbox.clone(), 0));
        *offered += 1;
        if *offered <= batch_limit(draft.class) {
            queue.drafts.push(draft);
        }
    }

    pub(crate) fn flush(&self) {
        self.store_queue(&mut lock(&self.stored));
    }

    /// A config that can't be read removes nothing, since it may ask for longer than the default.
    fn expire(&self) {
        if let (Ok(config), true) = (Config::load(&self.home), self.path().exists()) {
            let oldest = units::now_ms().saturating_sub(units::millis(config.history.keep.0));
            let _ = self.with_table(&mut lock(&self.stored), |table| table.remove_before(oldest));
        }
    }

    /// Finds a sandbox among those that are `present`, and then among those that have entries. Of several that
    /// have had one name, the latest wins.
    pub(crate) fn find(&self, wanted: &str, mut present: Vec<Subject>) -> Result<Subject> {
        let stored = &mut *lock(&self.stored);
        self.store_queue(stored);
        let mut gone = self.with_table(stored, |table| table.subjects())?;
        gone.retain(|subject| present.iter().all(|other| other.id != subject.id));
        present.append(&mut gone);
        let found = ids::find(wanted, present.iter())?.cloned();
        found.ok_or_else(|| error!(NotFound, "no sandbox {wanted:?} is here, or in the history"))
    }

    /// Returns the entries of one sandbox, or of all.
    pub(crate) fn read(&self, sandbox: Option<&str>, follow: bool) -> Result<Reading> {
        self.expire();
        let stored = &mut *lock(&self.stored);
        self.store_queue(stored);
        let earlier = self.with_table(stored, |table| table.entries(sandbox))?;
        let is_over = sandbox.is_some() && earlier.iter().any(|entry| entry.kind == "removed");
        let later = (follow && !is_over).then(|| {
            let (sender, receiver) = broadcast::channel(FOLLOWER_QUEUE);
            stored.followers.push((sandbox.map(String::from), sender));
            receiver
        });
        Ok(Reading { earlier, later })
    }

    /// Returns `None` if there is no entry at all of that owner's sandbox.
    pub(crate) fn page(&self, owner: &str, sandbox: &str, mut page: Page) -> Result<Option<Vec<Entry>>> {
        // A follower never asks for a millisecond again, so the last one must be over before it is read.
        page.unix_ms = *page.unix_ms.start()..=units::now_ms().min(*page.unix_ms.end());
        std::thread::sleep(Duration::from_millis(1));
        let stored = &mut *lock(&self.stored);
        self.store_queue(stored);
        self.with_table(stored, |table| table.page(owner, sandbox, &page))
    }

    /// Returns only what has been stored, and so is quick.
    pub(super) fn entries_of(&self, sandbox: &str) -> Result<Vec<Entry>> {
        self.with_table(&mut lock(&self.stored), |table| table.entries(Some(sandbox)))
    }

    fn path(&self) -> PathBuf {
        self.home.path().join(FILE)
    }

    /// A damaged database is given up, so that a new history can begin.
    fn with_table<T>(
        &self,
        stored: &mut Stored,
        act: impl FnOnce(&mut Table) -> rusqlite::Result<T>,
    ) -> Result<T> {
        let opened = stored.table.take().map_or_else(|| Table::open(&self.path()), Ok);
        let outcome = opened.and_then(|table| act(stored.table.insert(table)));
        let code = outcome.as_ref().err().and_then(rusqlite::Error::sqlite_error_code);
        if matches!(code, Some(ErrorCode::DatabaseCorrupt | ErrorCode::NotADatabase)) {
            tracing::warn!("{FILE} is damaged, so the history begins again");
            stored.table = None;
            for suffix in ["", "-wal", "-shm"] {
                let _ = std::fs::remove_file(self.home.path().join(format!("{FILE}{suffix}")));
            }
        }
        *lock(&self.counts) = stored.table.as_ref().map(Table::counts).unwrap_or_default();
        outcome.context(format_args!("using {}", self.path().display()))
    }

    fn store_queue(&self, stored: &mut Stored) {
        let queue = std::mem::take(&mut *lock(&self.queue));
        let entries = self.finish(queue);
        if entries.is_empty() {
            return;
        }
        let config = Config::load(&self.home).ok();
        // A full disk costs entries, and stops nothing else.
        let outcome =
            self.with_table(stored, |table| table.add(&entries, |owner| max_entries(config.as_ref(), owner)));
        if let (false, Err(error)) = (std::mem::replace(&mut stored.is_failing, outcome.is_err()), outcome) {
            tracing::warn!("the history is losing entries: {error}");
        }
        for (_, entry) in entries {
            let entry = Arc::new(entry);
            stored.followers.retain(|(sandbox, sender)| match sandbox {
                Some(id) if *id != entry.sandbox.id => sender.receiver_count() > 0,
                Some(_) => sender.send(entry.clone()).is_ok() && !LAST_KINDS.contains(&entry.kind.as_str()),
                None => sender.send(entry.clone()).is_ok(),
            });
        }
    }

    fn finish(&self, Queue { drafts, offered }: Queue) -> Vec<(Class, Entry)> {
        let mut secrets = HashMap::new();
        let mut entries = Vec::new();
        for Draft { unix_ms, sandbox, class, kind, parts, variables } in drafts {
            let secrets = secrets.entry(sandbox.owner.clone()).or_insert_with(|| {
                let mut values = Values::default();
                for (name, value) in (self.secrets_of)(&sandbox.owner) {
                    values.insert(name.as_bytes(), value.as_bytes());
                }
                values
            });
            let detail = redact::detail(&parts, &lock(&variables), secrets);
            let from_guest = class == Class::Reported;
            let sandbox = Subject::clone(&sandbox);
            entries.push((class, Entry { unix_ms, sandbox, kind: kind.into(), detail, from_guest }));
        }
        for ((_, class), (sandbox, count)) in offered {
            if let lost @ 1.. = count.saturating_sub(batch_limit(class)) {
                let gap = Entry {
                    unix_ms: units::now_ms(),
                    sandbox: Subject::clone(&sandbox),
                    kind: "gap".into(),
                    detail: format!("{lost} entries came too fast to be kept"),
                    from_guest: false,
                };
                entries.push((class, gap));
            }
        }
        entries.sort_by_key(|(_, entry)| entry.unix_ms);
        entries
    }
}

#[test]
fn a_flood_leaves_a_gap_and_a_damaged_file_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let history = History::new(Home::at(folder.path()).unwrap(), Box::new(|_| Vec::new()));
    std::fs::write(history.path(), "no database".repeat(100)).unwrap();
    history.expire();
    let push = |class, kind| {
        let unix_ms = units::now_ms();
        let sandbox = Arc::default();
        history.push(Draft { unix_ms, sandbox, class, kind, parts: Vec::new(), variables: Arc::default() });
    };
    (0..MAX_BATCH + 7).for_each(|_| push(Class::Reported, "process"));
    push(Class::Requested, "paused");
    let entries = history.read(None, false).unwrap().earlier;
    let [paused, gap] = &entries[MAX_BATCH as usize..] else { panic!("{} entries", entries.len()) };
    assert_eq!((paused.kind.as_str(), gap.detail.as_str()), ("paused", "7 entries came too fast to be kept"));
}
