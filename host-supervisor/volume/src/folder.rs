//! Makes and removes a volume's folder, which holds its tree and its count.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use airlock_common::{files, ids};
use rustix::fs::FileType;

use crate::attributes::Ownership;
use crate::resolve::Root;
use crate::tree::FILES;
use crate::usage::Usage;

/// A folder that has this file and no record is left from a removal.
const REMOVING: &str = "removing";

/// Any user of a guest may write at the root. It fails with `Unsupported` on a file system that has no xattrs.
pub fn create(folder: &Path) -> io::Result<()> {
    let tree = folder.join(FILES);
    DirBuilder::new().mode(0o700).create(folder)?;
    let fill = || {
        DirBuilder::new().mode(0o700).create(&tree)?;
        let root = Root::open(&tree.canonicalize()?)?.inode(b"")?;
        Ownership::Mapped.set(&root, 0, 0, FileType::Directory.as_raw_mode() | 0o777)?;
        Usage::create(folder)?;
        tree.ancestors().take(3).try_for_each(files::sync)
    };
    fill().inspect_err(|_| files::discard(folder))
}

/// Call this before the volume's record is deleted, and undo it if that fails.
pub fn mark_for_removal(folder: &Path, is_marked: bool) -> io::Result<()> {
    if is_marked {
        File::create(folder.join(REMOVING)).map(drop)
    } else {
        fs::remove_file(folder.join(REMOVING))
    }
}

pub fn is_marked_for_removal(folder: &Path) -> bool {
    folder.join(REMOVING).exists()
}

/// A guest can nest folders without end, so each is first moved to the top. That takes no stack and few descriptors.
pub fn remove(folder: &Path) -> io::Result<()> {
    if let Ok(usage) = Usage::open(folder, 0) {
        usage.mark_removed()?;
    }
    let mut has_more = true;
    while std::mem::take(&mut has_more) {
        for top in fs::read_dir(folder)? {
            let top = top?;
            if top.file_type()?.is_dir() {
                has_more = true;
                empty_into(&top.path(), folder)?;
                fs::remove_dir(top.path())?;
            }
        }
    }
    fs::remove_dir_all(folder)
}

/// Removes the files in a folder, and moves its folders to `top`.
fn empty_into(folder: &Path, top: &Path) -> io::Result<()> {
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        match entry.file_type()?.is_dir() {
            true => fs::rename(entry.path(), top.join(ids::new()))?,
            false => fs::remove_file(entry.path())?,
        }
    }
    Ok(())
}
