//! Reads a file's metadata and extended attributes into the protocol's messages.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use airlock_protocol::guest::{FileInfo, Xattr, Xattrs};
use rustix::fs::{getxattr, listxattr};

/// The kernel limits both one value and the list of names to this size.
pub const MAX_XATTR_SIZE: usize = 64 << 10;

pub fn file_info(path: &Path, metadata: &Metadata) -> FileInfo {
    let target = metadata.is_symlink().then(|| fs::read_link(path).ok()).flatten();
    FileInfo {
        name: path.file_name().unwrap_or(path.as_os_str()).as_bytes().into(),
        mode: metadata.mode(),
        size: metadata.len(),
        uid: metadata.uid(),
        gid: metadata.gid(),
        modified_unix_nanos: metadata
            .mtime()
            .saturating_mul(1_000_000_000)
            .saturating_add(metadata.mtime_nsec()),
        link_target: target.unwrap_or_default().into_os_string().into_vec(),
        details: None,
    }
}

pub fn xattrs(path: &Path) -> io::Result<Xattrs> {
    // Most files have no extended attributes, and need no buffers.
    if listxattr(path, &mut [0u8; 1][..]) == Ok(0) {
        return Ok(Xattrs::default());
    }
    let mut names = vec![0; MAX_XATTR_SIZE];
    let mut value = vec![0; MAX_XATTR_SIZE];
    let len = listxattr(path, &mut names[..])?;
    let read = |name: &[u8]| {
        let len = getxattr(path, name, &mut value[..])?;
        Ok(Xattr { name: name.into(), value: value[..len].into() })
    };
    let xattrs = names[..len]
        .split(|&byte| byte == 0)
        .filter(|name| !name.is_empty())
        .map(read)
        .collect::<io::Result<_>>()?;
    Ok(Xattrs { xattrs })
}
