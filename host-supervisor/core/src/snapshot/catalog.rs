//! The checkpoints that this host knows, and how long their files stay.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard};

use airlock_common::config::Config;
use airlock_common::error::{Context, Result, error};
use airlock_common::home::{Folder, Home};
use airlock_common::ids::{self, Named};
use airlock_common::locks::lock;
use airlock_common::refusal::Refusal;
use airlock_common::task::{blocking, spawn_uncancellable};
use airlock_common::{OPERATOR, crash, files};
use tempfile::TempDir;
use tokio::task::block_in_place;

use crate::account::RETRY_AFTER;
use crate::integrity;
use crate::layout::DISK_FILE;
use crate::records::SnapshotRecord;
use crate::remote::RemoteStorage;
use crate::store::Store;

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

pub struct Snapshots {
    home: Home,
    store: Arc<Store>,
    storage: Option<Arc<dyn RemoteStorage>>,
    by_id: Mutex<HashMap<String, Arc<Snapshot>>>,
    /// This is held from the check of a name until its record is stored. Readers never wait for it.
    writing: tokio::sync::Mutex<()>,
}

impl Snapshots {
    /// Also removes the folders that no record names.
    pub(crate) fn load(
        home: &Home,
        store: Arc<Store>,
        storage: Option<Arc<dyn RemoteStorage>>,
    ) -> Result<Self> {
        let records = store.all::<SnapshotRecord>()?.into_iter();
        let all: HashMap<_, _> = records.map(|record| (record.id.clone(), recorded(home, record))).collect();
        for stray in home.ids(Folder::Snapshots).iter().filter(|id| !all.contains_key(*id)) {
            files::discard(&home.entry(Folder::Snapshots, stray));
        }
        Ok(Self { home: home.clone(), store, storage, by_id: Mutex::new(all), writing: Default::default() })
    }

    /// Adds those that other nodes have made, whose files are not here yet, and drops those they have removed.
    pub(crate) async fn reload(&self) -> Result<()> {
        let _writing = self.writing.lock().await;
        block_in_place(|| self.sync_with_store())
    }

    fn sync_with_store(&self) -> Result<()> {
        let mut all = self.all();
        let records: HashMap<_, _> = self
            .store
            .all::<SnapshotRecord>()?
            .into_iter()
            .map(|record| (record.id.clone(), record))
            .collect();
        let removed =
            all.extract_if(|id, snapshot| snapshot.record.manifest.is_some() && !records.contains_key(id));
        removed.for_each(|(_, snapshot)| snapshot.delete_on_drop.store(true, Relaxed));
        for (id, record) in records.into_iter().filter(|(_, record)| record.manifest.is_some()) {
            all.entry(id).or_insert_with(|| recorded(&self.home, record));
        }
        Ok(())
    }

    /// Returns the folders of the snapshots that a bucket has too, and that nothing is using.
    pub(crate) fn idle_copies(&self) -> Vec<PathBuf> {
        let is_idle = |snapshot: &&Arc<Snapshot>| {
            snapshot.record.manifest.is_some() && Arc::strong_count(snapshot) == 1
        };
        self.all().values().filter(is_idle).map(|snapshot| snapshot.folder.clone()).collect()
    }

    fn all(&self) -> MutexGuard<'_, HashMap<String, Arc<Snapshot>>> {
        lock(&self.by_id)
    }

    /// The oldest comes first.
    pub fn list(&self) -> Vec<Arc<Snapshot>> {
        let mut all: Vec<_> = self.all().values().cloned().collect();
        all.sort_by_key(|snapshot| snapshot.record.created_ms);
        all
    }

    /// Returns a sandbox's automatic checkpoints, oldest first.
    pub(crate) fn automatic(&self, sandbox: &str) -> Vec<Arc<Snapshot>> {
        let is_its = |snapshot: &&Arc<Snapshot>| {
            snapshot.record.trigger.is_some() && snapshot.record.sandbox == sandbox
        };
        let mut found: Vec<_> = self.all().values().filter(is_its).cloned().collect();
        found.sort_by_key(|snapshot| snapshot.record.created_ms);
        found
    }

    pub fn find(&self, wanted: &str) -> Result<Arc<Snapshot>> {
        let found = ids::find(wanted, self.all().values())?.cloned();
        found.ok_or_else(|| Refusal::NoCheckpoint(wanted.into()).into_error())
    }

    pub fn check_name(&self, name: &str) -> Result<()> {
        if name.is_empty() {
            return Ok(());
        }
        if self.all().values().any(|snapshot| snapshot.name() == name) {
            return Err(Refusal::CheckpointNameTaken(name.into()).into_error());
        }
        ids::check_name(name)
    }

    pub(crate) fn check_quota(&self, config: &Config, owner: &str) -> Result<()> {
        let held = self.all().values().filter(|snapshot| snapshot.record.owner == owner).count() as u64;
        match config.quota_of(owner).snapshots {
            Some(max) if held >= max => {
                Err(error!(Exhausted, "this key's quota for snapshots is {max}; remove one")
                    .with_retry_after(RETRY_AFTER))
            }
            _ => Ok(()),
        }
    }

    /// Makes a finished folder a checkpoint. When this returns, it would survive a power cut.
    pub(crate) async fn commit(&self, record: SnapshotRecord, folder: TempDir) -> Result<Arc<Snapshot>> {
        let snapshot = recorded(&self.home, record);
        snapshot.delete_on_drop.store(true, Relaxed);
        block_in_place(|| files::commit(folder.path(), &snapshot.folder)).context("saving the snapshot")?;
        crash::point("checkpoint.committed");
        let writing = self.writing.lock().await;
        self.check_name(snapshot.name())?;
        self.store.put(&snapshot.record).await?;
        snapshot.delete_on_drop.store(false, Relaxed);
        self.all().insert(snapshot.id().into(), snapshot.clone());
        drop(writing);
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
            snapshots.all().remove(snapshot.id());
            snapshot.delete_on_drop.store(true, Relaxed);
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
            storage.fetch_snapshot(manifest, &snapshot.folder).await?;
        }
        storage.fetch_image(&snapshot.record.setup.image).await
    }
}

fn recorded(home: &Home, record: SnapshotRecord) -> Arc<Snapshot> {
    Arc::new(Snapshot {
        folder: home.entry(Folder::Snapshots, &record.id),
        record,
        delete_on_drop: AtomicBool::new(false),
    })
}
