//! Replaces files atomically, and makes uploads durable.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use airlock_protocol::archive;
use nix::fcntl::{AT_FDCWD, AtFlags, OFlag, open};
use nix::sys::stat::Mode;
use nix::unistd::{AccessFlags, faccessat, syncfs};

use super::bulk;
use crate::job::Pipe;

/// `start` is what has been taken from the pipe already.
pub fn replace(path: &Path, start: &[u8], pipe: &mut Pipe) -> io::Result<()> {
    // Through a link, it is the target that is replaced.
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let old = fs::metadata(&path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) || path.starts_with("/proc") || path.starts_with("/sys")
    {
        let mut special = open_now(&path, OFlag::O_WRONLY)?;
        special.write_all(start)?;
        while let Some(data) = pipe.receive()? {
            special.write_all(&data)?;
        }
        return Ok(());
    }
    if old.is_some() {
        // A rename asks only for the folder's permission.
        faccessat(AT_FDCWD, &path, AccessFlags::W_OK, AtFlags::AT_EACCESS)?;
    }
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    archive::replace_file(open_now(folder, OFlag::O_PATH)?.as_fd(), name, |file| {
        bulk::fill(file, start, pipe)?;
        if let Some(old) = &old {
            // Only root may, and anyone else's copy is rightly their own.
            let _ = fchown(&*file, Some(old.uid()), Some(old.gid()));
        }
        file.set_permissions(old.as_ref().map_or(Permissions::from_mode(0o644), fs::Metadata::permissions))
    })
}

/// An upload that has been acknowledged outlives its VM.
pub fn sync(path: &Path) -> io::Result<()> {
    let is_stored = fs::metadata(path).is_ok_and(|file| file.is_file());
    match is_stored.then(|| open_now(path, OFlag::O_RDONLY).ok()).flatten().map(|file| file.sync_all()) {
        // A file of /proc has nothing to sync.
        Some(Err(error)) if error.kind() != io::ErrorKind::InvalidInput => Err(error),
        _ => Ok(()),
    }
}

pub fn sync_tree(path: &Path) -> io::Result<()> {
    let folder = path.ancestors().find_map(|folder| open_now(folder, OFlag::O_DIRECTORY).ok());
    folder.map_or(Ok(()), |folder| Ok(syncfs(folder)?))
}

/// Without waiting, so that a FIFO with nobody at its other end can't keep a thread for ever.
pub fn open_now(path: &Path, access: OFlag) -> io::Result<File> {
    Ok(open(path, access | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC, Mode::empty())?.into())
}
