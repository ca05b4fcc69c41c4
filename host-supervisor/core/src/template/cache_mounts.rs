//! Keeps an owner's `RUN --mount=type=cache` folders, each as the sparse image of an ext4 that only guests read.
//!
//! A step works on a copy, which replaces the file by a rename once the guest has unmounted it. So a file is never
//! half written, and may be removed at any time. Its modification time is its last use.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::io;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use airlock_common::config::Config;
use airlock_common::{files, space};
use airlock_image::CacheMount;
use sha2::{Digest, Sha256};
use tempfile::NamedTempFile;

use super::budget::Budget;
use super::cache::Cache;

const PREFIX: &str = "mount-";
/// `gc` removes a cache that has gone unused for this long.
const MAX_IDLE: Duration = Duration::from_hours(14 * 24);

pub struct CacheMounts {
    cache: Arc<Cache>,
    config: Config,
    /// All of the files together take at most this many bytes.
    pub limit: u64,
}

impl CacheMounts {
    pub fn new(cache: Arc<Cache>, config: Config) -> Self {
        Self { limit: config.builds.cache_mounts.0, cache, config }
    }

    pub fn path(&self, cache: &CacheMount) -> PathBuf {
        let seed = cache.seed.as_ref().map(|(digest, _)| digest);
        let key = serde_json::json!([cache.id, cache.mode, cache.uid, cache.gid, seed]);
        self.cache.folder.join(format!("{PREFIX}{}", hex::encode(Sha256::digest(key.to_string()))))
    }

    /// Opens a cache and marks it as used, unless there is none.
    pub fn open(&self, path: &Path) -> io::Result<Option<File>> {
        self.cache.touch(&name(path));
        match File::open(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            file => file.and_then(|file| file.set_modified(SystemTime::now()).map(|()| Some(file))),
        }
    }

    /// Keeps the bytes `volume` of `disk` as the cache at `path`. If they are over the limit, it removes the cache
    /// instead, and returns false.
    pub fn save(&self, path: &Path, disk: &File, volume: Range<u64>) -> io::Result<bool> {
        let data = files::data_ranges_within(disk, volume.clone(), self.limit)?;
        let bytes = files::total_len(&data);
        if bytes > self.limit {
            self.remove(path);
            return Ok(false);
        }
        let budget = Budget::new(self.cache.clone(), self.config.clone());
        budget.charge(bytes).map_err(io::Error::other)?;
        let copy = NamedTempFile::new_in(&self.cache.folder)?;
        space::ensure_room(copy.as_file(), bytes)?;
        copy.as_file().set_len(volume.end - volume.start)?;
        for range in data {
            files::copy_range(disk, range.clone(), copy.as_file(), range.start - volume.start)?;
        }
        // Nothing checks a cache when it is read, so a power cut must not leave half of one.
        copy.as_file().sync_data()?;
        copy.persist(budget.pin(&name(path)))?.set_modified(SystemTime::now())?;
        self.evict(path).map(|()| true)
    }

    pub fn remove(&self, path: &Path) {
        let _ = fs::remove_file(path);
        self.cache.touch(&name(path));
    }

    /// Removes the least recently used caches until the rest fit. `saved` counts as the newest.
    fn evict(&self, saved: &Path) -> io::Result<()> {
        let paths = fs::read_dir(&self.cache.folder)?.flatten().map(|entry| entry.path());
        let describe = |path: PathBuf| Some((path.metadata().ok()?, path));
        let mut caches: Vec<_> = paths.filter(|path| is_cache_mount(path)).filter_map(describe).collect();
        caches.sort_by_key(|(file, path)| (path != saved, Reverse(file.modified().ok())));
        let mut total = 0;
        for (file, path) in caches {
            total += file.blocks() * 512;
            if total > self.limit && path != saved {
                self.remove(&path);
            }
        }
        Ok(())
    }
}

fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into()
}

fn is_cache_mount(path: &Path) -> bool {
    name(path).starts_with(PREFIX)
}

/// Says whether the file is a cache mount that `gc` should keep.
pub fn is_fresh(path: &Path) -> bool {
    let used = || path.metadata().and_then(|file| file.modified());
    is_cache_mount(path) && used().is_ok_and(|used| used.elapsed().unwrap_or_default() < MAX_IDLE)
}

#[test]
fn the_least_recently_used_goes_first_and_one_too_large_is_dropped() {
    use std::os::unix::fs::FileExt;

    const UNIT: u64 = 256 << 10;
    let folder = tempfile::tempdir().unwrap();
    let home = airlock_common::home::Home::at(folder.path()).unwrap();
    let cache = super::cache::Caches::load(&home, &Default::default()).of("team");
    let folder = cache.folder.clone();
    fs::create_dir_all(&folder).unwrap();
    let config = toml::from_str("builds.cache_mounts = '640K'\nquota.team.storage = '256K'").unwrap();
    let tight = CacheMounts::new(cache.clone(), config);
    let caches = CacheMounts::new(cache, toml::from_str("builds.cache_mounts = '640K'").unwrap());
    let disk = tempfile::tempfile().unwrap();
    (0..4).for_each(|unit| disk.write_all_at(&[unit as u8 + 1; UNIT as usize], unit * UNIT).unwrap());
    let [a, b, c] = ["a", "b", "c"].map(|name| folder.join(format!("{PREFIX}{name}")));
    let layer = folder.join("blob-a");
    fs::write(&layer, vec![1; 4 * UNIT as usize]).unwrap();

    assert!(tight.save(&a, &disk, 0..2 * UNIT).unwrap_err().to_string().contains("quota for storage"));
    for path in [&a, &b] {
        assert!(caches.save(path, &disk, UNIT..2 * UNIT).unwrap());
    }
    caches.open(&a).unwrap().unwrap();
    caches.save(&c, &disk, 3 * UNIT..5 * UNIT).unwrap();
    assert_eq!([&a, &b, &c, &layer].map(|path| path.exists()), [true, false, true, true]);
    assert!(fs::read(&c).unwrap() == [[4; UNIT as usize], [0; UNIT as usize]].concat());

    assert!(!caches.save(&a, &disk, 0..3 * UNIT).unwrap());
    assert!(caches.open(&a).unwrap().is_none() && is_fresh(&c) && !is_fresh(&layer));
    File::open(&c).unwrap().set_modified(SystemTime::now() - MAX_IDLE).unwrap();
    assert!(!is_fresh(&c));
}
