//! Free space on the host. The block store has only as much as the file system under it.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::OnceLock;

use rustix::fs::{fstatvfs, syncfs};
use rustix::io::Errno;

use crate::procfs;
use crate::units::MIB;

/// With less free space than this, guests are stopped.
pub const STALL_BELOW: u64 = 128 * MIB;
/// Airlock's own writes leave this much, so that none of them stops a guest.
const HEADROOM: u64 = STALL_BELOW + 32 * MIB;

struct Store {
    device: u64,
    image: File,
    /// This keeps the store from being unmounted while the process runs.
    _root: File,
}

static STORE: OnceLock<Store> = OnceLock::new();

/// Notes that the file system at `root` is kept in the sparse file `image`.
pub(crate) fn register_store(root: &Path, image: &Path) -> io::Result<()> {
    let root = File::open(root)?;
    let _ = STORE.set(Store { device: root.metadata()?.dev(), image: File::open(image)?, _root: root });
    Ok(())
}

fn store_of(file: &File) -> Option<&'static Store> {
    STORE.get().filter(|store| file.metadata().is_ok_and(|file| file.dev() == store.device))
}

/// Returns the bytes that can be written to the file system that `file` is on.
pub fn available(file: &File) -> io::Result<u64> {
    let free_on = |file: &File| {
        // Some file systems report no size at all.
        fstatvfs(file)
            .map(|fs| if fs.f_blocks == 0 { u64::MAX } else { fs.f_bavail.saturating_mul(fs.f_frsize) })
    };
    let under = store_of(file).map_or(Ok(u64::MAX), |store| free_on(&store.image))?;
    Ok(free_on(file)?.min(under))
}

/// Returns a bound on what has been written to the store, but has taken no space under it yet. Elsewhere a write
/// reserves its space at once, and this is zero.
pub fn unflushed(file: &File) -> u64 {
    store_of(file).map_or(0, |_| procfs::dirty_memory())
}

/// Refuses a write that would leave running guests too little.
pub fn ensure_room(beside: &File, bytes: u64) -> io::Result<()> {
    let needed = bytes.saturating_add(HEADROOM);
    let mut room = available(beside)?;
    if room >= needed && room - needed < unflushed(beside) {
        syncfs(beside)?;
        room = available(beside)?;
    }
    if room >= needed { Ok(()) } else { Err(Errno::NOSPC.into()) }
}
