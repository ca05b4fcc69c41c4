//! What a guest sees of a file, and where its owner and mode are kept.

use std::time::Duration;

use airlock_common::units;
use airlock_protocol::volume::Attributes;
use rustix::fs::{
    AtFlags, FileType, Gid, Mode, StatxTimestamp, Uid, XattrFlags, chmod, chownat, getxattr, setxattr,
};
use rustix::io::{Errno, Result};

use crate::resolve::{Inode, SET_ID};

/// Its value is `UID:GID:MODE`, with the mode in octal.
const OWNER_XATTR: &str = "user.airlock.owner";
/// No file system's clock is coarser than this.
const RECENT: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Ownership {
    /// A volume's files are all the supervisor's, and private. The guest's owner, mode and type are in an xattr.
    Mapped,
    /// A host folder's files have their real owners and modes.
    Real,
}

fn nanos(time: StatxTimestamp) -> i64 {
    time.tv_sec.saturating_mul(1_000_000_000).saturating_add(time.tv_nsec.into())
}

fn mapped_owner(inode: &Inode) -> Option<(u32, u32, u32)> {
    let mut value = [0; 32];
    let len = getxattr(inode.path(), OWNER_XATTR, &mut value).ok()?;
    let mut fields = str::from_utf8(&value[..len]).ok()?.split(':');
    let mut field = |radix| u32::from_str_radix(fields.next()?, radix).ok();
    Some((field(10)?, field(10)?, field(8)?))
}

impl Ownership {
    pub fn attributes(self, inode: &Inode) -> Attributes {
        let stat = &inode.stat;
        let (uid, gid, mode) = match self {
            Self::Real => (stat.stx_uid, stat.stx_gid, stat.stx_mode.into()),
            // A link can have no such xattr.
            Self::Mapped => mapped_owner(inode).unwrap_or((0, 0, inode.kind().as_raw_mode() | 0o777)),
        };
        let changed_nanos = nanos(stat.stx_ctime);
        Attributes {
            id: inode.id(),
            mode,
            links: stat.stx_nlink,
            uid,
            gid,
            size: stat.stx_size,
            accessed_nanos: nanos(stat.stx_atime),
            modified_nanos: nanos(stat.stx_mtime),
            changed_nanos,
            is_recent: changed_nanos > units::since_epoch().saturating_sub(RECENT).as_nanos() as i64,
        }
    }

    /// `mode` has the type too. A guest never chooses a real owner, nor any set-id bit.
    pub fn set(self, inode: &Inode, uid: u32, gid: u32, mode: u32) -> Result<()> {
        let permissions = Mode::from_raw_mode(mode) - SET_ID;
        match (inode.kind(), self) {
            (FileType::Symlink, _) => Ok(()),
            (FileType::RegularFile | FileType::Directory, Self::Real) => chmod(inode.path(), permissions),
            (FileType::RegularFile | FileType::Directory, Self::Mapped) => {
                let mode = FileType::from_raw_mode(mode).as_raw_mode() | permissions.bits();
                setxattr(
                    inode.path(),
                    OWNER_XATTR,
                    format!("{uid}:{gid}:{mode:o}").as_bytes(),
                    XattrFlags::empty(),
                )
            }
            _ => Err(Errno::PERM),
        }
    }

    /// What root makes in a user's folder becomes that user's.
    pub fn inherit(self, inode: &Inode, parent: &Inode) {
        if self == Self::Real && rustix::process::geteuid().is_root() {
            let uid = Uid::from_raw(parent.stat.stx_uid);
            let gid = Gid::from_raw(parent.stat.stx_gid);
            // Some file systems have no owners.
            let _ = chownat(&inode.fd, "", Some(uid), Some(gid), AtFlags::EMPTY_PATH);
        }
    }
}
