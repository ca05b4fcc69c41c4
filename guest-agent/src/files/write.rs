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

/// `start` is the input that the caller has already read from the pipe.
pub fn replace(path: &Path, start: &[u8], pipe: &mut Pipe) -> io::Result<()> {
    // A write through a symlink replaces the target, not the symlink.
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let old = fs::metadata(&path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) || path.starts_with("/proc") || path.starts_with("/sys")
    {
        let mut special = open_nonblocking(&path, OFlag::O_WRONLY)?;
        special.write_all(start)?;
        while let Some(data) = pipe.receive()? {
            special.write_all(&data)?;
        }
        return Ok(());
    }
    if old.is_some() {
        // A rename checks only the directory's permissions, so the file's are checked here.
        faccessat(AT_FDCWD, &path, AccessFlags::W_OK, AtFlags::AT_EACCESS)?;
    }
    let (dir, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(dir)?;
    archive::replace_file(open_nonblocking(dir, OFlag::O_PATH)?.as_fd(), name, |file| {
        bulk::fill(file, start, pipe)?;
        if let Some(old) = &old {
            // Only root can keep the old owner. Any other user rightly owns the new file.
            let _ = fchown(&*file, Some(old.uid()), Some(old.gid()));
        }
        file.set_permissions(old.as_ref().map_or(Permissions::from_mode(0o644), fs::Metadata::permissions))
    })
}

/// An acknowledged upload must survive a crash of its VM.
pub fn sync(path: &Path) -> io::Result<()> {
    let is_regular = fs::metadata(path).is_ok_and(|file| file.is_file());
    match is_regular
        .then(|| open_nonblocking(path, OFlag::O_RDONLY).ok())
        .flatten()
        .map(|file| file.sync_all())
    {
        // A file of /proc has nothing to sync.
        Some(Err(error)) if error.kind() != io::ErrorKind::InvalidInput => Err(error),
        _ => Ok(()),
    }
}

pub fn sync_tree(path: &Path) -> io::Result<()> {
    let dir = path.ancestors().find_map(|dir| open_nonblocking(dir, OFlag::O_DIRECTORY).ok());
    dir.map_or(Ok(()), |dir| Ok(syncfs(dir)?))
}

/// A blocking open of a FIFO with no peer would hold its thread forever.
pub fn open_nonblocking(path: &Path, access: OFlag) -> io::Result<File> {
    Ok(open(path, access | OFlag::O_NONBLOCK | OFlag::O_NOCTTY | OFlag::O_CLOEXEC, Mode::empty())?.into())
}
