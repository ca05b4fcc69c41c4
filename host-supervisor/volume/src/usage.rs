//! Counts a volume's bytes against its size.
//!
//! The count is in a file beside the tree, and each change holds a lock on that file. So it is exact for all the
//! sandboxes and nodes that share the volume. Sizes count, and not blocks, which file systems change unasked.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::FileType;
use rustix::io::{Errno, Result};

use crate::attributes::Ownership;
use crate::listing::{is_folder, walk};
use crate::resolve::{Entry, Root, errno};

const FILE: &str = "usage";
/// Each name counts as this much, which bounds the inodes, and each size is rounded up to it.
pub const BLOCK: u64 = 4096;

/// The file holds the count and one of these states, each in eight bytes.
const SETTLED: u64 = 0;
/// Whoever takes the lock and finds this comes after a crash, and counts again.
const CHANGING: u64 = 1;
const REMOVED: u64 = 2;

pub fn rounded(size: u64) -> u64 {
    size.div_ceil(BLOCK).saturating_mul(BLOCK)
}

/// Returns what removing these entries would free, with what their folders take.
pub fn cost(entries: &[&Entry]) -> u64 {
    let own = entries.iter().filter_map(|entry| entry.inode().ok()).map(|inode| {
        let is_only_name = inode.stat.stx_nlink == 1 || inode.kind() == FileType::Directory;
        BLOCK + if is_only_name { rounded(inode.stat.stx_size) } else { 0 }
    });
    let mut seen = HashSet::new();
    let parents = entries.iter().filter(|entry| seen.insert(entry.parent.id()));
    own.sum::<u64>()
        + parents.flat_map(|entry| entry.parent.stat_now()).map(|stat| rounded(stat.stx_size)).sum::<u64>()
}

fn count(root: &Root) -> Result<u64> {
    let mut total = rounded(root.inode(b"")?.stat.stx_size);
    let mut linked = HashSet::new();
    walk(root, Ownership::Real, b"", usize::MAX, &mut |_, file| {
        let is_new = file.links == 1 || is_folder(&file) || linked.insert(file.id);
        total += BLOCK + if is_new { rounded(file.size) } else { 0 };
        Ok(())
    })?;
    Ok(total)
}

pub struct Usage {
    file: File,
    pub limit: u64,
}

impl Usage {
    pub fn create(folder: &Path) -> io::Result<()> {
        let usage = Self { file: File::create_new(folder.join(FILE))?, limit: 0 };
        usage.write(0, CHANGING)?;
        usage.file.sync_all()
    }

    pub fn open(folder: &Path, limit: u64) -> Result<Self> {
        Ok(Self {
            file: File::options().read(true).write(true).open(folder.join(FILE)).map_err(errno)?,
            limit,
        })
    }

    fn read(&self) -> Result<[u64; 2]> {
        let mut words = [[0; 8]; 2];
        self.file.read_exact_at(words.as_flattened_mut(), 0).map_err(errno)?;
        Ok(words.map(u64::from_le_bytes))
    }

    fn write(&self, used: u64, state: u64) -> Result<()> {
        self.file.write_all_at([used, state].map(u64::to_le_bytes).as_flattened(), 0).map_err(errno)
    }

    pub fn used(&self) -> Result<u64> {
        self.read().map(|[used, _]| used)
    }

    /// Waits for every other change to the volume.
    pub fn lock(&self, root: &Root) -> Result<Meter<'_>> {
        self.file.lock().map_err(errno)?;
        let mut meter = Meter { usage: Some(self), used: None };
        let [used, state] = self.read()?;
        if state == REMOVED {
            return Err(Errno::STALE);
        }
        self.write(used, CHANGING)?;
        meter.used = Some(used);
        if state != SETTLED {
            meter.count_again(root);
        }
        Ok(meter)
    }

    /// No change is made once this has returned.
    pub fn mark_removed(&self) -> Result<()> {
        self.file.lock().map_err(errno)?;
        let _unlocks = Meter { usage: Some(self), used: None };
        self.write(0, REMOVED)
    }
}

/// Holds the lock, and stores the count when it is dropped. The default has no limit.
#[derive(Default)]
pub struct Meter<'a> {
    usage: Option<&'a Usage>,
    used: Option<u64>,
}

impl Meter<'_> {
    pub fn check_room(&self, bytes: u64) -> Result<()> {
        match self.usage.zip(self.used) {
            Some((usage, used)) if used.saturating_add(bytes) > usage.limit => Err(Errno::NOSPC),
            _ => Ok(()),
        }
    }

    /// Does `change`, and counts the difference that it makes to `measure`, even if it fails halfway.
    pub fn track<T>(&mut self, measure: impl Fn() -> u64, change: impl FnOnce() -> T) -> T {
        let Some(used) = &mut self.used else { return change() };
        let before = measure();
        let outcome = change();
        *used = used.saturating_add(measure()).saturating_sub(before);
        outcome
    }

    /// The old count stays if a part of the tree is too deep to reach, since a guest could hide data there.
    pub fn count_again(&mut self, root: &Root) {
        self.used = self.used.map(|used| count(root).unwrap_or(used));
    }
}

impl Drop for Meter<'_> {
    fn drop(&mut self) {
        let Some(usage) = self.usage else { return };
        // After a failure, the next change counts again.
        let _ = self.used.map(|used| usage.write(used, SETTLED));
        let _ = usage.file.unlock();
    }
}
