//! The boot snapshots on this host: who is charged for each, and which go when an owner needs room.
//!
//! A snapshot counts as storage of the owner whose create or build made it, whoever uses it later. Any of them can be
//! made again, so an owner's least recently used ones are evicted before a request of its own is refused. VMs have
//! links of their own to what they need.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use airlock_common::home::{Folder, Home};
use airlock_common::locks::lock;
use airlock_common::{OPERATOR, files, ids};
use airlock_vmm::Machine;
use serde::{Deserialize, Serialize};
use tokio::task::block_in_place;

use crate::account::{Meter, Resource};

/// These two are for each owner of keys: its snapshots, and those among them of one template.
const MAX_SNAPSHOTS: usize = 1024;
const MAX_SIZES: usize = 16;
/// This file's time is that of the snapshot's last use.
const NOTE_FILE: &str = "note";
/// A create must be quick, so it rarely writes that time.
const TOUCH_INTERVAL: Duration = Duration::from_secs(600);

/// What a snapshot's folder says of its origin. One that has no note is the operator's.
#[derive(Serialize, Deserialize)]
pub struct Note {
    pub owner: String,
    /// All sizes of a template have the same subject.
    pub subject: String,
    pub machine: Machine,
}

impl Note {
    pub fn read(folder: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(folder.join(NOTE_FILE)).ok()?).ok()
    }

    pub fn write(&self, folder: &Path) -> io::Result<()> {
        fs::write(folder.join(NOTE_FILE), serde_json::to_vec(self)?)
    }
}

/// While one of these is held, it is not evicted.
pub struct BootSnapshot {
    pub folder: PathBuf,
}

struct Entry {
    snapshot: Arc<BootSnapshot>,
    owner: String,
    subject: String,
    bytes: u64,
    used: SystemTime,
    touched: SystemTime,
}

impl Entry {
    fn read(folder: &Path) -> Self {
        let (owner, subject) =
            Note::read(folder).map_or((OPERATOR.into(), String::new()), |note| (note.owner, note.subject));
        let touched = folder.join(NOTE_FILE).metadata().and_then(|file| file.modified());
        let touched = touched.unwrap_or(SystemTime::UNIX_EPOCH);
        let snapshot = Arc::new(BootSnapshot { folder: folder.into() });
        Self { snapshot, owner, subject, bytes: files::size_on_disk(folder), used: touched, touched }
    }
}

type Entries = HashMap<PathBuf, Entry>;

pub struct BootCache {
    home: Home,
    entries: Mutex<Entries>,
}

impl BootCache {
    pub fn load(home: Home) -> Self {
        let folders = home.ids(Folder::Boots).into_iter().map(|id| home.entry(Folder::Boots, &id));
        let entries = folders.map(|folder| (folder.clone(), Entry::read(&folder))).collect();
        Self { home, entries: Mutex::new(entries) }
    }

    /// This counts as a use.
    pub fn get(&self, folder: &Path) -> Option<Arc<BootSnapshot>> {
        let mut entries = lock(&self.entries);
        let entry = entries.get_mut(folder)?;
        entry.used = SystemTime::now();
        if entry.used > entry.touched + TOUCH_INTERVAL {
            entry.touched = entry.used;
            let _ = File::open(folder.join(NOTE_FILE)).and_then(|file| file.set_modified(entry.used));
        }
        Some(entry.snapshot.clone())
    }

    /// Takes in a folder that is in place, and evicts what its owner then has too many of.
    pub fn add(&self, folder: &Path) -> Arc<BootSnapshot> {
        let entry = Entry { used: SystemTime::now(), ..Entry::read(folder) };
        let snapshot = entry.snapshot.clone();
        let owner = entry.owner.clone();
        let subject = entry.subject.clone();
        lock(&self.entries).insert(folder.into(), entry);
        if owner != OPERATOR {
            self.keep_at_most(MAX_SIZES, |entry| entry.owner == owner && entry.subject == subject);
            self.keep_at_most(MAX_SNAPSHOTS, |entry| entry.owner == owner);
        }
        snapshot
    }

    /// Removes a snapshot even if it is held. Returns whether its folder was there.
    pub fn remove(&self, folder: &Path) -> bool {
        self.discard(lock(&self.entries), &[folder.into()]) > 0
    }

    /// Forgets all others, whose folders the caller removes.
    pub fn retain(&self, folders: &HashSet<PathBuf>) {
        lock(&self.entries).retain(|folder, _| folders.contains(folder));
    }

