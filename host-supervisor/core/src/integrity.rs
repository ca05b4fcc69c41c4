//! Checks saved state. A restore checks what is quick to check, and [`verify_folder`] reads everything.

use std::io;
use std::path::{Path, PathBuf};

use airlock_common::checksums::{self, ChecksummedFile};
use airlock_common::error::{Error, Result, error};
use airlock_common::home::{Folder, Home};
use airlock_vmm::{MEMORY_FILE, Machine, STATE_FILE};

use crate::image;
use crate::layout::DISK_FILE;

const SNAPSHOT_FILES: [&str; 3] = [STATE_FILE, MEMORY_FILE, DISK_FILE];
const IMAGE_ID_LEN: usize = 32;

fn damaged(path: &Path, cause: io::Error) -> Error {
    let path = path.display();
    match cause.kind() {
        io::ErrorKind::NotFound => error!(Refused, "{path} is missing; restore it from a backup"),
        _ => error!(Refused, "{path} is damaged: {cause}; restore it from a backup"),
    }
}

/// Opens a file, unless it is empty or lacks the size that is given.
fn open(path: &Path, size: Option<u64>) -> Result<ChecksummedFile> {
    let check = || match (path.metadata()?.len(), size) {
        (0, _) => Err(io::Error::other("it is empty")),
        (len, Some(size)) if len != size => {
            Err(io::Error::other(format!("it has {len} bytes, and not {size}")))
        }
        _ => ChecksummedFile::open(path),
    };
    check().map_err(|cause| damaged(path, cause))
}

fn verify(path: &Path) -> Result<bool> {
    open(path, None)?.verify().map_err(|cause| damaged(path, cause))
}

pub(crate) fn check_disk(disk: &Path, machine: Machine) -> Result<()> {
    open(disk, Some(machine.disk_bytes)).map(drop)
}

pub(crate) fn check_memory(folder: &Path, machine: Machine) -> Result<()> {
    open(&folder.join(MEMORY_FILE), Some(machine.memory_bytes))?;
    verify(&folder.join(STATE_FILE)).map(drop)
}

/// Checks that an image has these files.
pub(crate) fn check_image(home: &Home, image: &str, names: &[&str]) -> Result<()> {
    let folder = home.entry(Folder::Images, image);
    let check = |path: &Path| path.metadata().map(drop).map_err(|cause| damaged(path, cause));
    names.iter().try_for_each(|name| check(&folder.join(name)))
}

fn snapshot_files(folder: &Path) -> impl Iterator<Item = PathBuf> {
    SNAPSHOT_FILES.iter().map(|name| folder.join(name)).filter(|path| path.exists())
}

/// Reads those of a snapshot's files that are in `folder`. Returns false if any has no checksums.
pub(crate) fn verify_folder(folder: &Path) -> Result<bool> {
    snapshot_files(folder).try_fold(true, |has_sums, path| Ok(verify(&path)? && has_sums))
}

/// An image's id is its checksum, unless someone has put it there by hand.
pub fn verify_image(home: &Home, id: &str) -> Result<()> {
    check_image(home, id, &image::FILES)?;
    let folder = home.entry(Folder::Images, id);
    match image::hash(&folder, &image::FILES) {
        Ok(hash) if hash == id || id.len() != IMAGE_ID_LEN => Ok(()),
        Ok(_) => Err(damaged(&folder, io::Error::other("its files do not match its id"))),
        Err(cause) => Err(damaged(&folder, cause)),
    }
}

/// Gives checksums to a snapshot's files that have come from elsewhere.
pub fn add_checksums(folder: &Path) -> io::Result<()> {
    snapshot_files(folder).try_for_each(|path| checksums::write(&path, None))
}
