//! The layers, uploads and cache mounts that builds keep. They count as their owner's storage, and give way to
//! whatever else needs it.

use std::collections::{HashMap, HashSet};
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use airlock_common::files::PAGE;
use airlock_common::home::{Folder, Home};
use airlock_common::locks::lock;
use tokio::task::block_in_place;

use crate::account::{Ledger, Meter, Resource};

/// An empty file whose name is this and an image's id says that the image is charged to the cache's owner.
pub const IMAGE_MARKER: &str = "image-";
pub const UPLOAD_PREFIX: &str = "upload-";
const UPLOAD_IS_RECENT_FOR: Duration = Duration::from_secs(3600);
/// This bounds the index, which is in memory.
const MAX_FILES: usize = 100_000;

/// Each owner has a cache, since knowing a layer's digest must not be enough to get it.
pub fn cache_folder(home: &Home, owner: &str) -> PathBuf {
    home.entry(Folder::Cache, &hex::encode(owner))
}

/// Returns the owners that have a cache.
pub fn owners(home: &Home) -> impl Iterator<Item = String> {
    home.ids(Folder::Cache).into_iter().filter_map(|id| String::from_utf8(hex::decode(id).ok()?).ok())
}

/// Returns the names of the files in a cache's folder.
pub fn names(folder: &Path) -> impl Iterator<Item = String> {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|file| file.file_name().into_string().ok())
}

/// Every owner's cache.
pub struct Caches {
    home: Home,
    ledger: Ledger,
    by_owner: Mutex<HashMap<String, Arc<Cache>>>,
}

impl Caches {
    pub fn load(home: &Home, ledger: &Ledger) -> Arc<Self> {
        let caches =
            Arc::new(Self { home: home.clone(), ledger: ledger.clone(), by_owner: Mutex::default() });
        caches.rescan();
        caches
    }

    /// Reads the folders again. No build may be under way, since its budget holds what it has written.
    pub fn rescan(&self) {
        owners(&self.home).for_each(|owner| self.of(&owner).rescan());
    }

    pub fn of(&self, owner: &str) -> Arc<Cache> {
        let new = || {
            Arc::new(Cache {
                owner: owner.into(),
                folder: cache_folder(&self.home, owner),
                ledger: self.ledger.clone(),
                unfinished_bytes: AtomicU64::default(),
                bytes: AtomicU64::default(),
                index: Mutex::default(),
            })
        };
        lock(&self.by_owner).entry(owner.into()).or_insert_with(new).clone()
    }

    fn holding(&self, owner: &str, resource: Resource) -> Option<Arc<Cache>> {
        (resource == Resource::Storage).then(|| lock(&self.by_owner).get(owner).cloned())?
    }
}

impl Meter for Caches {
    fn measure(&self, owner: &str, resource: Resource) -> u64 {
        self.holding(owner, resource).map_or(0, |cache| cache.bytes.load(SeqCst))
    }

    fn measure_on_node(&self, owner: &str, resource: Resource) -> u64 {
        self.measure(owner, resource)
    }

    fn evictable(&self, owner: &str, resource: Resource) -> u64 {
        self.holding(owner, resource).map_or(0, |cache| cache.idle_bytes(Tier::Ordinary))
    }

    fn evict(&self, owner: &str, resource: Resource, amount: u64) {
        if let Some(cache) = self.holding(owner, resource) {
            // A full cache would otherwise be sorted again for each step of an upload.
            let amount = amount.max(cache.bytes.load(SeqCst) / 64);
            block_in_place(|| cache.evict(&mut lock(&cache.index), Some(Tier::Ordinary), amount, 0));
        }
    }
}

/// Evicts the uploads that a build may be about to need. It goes after all other meters, or else one of a build's
/// uploads could push out another, at every try, while something useless stays.
pub struct RecentUploads(pub Arc<Caches>);

impl Meter for RecentUploads {
    /// [`Caches`] counts them.
    fn measure(&self, _: &str, _: Resource) -> u64 {
        0
    }

    fn evictable(&self, owner: &str, resource: Resource) -> u64 {
        self.0.holding(owner, resource).map_or(0, |cache| cache.idle_bytes(Tier::RecentUpload))
    }

