//! The list of volumes: making and removing them, and checking what a sandbox may mount.

use std::path::Path;
use std::sync::{Arc, Mutex};
use std::{fs, io};

use airlock_common::config::Config;
use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;
use airlock_common::locks::{KeyedLocks, lock};
use airlock_common::refusal::Refusal;
use airlock_common::task::blocking;
use airlock_common::units::{self, MIB};
use airlock_common::{OPERATOR, ids};
use airlock_volume::{Source, Tree, folder};
use tokio::task::block_in_place;

use crate::account::{Ledger, Meter, Resource};
use crate::mounts::{Location, Mount, Mounted, VolumeRecord, Wanted, check_paths};
use crate::store::{Reloads, Store};

const MAX_NAME_BYTES: usize = 128;
const MIN_BYTES: u64 = MIB;
const MAX_BYTES: u64 = 1 << 50;

pub struct Volumes {
    home: Home,
    store: Arc<Store>,
    ledger: Ledger,
    /// This is the host's name in its cluster.
    node: Option<String>,
    /// The oldest comes first.
    records: Mutex<Vec<VolumeRecord>>,
    /// An owner's creates take turns, so that no name is given twice.
    creating: KeyedLocks,
    reloads: Reloads,
}

impl Meter for Volumes {
    fn measure(&self, owner: &str, resource: Resource) -> u64 {
        match resource {
            Resource::Storage => lock(&self.records)
                .iter()
                .filter(|volume| volume.owner == owner)
                .map(|volume| volume.bytes)
                .sum(),
            _ => 0,
        }
    }
}

/// These are E2B's rules.
fn check_name(name: &str) -> Result<()> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
    if (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_allowed) {
        return Ok(());
    }
    Err(error!(
        Invalid,
        "{name:?} can't be a volume's name: use up to {MAX_NAME_BYTES} letters, digits, '_' and '-'"
    ))
}

impl Volumes {
    pub(crate) fn load(home: &Home, store: Arc<Store>, node: Option<String>) -> Result<Arc<Self>> {
        let volumes = Arc::new(Self {
            home: home.clone(),
            ledger: store.ledger().clone(),
            store,
            node,
            records: Mutex::default(),
            creating: KeyedLocks::default(),
            reloads: Reloads::default(),
        });
        volumes.ledger.add_meter(&volumes);
        volumes.reload().map(|()| volumes)
    }

    pub(crate) fn reload(&self) -> Result<()> {
        self.reloads.run(|| {
            let mut records = self.store.all::<VolumeRecord>()?;
            records.sort_by(|a, b| (a.created_ms, &a.id).cmp(&(b.created_ms, &b.id)));
            *lock(&self.records) = records;
            Ok(())
        })
    }

    /// The oldest comes first.
    pub fn list(&self, wanted: impl Fn(&VolumeRecord) -> bool) -> Vec<VolumeRecord> {
        lock(&self.records).iter().filter(|volume| wanted(volume)).cloned().collect()
    }

    pub(crate) fn named(&self, owner: &str, name: &str) -> Result<VolumeRecord> {
        let found = self.list(|volume| volume.owner == owner && volume.name == name).into_iter().next();
        found.ok_or_else(|| Refusal::NoVolume(name.into()).into_error())
    }

    /// Finds the operator's volume by its name, or anyone's by its whole id.
    pub fn find(&self, wanted: &str) -> Result<VolumeRecord> {
        self.list(|volume| volume.id == wanted).pop().map_or_else(|| self.named(OPERATOR, wanted), Ok)
    }

    /// Returns `None` if this node lacks its files. It reads the disk.
    pub fn used_bytes(&self, volume: &VolumeRecord, config: &Config) -> Option<u64> {
        Tree::open(&volume.source(&self.home, config), true).ok()?.used_bytes()
    }

    /// It must run to its end, since it cleans up after a failure.
    pub async fn create(&self, owner: &str, name: &str, bytes: Option<u64>) -> Result<VolumeRecord> {
        check_name(name)?;
        let config = Config::load(&self.home)?;
        let bytes = bytes.unwrap_or(config.volumes.size.0);
        if !(MIN_BYTES..=MAX_BYTES).contains(&bytes) {
            let [given, min, max] = [bytes, MIN_BYTES, MAX_BYTES].map(units::size);
            return Err(error!(Invalid, "a volume can't have {given}; give a size from {min} to {max}"));
        }
        let _creating = self.creating.lock(owner, || {}).await;
        if self.named(owner, name).is_ok() {
            return Err(error!(Invalid, "a volume is named {name:?} already; choose another name"));
        }
        let _room = self.ledger.reserve(&config, owner, Resource::Storage, bytes)?;
        let location = match self.node.clone().filter(|_| owner != OPERATOR) {
            None => Location::Home,
            Some(_) if config.shared_volumes().is_some() => Location::Shared,
            Some(node) => Location::Node(node),
        };
        let created_ms = units::now_ms();
        let volume = VolumeRecord {
            id: ids::new(),
            owner: owner.into(),
            name: name.into(),
            created_ms,
            bytes,
            location,
        };
        let path = volume.folder(&self.home, &config);
        let own = self.home.volumes();
        let made = path.clone();
        blocking(move || match fs::create_dir_all(own).and_then(|()| folder::create(&made)) {
            Err(error) if error.kind() == io::ErrorKind::Unsupported => Err(error!(
                Refused,
                "the file system for volumes has no extended attributes; use ext4, XFS, btrfs or NFS 4.2"
            )),
            outcome => outcome.context("making the volume's folder"),
        })
        .await?;
        if let Err(error) = self.store.put(&volume).await {
            // A write to etcd that seemed to fail may have landed, so only `gc` can tell that the folder is not needed.
            let _ = block_in_place(|| folder::mark_for_removal(&path, true));
            return Err(error);
        }
        self.reload()?;
        self.store.sync().map(|()| volume)
    }

