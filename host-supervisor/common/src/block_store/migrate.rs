//! Moves a home's folders into the store, one file at a time, so that it needs room for only the largest.
//!
//! A file is removed only when its copy is durable. So while the original exists it is the truth, and a move that
//! was killed can simply be done again.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::error::{Context, Result, error};
use crate::home::{Folder, Home};
use crate::{crash, files, space, units};

/// The store is mounted at this name in the home.
pub const NAME: &str = "store";

fn link_target(folder: Folder) -> PathBuf {
    Path::new(NAME).join(folder.name())
}

pub fn is_linked(home: &Home, folder: Folder) -> bool {
    fs::read_link(home.folder(folder)).is_ok_and(|target| target == link_target(folder))
}

/// Fails if the move could not finish. `extra` is what the empty store takes.
pub fn check(home: &Home, extra: u64) -> Result<()> {
    let mut largest = 0;
    for path in Folder::ALL.map(|folder| home.folder(folder)) {
        if path.is_symlink() {
            let path = path.display();
            return Err(error!(
                Refused,
                "{path} is a link, which others may share; put a folder in its place"
            ));
        }
        files::walk(&path, &mut |_, file| largest = largest.max(file.blocks() * 512));
    }
    let needed = largest + extra;
    File::open(home.path())
        .and_then(|folder| space::ensure_room(&folder, needed))
        .context(format_args!("the block store needs {} to start with", units::size(needed)))
}

pub fn move_in(home: &Home, store: &Path) -> io::Result<()> {
    let mut copies = HashMap::new();
    // The link to `scratch` marks the store as in use, so it comes before any file is moved.
    for folder in [Folder::Scratch].into_iter().chain(Folder::ALL) {
        let old = home.folder(folder);
        let new = store.join(folder.name());
        fs::create_dir_all(&new)?;
        if is_linked(home, folder) {
            continue;
        }
        files::sync(store)?;
        match folder {
            Folder::Scratch => files::discard(&old),
            _ => move_folder(&old, &new, &mut copies)?,
        }
        crash::point("storage.emptied");
        std::os::unix::fs::symlink(link_target(folder), old)?;
        files::sync(home.path())?;
        crash::point("storage.linked");
    }
    Ok(())
}

/// `copies` has the new path of each inode that has more links to come.
fn move_folder(from: &Path, to: &Path, copies: &mut HashMap<u64, PathBuf>) -> io::Result<()> {
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        let old = entry.metadata()?;
        let new = to.join(entry.file_name());
        if old.is_dir() {
            fs::create_dir_all(&new)?;
            files::sync(to)?;
            move_folder(&entry.path(), &new, copies)?;
            continue;
        }
        // All else is a socket, a pipe, a device or a link, which a dead VMM has left.
        if old.is_file() {
            let _ = fs::remove_file(&new);
            if let Some(first) = copies.get(&old.ino()) {
                fs::hard_link(first, &new)?;
            } else {
                let copy = files::clone(&entry.path(), &new)?;
                copy.set_permissions(old.permissions())?;
                copy.set_modified(old.modified()?)?;
                copy.sync_all()?;
                copies.extend((old.nlink() > 1).then_some((old.ino(), new)));
            }
            files::sync(to)?;
            crash::point("storage.copied");
        }
        fs::remove_file(entry.path())?;
        crash::point("storage.moved");
    }
    fs::remove_dir(from)
}
