//! Writes the differences from the template as an OCI layer. The host stops the step first.

use std::collections::hash_map::{Entry, HashMap};
use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use airlock_protocol::CHUNK;
use airlock_protocol::archive::layer::{Body, Meta, Writer};
use nix::sys::stat::{major, minor};
use rustix::buffer::spare_capacity;
use rustix::fs::{lgetxattr, llistxattr};

use super::changes::{Layers, path_in, walk};
use super::metadata::MAX_XATTR_SIZE;
use crate::job::Pipe;
use crate::trust;

/// `ca_certificate` is the gateway's, which stays out of the layer.
pub fn write(layers: &Layers, ca_certificate: &str, pipe: Pipe) -> io::Result<()> {
    pipe.job.mark_started(0);
    let mut layer = Writer::new(BufWriter::with_capacity(CHUNK, pipe));
    let mut hard_links = HashMap::new();
    walk(layers, |path, _, after| {
        let name = path.as_os_str().as_bytes();
        let full_path = path_in(&layers.merged, path);
        let Some(file) = after else { return layer.remove(name).map(|()| false) };
        if file.file_type().is_socket() || trust::is_ca_file(path, &full_path) {
            return Ok(false);
        }
        if !file.is_dir() && file.nlink() > 1 {
            match hard_links.entry((file.dev(), file.ino())) {
                Entry::Vacant(first) => drop(first.insert(name.to_vec())),
                Entry::Occupied(first) => {
                    return layer.add(name, &Meta::default(), Body::Link(first.get())).map(|()| false);
                }
            }
        }
        let kind = file.file_type();
        let major = major(file.rdev()) as u32;
        let minor = minor(file.rdev()) as u32;
        let body = if let Some(roots) = trust::without_ca(path, &full_path, file, ca_certificate) {
            Body::File(roots.len() as u64, &mut io::Cursor::new(roots))
        } else if kind.is_file() {
            Body::File(file.len(), &mut File::open(&full_path)?)
        } else if kind.is_symlink() {
            Body::Symlink(&fs::read_link(&full_path)?.into_os_string().into_vec())
        } else if kind.is_char_device() {
            Body::Char { major, minor }
        } else if kind.is_block_device() {
            Body::Block { major, minor }
        } else if kind.is_fifo() {
            Body::Fifo
        } else {
            Body::Dir
        };
        layer.add(name, &read_meta(&full_path, file)?, body).map(|()| kind.is_dir())
    })?;
    layer.finish()
}

fn read_meta(full_path: &Path, file: &Metadata) -> io::Result<Meta> {
    let mut meta = Meta {
        permissions: file.mode() as u16 & 0o7777,
        uid: file.uid(),
        gid: file.gid(),
        mtime: (file.mtime(), file.mtime_nsec() as u32),
        ..Meta::default()
    };
    let mut names = Vec::with_capacity(MAX_XATTR_SIZE);
    llistxattr(full_path, spare_capacity(&mut names))?;
    for name in names.split(|&byte| byte == 0).filter(|name| !name.is_empty()) {
        let mut value = Vec::with_capacity(MAX_XATTR_SIZE);
        lgetxattr(full_path, name, spare_capacity(&mut value))?;
        meta.xattrs.insert(name.into(), value);
    }
    Ok(meta)
}
