//! What a guest reports of its files, and of changes to them.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use airlock_common::error::{Result, error, unexpected};
use airlock_common::job::Records;
use airlock_protocol::guest::{self, change};
use rustix::fs::FileType;

/// A file in a sandbox.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileInfo {
    /// The last part of its path.
    pub name: OsString,
    /// What it is.
    pub kind: FileKind,
    /// Its size, in bytes.
    pub size: u64,
    /// The permission bits.
    pub mode: u32,
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// When it was last written.
    pub modified: SystemTime,
    /// Where a symbolic link points.
    pub link_target: Option<PathBuf>,
}

/// What a file is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FileKind {
    /// A plain file.
    File,
    /// A folder.
    Dir,
    /// A symbolic link.
    Symlink,
    /// A device, a FIFO or a socket.
    Other,
}

impl FileInfo {
    pub(crate) fn from_guest(info: guest::FileInfo) -> Self {
        let kind = match FileType::from_raw_mode(info.mode) {
            FileType::RegularFile => FileKind::File,
            FileType::Directory => FileKind::Dir,
            FileType::Symlink => FileKind::Symlink,
            _ => FileKind::Other,
        };
        let from_epoch = Duration::from_nanos(info.modified_unix_nanos.unsigned_abs());
        Self {
            name: OsString::from_vec(info.name),
            kind,
            size: info.size,
            mode: info.mode & 0o7777,
            uid: info.uid,
            gid: info.gid,
            modified: if info.modified_unix_nanos < 0 {
                SystemTime::UNIX_EPOCH - from_epoch
            } else {
                SystemTime::UNIX_EPOCH + from_epoch
            },
            link_target: (kind == FileKind::Symlink).then(|| OsString::from_vec(info.link_target).into()),
        }
    }
}

/// One change under a watched folder.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Change {
    /// What happened.
    pub kind: ChangeKind,
    /// The file's path, relative to the watched folder.
    pub path: PathBuf,
}

/// What happened to a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ChangeKind {
    /// It was made, or moved here. In a folder that is new itself, this may be reported twice.
    Created,
    /// Its contents changed.
    Written,
    /// It was deleted.
    Removed,
    /// It was moved away from this path.
    Renamed,
    /// Its mode, owner, times or extended attributes changed.
    Attributes,
}

/// A watch on a folder. Dropping it ends the watch.
#[derive(Debug)]
pub struct Watcher(pub(crate) Records);

impl Watcher {
    /// Waits for the next change. It fails if the folder is removed, or if changes were lost.
    pub async fn next_change(&mut self) -> Result<Change> {
        let change: guest::Change =
            self.0.next().await?.ok_or_else(|| error!(NotFound, "the watched folder was removed"))?;
        let kind = match change.kind() {
            change::Kind::Created => ChangeKind::Created,
            change::Kind::Written => ChangeKind::Written,
            change::Kind::Removed => ChangeKind::Removed,
            change::Kind::Renamed => ChangeKind::Renamed,
            change::Kind::Attributes => ChangeKind::Attributes,
            change::Kind::CaughtUp => return Err(unexpected()),
        };
        Ok(Change { kind, path: OsString::from_vec(change.path).into() })
    }
}
