//! The checkpoints that this host knows, and how long their files stay.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use airlock_common::error::{Context, Result};
use airlock_common::home::{Folder, Home};
use airlock_common::ids::{self, Named};
use airlock_common::locks::{KeyedLocks, lock};
use airlock_common::refusal::Refusal;
use airlock_common::task::{blocking, spawn_uncancellable};
use airlock_common::{OPERATOR, crash, files};
use tempfile::TempDir;
use tokio::task::block_in_place;

use crate::account::{Meter, Resource, Usage};
use crate::integrity;
use crate::layout::DISK_FILE;
use crate::records::SnapshotRecord;
use crate::remote::RemoteStorage;
use crate::store::{Reloads, Store};

/// While one of these is held, its files stay.
pub struct Snapshot {
    pub record: SnapshotRecord,
    pub folder: PathBuf,
    /// The snapshot has been removed, or was never to be kept.
    delete_on_drop: AtomicBool,
}

impl Drop for Snapshot {
    fn drop(&mut self) {
        if self.delete_on_drop.load(Relaxed) {
            files::discard(&self.folder);
        }
    }
}

impl Snapshot {
    /// Makes a snapshot that lasts only as long as a fork needs it, and so is neither synced nor recorded.
    pub(crate) fn temporary(record: SnapshotRecord, folder: TempDir) -> Result<Arc<Self>> {
        files::share_all(folder.path()).context("saving the snapshot")?;
        Ok(Arc::new(Self { record, folder: folder.keep(), delete_on_drop: AtomicBool::new(true) }))
    }

    /// The checkpoint that a sandbox made from this one descends from.
    pub fn as_parent(&self) -> Option<String> {
        if self.delete_on_drop.load(Relaxed) {
            self.record.parent.clone()
        } else {
            Some(self.record.id.clone())
        }
    }
}

impl Named for Snapshot {
    fn id(&self) -> &str {
        &self.record.id
    }

    /// Only the operator's names are looked up here, so no key can take one or pass for one.
    fn name(&self) -> &str {
        if self.record.owner == OPERATOR { &self.record.name } else { "" }
    }
}

#[derive(Default)]
struct Index {
    by_id: HashMap<String, Arc<Snapshot>>,
    by_owner: HashMap<String, Usage>,
}

impl Index {
    /// A snapshot that is there already stays as it is.
    fn insert(&mut self, snapshot: Arc<Snapshot>) {
        if let Entry::Vacant(entry) = self.by_id.entry(snapshot.id().into()) {
            let usage = self.by_owner.entry(snapshot.record.owner.clone()).or_default();
            usage[Resource::Snapshots] += 1;
            usage[Resource::Storage] += snapshot.record.bytes.unwrap_or(0);
            entry.insert(snapshot);
        }
    }

    /// Its files go with the last reference to it, which the caller should hold.
    fn remove(&mut self, id: &str) {
        let Some(snapshot) = self.by_id.remove(id) else { return };
        snapshot.delete_on_drop.store(true, Relaxed);
        let usage = self.by_owner.entry(snapshot.record.owner.clone()).or_default();
        usage[Resource::Snapshots] -= 1;
        usage[Resource::Storage] -= snapshot.record.bytes.unwrap_or(0);
    }
}

pub struct Snapshots {
    home: Home,
    store: Arc<Store>,
    storage: Option<Arc<dyn RemoteStorage>>,
    index: Mutex<Index>,
    /// Only a reload adds or removes a cluster's snapshot, so that none undoes a later change.
    reloads: Reloads,
    /// A name's lock is held from its check until its record is stored.
    names: KeyedLocks,
}

impl Meter for Snapshots {
    fn measure(&self, owner: &str, resource: Resource) -> u64 {
        self.index().by_owner.get(owner).map_or(0, |usage| usage[resource])
    }
}

impl Snapshots {
    /// Also removes the folders that no record names.
    pub(crate) fn load(
        home: &Home,
        store: Arc<Store>,
        storage: Option<Arc<dyn RemoteStorage>>,
    ) -> Result<Self> {
        let mut index = Index::default();
        for record in store.all::<SnapshotRecord>()? {
            index.insert(recorded(home, record));
        }
        for stray in home.ids(Folder::Snapshots).iter().filter(|id| !index.by_id.contains_key(*id)) {
            files::discard(&home.entry(Folder::Snapshots, stray));
        }
        Ok(Self {
            home: home.clone(),
            store,
            storage,
            index: Mutex::new(index),
            reloads: Reloads::default(),
            names: KeyedLocks::default(),
        })
    }

    /// Adds those that other nodes have made, whose files are not here yet, and drops those they have removed.
    pub(crate) fn reload(&self) -> Result<()> {
        self.reloads.run(|| {
            let shared =
                self.store.all::<SnapshotRecord>()?.into_iter().filter(|record| record.manifest.is_some());
            let mut records: HashMap<_, _> = shared.map(|record| (record.id.clone(), record)).collect();
            let is_shared = |snapshot: &&Arc<Snapshot>| snapshot.record.manifest.is_some();
            let known: Vec<_> = self.index().by_id.values().filter(is_shared).cloned().collect();
            for removed in known.iter().filter(|known| records.remove(known.id()).is_none()) {
                self.index().remove(removed.id());
            }
            for added in records.into_values().map(|record| recorded(&self.home, record)) {
                self.index().insert(added);
            }
            Ok(())
        })
    }