    /// Sandboxes that have it mounted get errors from then on. It must run to its end.
    pub async fn remove(&self, volume: &VolumeRecord) -> Result<()> {
        let path = volume.folder(&self.home, &Config::load(&self.home)?);
        // This fails on a full disk, or on another node, and neither may keep a volume from going.
        let _ = block_in_place(|| folder::mark_for_removal(&path, true));
        if let Err(error) = self.store.delete(volume).await {
            let _ = block_in_place(|| folder::mark_for_removal(&path, false));
            return Err(error);
        }
        self.reload()?;
        self.store.sync()?;
        airlock_common::crash::point("volume.unrecorded");
        blocking(move || match folder::remove(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            outcome => outcome.context("removing the volume's files, which `airlock gc` tries again"),
        })
        .await
    }

    /// Finishes the removals that were cut short, and corrects the others' counts. It reads the disk.
    pub(crate) fn collect_garbage(&self) -> Result<()> {
        let config = Config::load(&self.home)?;
        let own = self.home.volumes();
        for entry in [Some(&*own), config.shared_volumes()]
            .into_iter()
            .flatten()
            .flat_map(fs::read_dir)
            .flatten()
            .flatten()
        {
            match self.list(|volume| entry.file_name() == *volume.id).pop() {
                Some(volume) => {
                    _ = Tree::open(&volume.source(&self.home, &config), false)
                        .and_then(|tree| tree.count_again())
                }
                None if folder::is_marked_for_removal(&entry.path()) => {
                    folder::remove(&entry.path()).context("removing a volume's files")?
                }
                None => {}
            }
        }
        Ok(())
    }

    /// Checks that an owner may mount these, and that this host has them.
    pub(crate) fn resolve(
        &self,
        owner: &str,
        wanted: Vec<Mount<Wanted>>,
        config: &Config,
    ) -> Result<Vec<Mount>> {
        check_paths(&wanted)?;
        let resolve = |Mount { source, path, read_only }| {
            let source = match source {
                Wanted::Volume(name) => Mounted::Volume(self.named(owner, &name)?),
                Wanted::Folder(folder) if owner == OPERATOR => {
                    Mounted::Folder(block_in_place(|| self.host_folder(&folder))?)
                }
                Wanted::Folder(_) => {
                    return Err(error!(Invalid, "only the operator may mount a folder of the host"));
                }
            };
            Ok(Mount { source, path, read_only })
        };
        let mounts = wanted.into_iter().map(resolve).collect::<Result<Vec<_>>>()?;
        self.check_here(&mounts, config).map(|()| mounts)
    }

    /// Fails unless this host has the files of each volume that still exists.
    pub(crate) fn check_here(&self, mounts: &[Mount], config: &Config) -> Result<()> {
        let is_missing = |volume: &&VolumeRecord| {
            self.find(&volume.id).is_ok() && block_in_place(|| self.used_bytes(volume, config).is_none())
        };
        match mounts.iter().filter_map(Mount::volume).find(is_missing) {
            Some(VolumeRecord { name, location: Location::Node(node), .. })
                if Some(node) != self.node.as_ref() =>
            {
                Err(error!(
                    Refused,
                    "volume {name} is only on node {node}, which is down, full or drained, or lacks the sandbox's other volumes"
                ))
            }
            Some(volume) => Err(error!(
                Refused,
                "the files of volume {} are missing; is their file system mounted?", volume.name
            )),
            None => Ok(()),
        }
    }

    /// Returns the folder's path without links.
    fn host_folder(&self, folder: &Path) -> Result<String> {
        let shown = folder.display();
        let real = folder
            .canonicalize()
            .map_err(|_| error!(Invalid, "the host has no folder {shown}; make it first"))?;
        if !real.is_dir() {
            return Err(error!(Invalid, "{shown} is a file; mount its folder, or copy it with `airlock cp`"));
        }
        let home = self.home.path().canonicalize().context("finding AIRLOCK_HOME")?;
        if home.starts_with(&real) || real.starts_with(&home) {
            return Err(error!(
                Invalid,
                "{shown} would show the guest AIRLOCK_HOME, which has the secrets; mount a narrower folder"
            ));
        }
        Tree::open(&Source::HostFolder(real.clone()), true)
            .map_err(io::Error::from)
            .context(format_args!("opening {shown}"))?;
        real.into_os_string()
            .into_string()
            .map_err(|_| error!(Invalid, "the path {shown} is not UTF-8; rename it"))
    }
}
