//! Turns a guest's path into a descriptor. The kernel keeps it beneath the root, whatever links and renames race.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::Path;

use airlock_protocol::volume::MAX_PATH;
use rustix::fs::{
    AtFlags, CWD, FileType, Mode, OFlags, ResolveFlags, Statx, StatxFlags, chmod, openat2, statx,
};
use rustix::io::{Errno, Result};

/// The guest's kernel follows links itself. Another file system, such as /proc, may be no plain tree of files.
const CONFINED: ResolveFlags =
    ResolveFlags::BENEATH.union(ResolveFlags::NO_SYMLINKS).union(ResolveFlags::NO_XDEV);
const PATH_ONLY: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
pub const SET_ID: Mode = Mode::SUID.union(Mode::SGID);

pub fn errno(error: io::Error) -> Errno {
    Errno::from_io_error(&error).unwrap_or(Errno::IO)
}

pub struct Root(OwnedFd);

impl Root {
    /// The path may have no link in it, since a guest with a folder above this one could have put it there.
    pub fn open(canonical: &Path) -> Result<Self> {
        let flags = PATH_ONLY | OFlags::DIRECTORY;
        openat2(CWD, canonical, flags, Mode::empty(), ResolveFlags::NO_SYMLINKS).map(Self)
    }

    /// An empty path means the root itself.
    pub fn inode(&self, path: &[u8]) -> Result<Inode> {
        Inode::open(&self.0, if path.is_empty() { b"." } else { path })
    }

    /// The root has no entry, so nothing can remove or replace it.
    pub fn entry<'a>(&self, path: &'a [u8]) -> Result<Entry<'a>> {
        let start = path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
        match path.split_at(start) {
            _ if path.len() >= MAX_PATH => Err(Errno::NAMETOOLONG),
            (_, b"" | b"." | b"..") => Err(Errno::INVAL),
            (parent, name) => Ok(Entry { parent: self.inode(parent)?, name }),
        }
    }
}

/// One name in a folder. Nothing need have that name.
pub struct Entry<'a> {
    pub parent: Inode,
    pub name: &'a [u8],
}

impl Entry<'_> {
    pub fn inode(&self) -> Result<Inode> {
        self.parent.child(self.name)
    }
}

/// A file of any type, which is held but not opened. To open a device or a FIFO would already have effects.
pub struct Inode {
    pub fd: OwnedFd,
    /// This is as it was when the file was found.
    pub stat: Statx,
}

impl Inode {
    fn open(from: &OwnedFd, path: &[u8]) -> Result<Self> {
        let fd = openat2(from, path, PATH_ONLY | OFlags::NOFOLLOW, Mode::empty(), CONFINED)?;
        Ok(Self { stat: Self::stat_of(&fd)?, fd })
    }

    fn stat_of(fd: &OwnedFd) -> Result<Statx> {
        // NFS would otherwise hide another node's writes for up to a minute.
        statx(
            fd,
            "",
            AtFlags::EMPTY_PATH | AtFlags::STATX_FORCE_SYNC,
            StatxFlags::BASIC_STATS | StatxFlags::BTIME,
        )
    }

    pub fn stat_now(&self) -> Result<Statx> {
        Self::stat_of(&self.fd)
    }

    pub fn refreshed(self) -> Result<Self> {
        Ok(Self { stat: self.stat_now()?, ..self })
    }

    pub fn child(&self, name: &[u8]) -> Result<Self> {
        Self::open(&self.fd, name)
    }

    pub fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.stat.stx_mode.into())
    }

    pub fn mode(&self) -> Mode {
        Mode::from_raw_mode(self.stat.stx_mode.into())
    }

    /// File systems soon use an inode's number again, so the time of its birth counts too.
    pub fn id(&self) -> u64 {
        let born = self.stat.stx_btime;
        let parts =
            [self.stat.stx_ino, born.tv_sec as u64, born.tv_nsec.into(), self.kind().as_raw_mode().into()];
        (xxhash_rust::xxh3::xxh3_64(parts.map(u64::to_le_bytes).as_flattened()) >> 1).max(2)
    }

    /// This path leads to the very file that is held, even if that is a link.
    pub fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.fd.as_raw_fd())
    }

    pub fn open_folder(&self) -> Result<OwnedFd> {
        rustix::fs::open(self.path(), OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
    }

    pub fn open_file(&self, access: OFlags) -> Result<File> {
        match self.kind() {
            // Another process's lease would otherwise make the open wait.
            FileType::RegularFile => {
                rustix::fs::open(self.path(), access | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
                    .map(File::from)
            }
            FileType::Directory => Err(Errno::ISDIR),
            _ => Err(Errno::INVAL),
        }
    }

    pub fn open_to_write(&self, flags: OFlags) -> Result<File> {
        let mode = self.mode() - SET_ID;
        // The kernel clears these bits at a write, but not at root's.
        if self.kind() == FileType::RegularFile && mode != self.mode() {
            chmod(self.path(), mode)?;
        }
        match self.open_file(OFlags::WRONLY | flags) {
            // A program may go on writing to a file that it has made read-only, as git does.
            Err(Errno::ACCESS) if chmod(self.path(), mode | Mode::WUSR).is_ok() => {
                let opened = self.open_file(OFlags::WRONLY | flags);
                chmod(self.path(), mode).and(opened)
            }
            opened => opened,
        }
    }
}
