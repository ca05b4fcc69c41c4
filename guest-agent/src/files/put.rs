//! Writes a file in place where that is safe, so that watchers see a create or a write, not a rename.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::Path;

use airlock_protocol::WINDOW;
use airlock_protocol::guest::file_work::Put;
use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};
use prost::Message;
use rustix::fs::{XattrFlags, removexattr, setxattr};

use super::details::Describer;
use super::user::ResolvedPath;
use super::{bulk, metadata, write};
use crate::job::Pipe;

/// A failure leaves what was there before: no file, or the old one.
pub fn put(resolved: &ResolvedPath, options: Put, pipe: &mut Pipe) -> io::Result<()> {
    let path = &resolved.path;
    path.parent().map(|dir| resolved.create_dirs(dir)).transpose()?;
    match File::options().write(true).create_new(true).mode(0o644).open(path) {
        Ok(mut file) => fill_new(resolved, &mut file, pipe).inspect_err(|_| drop(fs::remove_file(path)))?,
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => overwrite(path, pipe)?,
        Err(error) => return Err(error),
    }
    let old = metadata::xattrs(path).unwrap_or_default().xattrs;
    for xattr in old.iter().filter(|xattr| xattr.name.starts_with(&options.xattr_prefix)) {
        removexattr(path, &xattr.name[..])?;
    }
    for xattr in options.xattrs {
        setxattr(path, [&options.xattr_prefix[..], &xattr.name].concat(), &xattr.value, XattrFlags::empty())?;
    }
    pipe.write_all(&Describer::new().describe(path)?.encode_length_delimited_to_vec())
}

fn fill_new(resolved: &ResolvedPath, file: &mut File, pipe: &mut Pipe) -> io::Result<()> {
    resolved.new_owner.map(|(uid, gid)| fchown(&*file, Some(uid), Some(gid))).transpose()?;
    bulk::fill(file, &[], pipe)
}

/// Overwrites in place if the new contents fit in memory, and otherwise by a rename.
fn overwrite(path: &Path, pipe: &mut Pipe) -> io::Result<()> {
    let mut contents = Vec::new();
    while let Some(data) = pipe.receive()? {
        contents.extend_from_slice(&data);
        if contents.len() > WINDOW {
            return write::replace(path, &contents, pipe);
        }
    }
    let mut file = File::options().write(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let old = file.metadata()?;
    let len = contents.len() as u64;
    if len > old.len()
        && fallocate(&file, FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, len as i64) == Err(Errno::ENOSPC)
    {
        return Err(Errno::ENOSPC.into());
    }
    file.write_all(&contents)?;
    if old.is_file() && len < old.len() { file.set_len(len) } else { Ok(()) }
}