    /// Returns the folders of the snapshots that a bucket has too, and that nothing is using.
    pub(crate) fn idle_copies(&self) -> Vec<PathBuf> {
        let is_idle = |snapshot: &&Arc<Snapshot>| {
            snapshot.record.manifest.is_some() && Arc::strong_count(snapshot) == 1
        };
        self.index().by_id.values().filter(is_idle).map(|snapshot| snapshot.folder.clone()).collect()
    }

    fn index(&self) -> MutexGuard<'_, Index> {
        lock(&self.index)
    }

    /// The oldest comes first.
    pub fn list(&self) -> Vec<Arc<Snapshot>> {
        let mut all: Vec<_> = self.index().by_id.values().cloned().collect();
        all.sort_by_key(|snapshot| snapshot.record.created_ms);
        all
    }

    /// Returns a sandbox's automatic checkpoints, oldest first.
    pub(crate) fn automatic(&self, sandbox: &str) -> Vec<Arc<Snapshot>> {
        let is_its = |snapshot: &&Arc<Snapshot>| {
            snapshot.record.trigger.is_some() && snapshot.record.sandbox == sandbox
        };
        let mut found: Vec<_> = self.index().by_id.values().filter(is_its).cloned().collect();
        found.sort_by_key(|snapshot| snapshot.record.created_ms);
        found
    }

    pub fn find(&self, wanted: &str) -> Result<Arc<Snapshot>> {
        let found = ids::find(wanted, self.index().by_id.values())?.cloned();
        found.ok_or_else(|| Refusal::NoCheckpoint(wanted.into()).into_error())
    }

    pub fn check_name(&self, name: &str) -> Result<()> {
        if name.is_empty() {
            return Ok(());
        }
        if self.index().by_id.values().any(|snapshot| snapshot.name() == name) {
            return Err(Refusal::CheckpointNameTaken(name.into()).into_error());
        }
        ids::check_name(name)
    }

    /// Makes a finished folder a checkpoint. When this returns, it would survive a power cut.
    pub(crate) async fn commit(&self, record: SnapshotRecord, folder: TempDir) -> Result<Arc<Snapshot>> {
        let bytes = Some(files::size_on_disk(folder.path()));
        let snapshot = recorded(&self.home, SnapshotRecord { bytes, ..record });
        snapshot.delete_on_drop.store(true, Relaxed);
        block_in_place(|| files::commit(folder.path(), &snapshot.folder)).context("saving the snapshot")?;
        crash::point("checkpoint.committed");
        let name = match snapshot.name() {
            "" => None,
            name => Some(self.names.lock(name, || {}).await),
        };
        self.check_name(snapshot.name())?;
        self.store.put(&snapshot.record).await?;
        snapshot.delete_on_drop.store(false, Relaxed);
        let snapshot = if self.store.is_shared(&snapshot.record) {
            self.reload()?;
            // Another node may have removed it while the reply to the write was on its way.
            let indexed = self.index().by_id.get(snapshot.id()).cloned();
            snapshot.delete_on_drop.store(indexed.is_none(), Relaxed);
            indexed.unwrap_or(snapshot)
        } else {
            self.index().insert(snapshot.clone());
            snapshot
        };
        drop(name);
        self.store.sync()?;
        crash::point("checkpoint.recorded");
        Ok(snapshot)
    }

    /// The files go when the last user of them is done. Running VMs have links of their own.
    pub async fn remove(self: &Arc<Self>, snapshot: Arc<Snapshot>) -> Result<()> {
        let snapshots = self.clone();
        spawn_uncancellable(async move {
            snapshots.store.delete(&snapshot.record).await?;
            snapshots.store.sync()?;
            if snapshots.store.is_shared(&snapshot.record) {
                snapshots.reload()?;
            } else {
                snapshots.index().remove(snapshot.id());
            }
            block_in_place(|| drop(snapshot));
            Ok(())
        })
        .await
    }

    /// Reads all of a checkpoint and its image. Returns false if it has no checksums, and so passed by its sizes.
    pub async fn verify(&self, snapshot: Arc<Snapshot>) -> Result<bool> {
        self.fetch_files(&snapshot).await?;
        let home = self.home.clone();
        blocking(move || {
            let Snapshot { record, folder, .. } = &*snapshot;
            let verify = || {
                integrity::check_disk(&folder.join(DISK_FILE), record.setup.machine)?;
                if record.has_memory {
                    integrity::check_memory(folder, record.setup.machine)?;
                }
                integrity::verify_image(&home, &record.setup.image)?;
                integrity::verify_folder(folder)
            };
            verify().context(format_args!("checkpoint {}", record.id))
        })
        .await
    }

    /// In a cluster, a snapshot's files and its image may so far be only in the bucket.
    pub async fn fetch_files(&self, snapshot: &Snapshot) -> Result<()> {
        let Some(storage) = &self.storage else { return Ok(()) };
        if let Some(manifest) = &snapshot.record.manifest {
            storage.fetch_snapshot(&snapshot.record.owner, manifest, &snapshot.folder).await?;
        }
        storage.fetch_image(&snapshot.record.setup.image).await
    }
}

/// A record that states no size counts as what its files take, or as its memory if they aren't here.
fn recorded(home: &Home, mut record: SnapshotRecord) -> Arc<Snapshot> {
    let folder = home.entry(Folder::Snapshots, &record.id);
    record.bytes.get_or_insert_with(|| match files::size_on_disk(&folder) {
        0 => record.setup.machine.memory_bytes,
        bytes => bytes,
    });
    Arc::new(Snapshot { folder, record, delete_on_drop: AtomicBool::new(false) })
}
