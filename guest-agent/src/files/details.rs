//! Describes files in full, with absolute paths, owner names and symlink targets.

use std::collections::HashMap;
use std::fs;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use airlock_protocol::CHUNK;
use airlock_protocol::guest::{FileDetails, FileInfo};
use prost::Message;

use super::metadata::{file_info, xattrs};
use crate::account;
use crate::job::Pipe;

pub struct Describer {
    users: HashMap<u32, String>,
    groups: HashMap<u32, String>,
}

impl Describer {
    pub fn new() -> Self {
        Self { users: account::names_by_id("/etc/passwd"), groups: account::names_by_id("/etc/group") }
    }

    pub fn describe(&self, path: &Path) -> io::Result<FileInfo> {
        let metadata = fs::symlink_metadata(path)?;
        let name =
            |names: &HashMap<u32, String>, id: u32| names.get(&id).cloned().unwrap_or_else(|| id.to_string());
        let target = metadata.is_symlink().then(|| fs::canonicalize(path).ok()).flatten();
        let mut xattrs = xattrs(path).unwrap_or_default().xattrs;
        xattrs.retain(|xattr| xattr.name.starts_with(b"user."));
        let path = normalize(path);
        let details = FileDetails {
            owner: name(&self.users, metadata.uid()),
            group: name(&self.groups, metadata.gid()),
            target_mode: target
                .as_ref()
                .and_then(|target| target.metadata().ok())
                .map_or(0, |target| target.mode()),
            target: target.unwrap_or_default().into_os_string().into_vec(),
            xattrs,
            path: path.clone().into_os_string().into_vec(),
        };
        Ok(FileInfo { details: Some(details), ..file_info(&path, &metadata) })
    }
}

fn normalize(path: &Path) -> PathBuf {
    path.components().fold(PathBuf::new(), |mut normalized, part| {
        match part {
            Component::ParentDir => drop(normalized.pop()),
            part => normalized.push(part),
        }
        normalized
    })
}

/// Lists a tree in name order, parents first. Symlinks below `root` are not followed.
pub fn walk(root: &Path, depth: u32, pipe: Pipe) -> io::Result<()> {
    let children = |dir: &Path, level: u32| {
        let mut paths =
            fs::read_dir(dir)?.map(|entry| Ok((entry?.path(), level))).collect::<io::Result<Vec<_>>>()?;
        paths.sort_by(|a, b| b.cmp(a));
        io::Result::Ok(paths)
    };
    let describer = Describer::new();
    let mut out = BufWriter::with_capacity(CHUNK, pipe);
    let mut pending = children(root, 1)?;
    while let Some((path, level)) = pending.pop() {
        // The file may have been removed since it was listed.
        let Ok(info) = describer.describe(&path) else { continue };
        out.write_all(&info.encode_length_delimited_to_vec())?;
        if level < depth && info.mode & libc::S_IFMT == libc::S_IFDIR {
            pending.extend(children(&path, level + 1).unwrap_or_default());
        }
    }
    out.flush()
}

#[test]
fn dots_are_taken_out_of_a_path() {
    assert_eq!(normalize("/a//./b/../c/".as_ref()), Path::new("/a/c"));
}
