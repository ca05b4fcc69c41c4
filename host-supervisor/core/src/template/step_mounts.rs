//! Lays a step's disk and mounts out on its VM's writable drive, and takes the caches back afterwards.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use airlock_common::error::{Context, Error, Result, error};
use airlock_common::progress::Progress;
use airlock_common::units::{self, GIB, MIB};
use airlock_common::{files, space};
use airlock_image::{CacheMount, MountKind, RunOptions, create_disk};
use airlock_protocol::guest::mount::{Cache, Kind, Ownership, Secret};
use airlock_protocol::guest::{BeginStep, Mount, Volume};

use super::cache_mounts::CacheMounts;

/// Each takes up to two of a drive's 255 partitions.
const MAX_MOUNTS: usize = 64;
const MAX_CACHE_BYTES: u64 = 1024 * GIB;
const USAGE_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The secrets that a step asks for and the build has, as it is to get them.
#[derive(Default)]
pub struct StepSecrets {
    pub files: Vec<Mount>,
    /// Each is `NAME=VALUE`.
    pub variables: Vec<Vec<u8>>,
    pub has_values: bool,
}

impl StepSecrets {
    pub fn find(options: &RunOptions, values: &BTreeMap<String, Vec<u8>>) -> Result<Self> {
        let mut found = Self::default();
        for secret in &options.secrets {
            let id = &secret.id;
            let value = values.get(id);
            if value.is_none() && secret.required {
                return Err(error!(
                    Invalid,
                    "the secret {id:?} is required; give it with --build-secret id={id},src=FILE"
                ));
            }
            found.has_values |= value.is_some();
            if let Some(name) = &secret.env {
                let value = value.map_or(&[][..], Vec::as_slice);
                if value.contains(&0) {
                    return Err(error!(
                        Invalid,
                        "the secret {id:?} holds a NUL byte, so it can be a file but no variable"
                    ));
                }
                found.variables.push([name.as_bytes(), b"=", value].concat());
            }
            if let Some((target, value)) = secret.target.clone().zip(value.cloned()) {
                let ownership = Some(Ownership { mode: secret.mode, uid: secret.uid, gid: secret.gid });
                let kind = Some(Kind::Secret(Secret { value, ownership }));
                found.files.push(Mount { target, read_only: true, kind });
            }
        }
        Ok(found)
    }
}

pub fn caches(options: &RunOptions) -> impl Iterator<Item = &CacheMount> {
    options.mounts.iter().filter_map(|mount| match &mount.kind {
        MountKind::Cache(cache) => Some(cache),
        _ => None,
    })
}

/// A cache's copy on the drive.
struct CacheCopy {
    id: String,
    mount: Cache,
    is_written: bool,
}

/// The writable drive as one step has it: the step's own ext4, and then a volume for each file system to mount.
pub struct StepDrive<'a> {
    file: File,
    store: &'a CacheMounts,
    volumes: Vec<Range<u64>>,
    mounts: Vec<Mount>,
    caches: BTreeMap<PathBuf, CacheCopy>,
}

impl<'a> StepDrive<'a> {
    /// Erases the drive at `path`, and fills it.
    pub fn write(path: &Path, disk_bytes: u64, options: &RunOptions, store: &'a CacheMounts) -> Result<Self> {
        if options.mounts.len() > MAX_MOUNTS {
            return Err(error!(Invalid, "a RUN may have at most {MAX_MOUNTS} mounts"));
        }
        let making = "making the step's disk";
        create_disk(path, disk_bytes).context(making)?;
        let file = File::options().read(true).write(true).open(path).context(making)?;
        let volumes = Vec::from_iter(std::iter::once(0..disk_bytes));
        let mut drive = Self { file, store, volumes, mounts: Vec::new(), caches: BTreeMap::new() };
        for mount in &options.mounts {
            let preparing = || format!("preparing the mount on {:?}", mount.target);
            let kind = match &mount.kind {
                MountKind::Bind(files) => Kind::Bind(drive.add_file(files.path()).context(preparing())?),
                MountKind::Tmpfs { bytes } => Kind::Tmpfs(*bytes),
                MountKind::Cache(cache) => {
                    let stored = store.path(cache);
                    let mut copy = match drive.caches.remove(&stored) {
                        Some(copy) => copy,
                        None => drive.add_cache(cache, path).context(preparing())?,
                    };
                    copy.is_written |= !mount.read_only;
                    Kind::Cache(drive.caches.entry(stored).or_insert(copy).mount)
                }
            };
            drive.mounts.push(Mount {
                target: mount.target.clone(),
                read_only: mount.read_only,
                kind: Some(kind),
            });
        }
        Ok(drive)
    }