    fn keep_at_most(&self, max: usize, counts: impl Fn(&Entry) -> bool) {
        let entries = lock(&self.entries);
        let excess = entries.values().filter(|entry| counts(entry)).count().saturating_sub(max);
        let idle = idle_by_age(&entries, counts).into_iter().take(excess);
        let victims: Vec<_> = idle.map(|entry| entry.snapshot.folder.clone()).collect();
        self.discard(entries, &victims);
    }

    /// Each folder leaves its place under the lock, so that no create finds it in between. Returns how many did.
    fn discard(&self, mut entries: MutexGuard<'_, Entries>, folders: &[PathBuf]) -> usize {
        let move_away = |folder: &PathBuf| {
            entries.remove(folder);
            let renamed = self.home.entry(Folder::Scratch, &ids::new());
            fs::rename(folder, &renamed).is_ok().then_some(renamed)
        };
        let renamed: Vec<_> = folders.iter().filter_map(move_away).collect();
        drop(entries);
        renamed.iter().for_each(|folder| block_in_place(|| files::discard(folder)));
        renamed.len()
    }
}

/// Lists those that nothing holds, with the least recently used first.
fn idle_by_age(entries: &Entries, wanted: impl Fn(&Entry) -> bool) -> Vec<&Entry> {
    let mut idle: Vec<_> =
        entries.values().filter(|entry| wanted(entry) && Arc::strong_count(&entry.snapshot) == 1).collect();
    idle.sort_by_key(|entry| entry.used);
    idle
}

impl Meter for BootCache {
    fn measure(&self, owner: &str, resource: Resource) -> u64 {
        if resource != Resource::Storage {
            return 0;
        }
        lock(&self.entries).values().filter(|entry| entry.owner == owner).map(|entry| entry.bytes).sum()
    }

    fn measure_on_node(&self, owner: &str, resource: Resource) -> u64 {
        self.measure(owner, resource)
    }

    fn evictable(&self, owner: &str, resource: Resource) -> u64 {
        let is_wanted = |entry: &Entry| resource == Resource::Storage && entry.owner == owner;
        idle_by_age(&lock(&self.entries), is_wanted).iter().map(|entry| entry.bytes).sum()
    }

    fn evict(&self, owner: &str, resource: Resource, amount: u64) {
        if resource != Resource::Storage {
            return;
        }
        let entries = lock(&self.entries);
        let mut victims = Vec::new();
        let mut freed = 0;
        for entry in idle_by_age(&entries, |entry| entry.owner == owner) {
            if freed < amount {
                freed += entry.bytes;
                victims.push(entry.snapshot.folder.clone());
            }
        }
        if freed >= amount {
            self.discard(entries, &victims);
        }
    }
}

#[test]
fn only_an_owners_own_idle_snapshots_are_evicted_and_the_stalest_first() {
    let root = tempfile::tempdir().unwrap();
    let home = Home::at(root.path()).unwrap();
    fs::create_dir_all(home.entry(Folder::Scratch, "")).unwrap();
    let folder = |name: &str| home.entry(Folder::Boots, name);
    let make = |name: &str, owner: &str| {
        fs::create_dir_all(folder(name)).unwrap();
        let machine = Machine::new(0, 0, 0).unwrap();
        Note { owner: owner.into(), subject: "app".into(), machine }.write(&folder(name)).unwrap();
        folder(name)
    };
    fs::create_dir_all(folder("released")).unwrap();
    make("other", "b");
    let cache = BootCache::load(home.clone());
    let held = cache.add(&make("held", "a"));
    for name in 1..MAX_SIZES {
        cache.add(&make(&name.to_string(), "a"));
    }
    cache.get(&folder("1")).unwrap();
    cache.add(&make("last", "a"));
    let exist = |names: [&str; 3]| names.map(|name| folder(name).exists());
    assert_eq!(exist(["1", "2", "3"]), [true, false, true]);

    let each = files::size_on_disk(&held.folder);
    let used = |cache: &BootCache| cache.measure("a", Resource::Storage);
    cache.evict("a", Resource::Storage, used(&cache));
    assert_eq!(used(&cache), each * MAX_SIZES as u64, "an eviction that could not help removes nothing");
    cache.evict("a", Resource::Storage, each + 1);
    assert_eq!(exist(["3", "4", "5"]), [false, false, true]);
    cache.evict("a", Resource::Storage, used(&cache) - each);
    assert_eq!(exist(["held", "other", "released"]), [true; 3]);
    let restarted = BootCache::load(home.clone());
    assert!(used(&restarted) == each && restarted.get(&folder("released")).is_some());
}