    fn evict(&self, owner: &str, resource: Resource, amount: u64) {
        if let Some(cache) = self.0.holding(owner, resource) {
            block_in_place(|| cache.evict(&mut lock(&cache.index), Some(Tier::RecentUpload), amount, 0));
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Tier {
    Ordinary,
    RecentUpload,
}

/// One owner's cache.
pub struct Cache {
    pub(super) owner: String,
    pub(super) folder: PathBuf,
    pub(super) ledger: Ledger,
    /// The sum of what the owner's budgets hold.
    pub(super) unfinished_bytes: AtomicU64,
    /// The sum of the index, apart from it so that a create never waits for an eviction.
    bytes: AtomicU64,
    index: Mutex<Index>,
}

#[derive(Default)]
struct Index {
    files: HashMap<String, CachedFile>,
    /// How many budgets need each name. Its file may not exist yet.
    pins: HashMap<String, usize>,
}

impl Index {
    /// Returns the files that aren't pinned, of one tier or of all.
    fn idle(&self, wanted: Option<Tier>) -> impl Iterator<Item = (&String, &CachedFile)> {
        let recent = SystemTime::now() - UPLOAD_IS_RECENT_FOR;
        self.files.iter().filter(move |(name, file)| {
            let is_recent_upload = name.starts_with(UPLOAD_PREFIX) && file.last_used > recent;
            let tier = if is_recent_upload { Tier::RecentUpload } else { Tier::Ordinary };
            wanted.is_none_or(|wanted| wanted == tier) && !self.pins.contains_key(*name)
        })
    }
}

struct CachedFile {
    bytes: u64,
    last_used: SystemTime,
}

impl CachedFile {
    fn new(file: &Metadata, last_used: SystemTime) -> Self {
        Self { bytes: (file.blocks() * 512).max(PAGE), last_used }
    }
}

impl Cache {
    /// Notes that a file has been used, changed or removed. Returns whether it exists.
    pub fn touch(&self, name: &str) -> bool {
        self.update(&mut lock(&self.index), name, Some(SystemTime::now()))
    }

    fn idle_bytes(&self, tier: Tier) -> u64 {
        block_in_place(|| lock(&self.index).idle(Some(tier)).map(|(_, file)| file.bytes).sum())
    }

    pub(super) fn is_pinned(&self, name: &str) -> bool {
        lock(&self.index).pins.contains_key(name)
    }

    pub(super) fn pin(&self, name: &str) {
        *lock(&self.index).pins.entry(name.into()).or_default() += 1;
    }

    /// The files count from now on, if they didn't before.
    pub(super) fn unpin(&self, names: HashSet<String>) {
        let index = &mut *lock(&self.index);
        for name in names {
            self.update(index, &name, Some(SystemTime::now()));
            if let Some(others @ 1..) = index.pins.remove(&name).map(|count| count - 1) {
                index.pins.insert(name, others);
            }
        }
        if index.files.len() > MAX_FILES {
            let count = index.files.len() - MAX_FILES * 9 / 10;
            self.evict(index, None, 0, count);
        }
    }

    fn rescan(&self) {
        let index = &mut *lock(&self.index);
        let found = names(&self.folder).filter(|name| !name.starts_with(IMAGE_MARKER));
        for name in found.chain(index.files.keys().cloned()).collect::<HashSet<_>>() {
            let last_used = index.files.get(&name).map(|file| file.last_used);
            self.update(index, &name, last_used);
        }
    }

    /// Without `last_used`, the file's own times tell. A download's modification time is its server's.
    fn update(&self, index: &mut Index, name: &str, last_used: Option<SystemTime>) -> bool {
        let found = self.folder.join(name).metadata().ok().map(|file| {
            let seconds = Duration::from_secs(file.atime().max(file.ctime()).max(0) as u64);
            CachedFile::new(&file, last_used.unwrap_or(SystemTime::UNIX_EPOCH + seconds))
        });
        let bytes = found.as_ref().map_or(0, |file| file.bytes);
        let old = match found {
            Some(file) => index.files.insert(name.into(), file),
            None => index.files.remove(name),
        };
        self.bytes.store(self.bytes.load(SeqCst) + bytes - old.map_or(0, |file| file.bytes), SeqCst);
        bytes > 0
    }

    /// Removes the least recently used files that aren't pinned, until both amounts have gone.
    fn evict(&self, index: &mut Index, tier: Option<Tier>, mut bytes: u64, count: usize) {
        let idle = index.idle(tier);
        let mut idle: Vec<_> = idle.map(|(name, file)| (file.last_used, name.clone(), file.bytes)).collect();
        idle.sort_unstable();
        for (removed, (last_used, name, size)) in idle.into_iter().enumerate() {
            if bytes == 0 && removed >= count {
                break;
            }
            let _ = fs::remove_file(self.folder.join(&name));
            if !self.update(index, &name, Some(last_used)) {
                bytes = bytes.saturating_sub(size);
            }
        }
    }
}