    /// The drive must be at least this long.
    pub fn bytes(&self) -> u64 {
        self.volumes.last().map_or(0, |last| last.end)
    }

    pub fn set_len(&self, bytes: u64) -> Result<()> {
        self.file.set_len(bytes).context("making the step's disk")
    }

    pub fn request(&self, secret_files: Vec<Mount>, network: bool) -> BeginStep {
        let volume = |range: &Range<u64>| Volume { offset: range.start, bytes: range.end - range.start };
        let mounts = self.mounts.iter().cloned().chain(secret_files).collect();
        BeginStep { volumes: self.volumes.iter().map(volume).collect(), mounts, network }
    }

    /// Returns once the guest has written as much as its disk and one cache hold. Each cache has that room, but
    /// all of them together must not.
    pub async fn overfilled(&self) -> Error {
        let used = || self.file.metadata().map_or(0, |file| file.blocks() * 512);
        let room = self.volumes[0].end + self.cache_bytes();
        let limit = used() + room;
        while used() <= limit {
            tokio::time::sleep(USAGE_CHECK_INTERVAL).await;
        }
        error!(Invalid, "RUN wrote over {} to its disk and caches; give a larger --disk", units::size(room))
    }

    /// A cache has as much room as the step's disk, so that a low limit fails no step.
    fn cache_bytes(&self) -> u64 {
        self.store.limit.max(self.volumes[0].end).min(MAX_CACHE_BYTES) / MIB * MIB
    }

    pub fn has_caches_to_save(&self) -> bool {
        self.caches.values().any(|cache| cache.is_written)
    }

    /// The guest must have unmounted them. A build needs no cache, so it only hears of a failure.
    pub fn save_caches(&self, progress: &Progress) {
        for (path, CacheCopy { id, mount, .. }) in self.caches.iter().filter(|(_, cache)| cache.is_written) {
            match self.store.save(path, &self.file, self.volumes[mount.volume as usize].clone()) {
                Ok(true) => {}
                Ok(false) => progress.report(format!(
                    "  the cache {id:?} is dropped: it takes over the {} that builds.cache_mounts in config.toml allows",
                    units::size(self.store.limit),
                )),
                Err(error) => progress.report(format!("  the cache {id:?} stays as it was: {error}")),
            }
        }
    }

    /// A new cache is made beside the drive at `path`.
    fn add_cache(&mut self, cache: &CacheMount, path: &Path) -> io::Result<CacheCopy> {
        let volume = match self.store.open(&self.store.path(cache))? {
            Some(stored) => self.add(&stored)?,
            None => {
                let empty = path.with_file_name("empty-cache");
                create_disk(&empty, self.cache_bytes()).map_err(io::Error::other)?;
                self.add_file(&empty)?
            }
        };
        let seed = cache.seed.as_ref().map(|(_, files)| self.add_file(files.path())).transpose()?;
        let ownership = Some(Ownership { mode: cache.mode, uid: cache.uid, gid: cache.gid });
        Ok(CacheCopy { id: cache.id.clone(), mount: Cache { volume, seed, ownership }, is_written: false })
    }

    fn add_file(&mut self, image: &Path) -> io::Result<u32> {
        self.add(&File::open(image)?)
    }

    /// Copies a file system's image to a new volume, and returns that volume's index.
    fn add(&mut self, image: &File) -> io::Result<u32> {
        let start = self.bytes();
        let data = files::data_ranges(image)?;
        space::ensure_room(&self.file, files::total_len(&data))?;
        for range in data {
            files::copy_range(image, range.clone(), &self.file, start + range.start)?;
        }
        self.volumes.push(start..start + image.metadata()?.len().next_multiple_of(MIB));
        Ok(self.volumes.len() as u32 - 1)
    }
}
