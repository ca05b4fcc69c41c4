//! Reads folders a page at a time, and walks trees in bounded memory.

use std::mem::MaybeUninit;

use airlock_protocol::volume::{Attributes, Entry};
use rustix::fs::{FileType, RawDir, SeekFrom, seek};
use rustix::io::{Errno, Result};

use crate::attributes::Ownership;
use crate::resolve::{Inode, Root};

/// A walk holds one page for each level, and a guest chooses how many levels there are.
const WALK_PAGE_ENTRIES: usize = 32;

pub struct Page {
    pub entries: Vec<Entry>,
    pub is_last: bool,
}

/// Lists up to `count` entries after `cookie`, which is the file system's own, and so lasts through changes.
pub fn page(folder: &Inode, ownership: Ownership, cookie: u64, count: usize) -> Result<Page> {
    let fd = folder.open_folder()?;
    seek(&fd, SeekFrom::Start(cookie))?;
    let mut buffer = [MaybeUninit::uninit(); 8192];
    let mut names = RawDir::new(fd, &mut buffer);
    let mut entries = Vec::new();
    while entries.len() < count {
        let Some(found) = names.next().transpose()? else { return Ok(Page { entries, is_last: true }) };
        let name = found.file_name().to_bytes();
        let attributes = match folder.child(if name == b".." { b"." } else { name }) {
            Ok(inode) => Some(ownership.attributes(&inode)),
            // It has just been removed, or another file system is mounted on it.
            Err(Errno::NOENT | Errno::XDEV) => continue,
            Err(error) => return Err(error),
        };
        entries.push(Entry { name: name.into(), cookie: found.next_entry_cookie(), attributes });
    }
    Ok(Page { entries, is_last: false })
}

pub fn is_folder(attributes: &Attributes) -> bool {
    FileType::from_raw_mode(attributes.mode) == FileType::Directory
}

pub fn join(parent: &[u8], name: &[u8]) -> Vec<u8> {
    if parent.is_empty() { name.into() } else { [parent, name].join(&b'/') }
}

struct Level {
    path: Vec<u8>,
    /// The folder where the walk began has none, and is not visited.
    attributes: Option<Attributes>,
    unvisited: std::vec::IntoIter<Entry>,
    /// This is unset after the last page.
    cookie: Option<u64>,
}

/// Visits what is beneath `path`, down to `depth` levels. A folder comes after its contents.
pub fn walk(
    root: &Root,
    ownership: Ownership,
    path: &[u8],
    depth: usize,
    visit: &mut dyn FnMut(&[u8], Attributes) -> Result<()>,
) -> Result<()> {
    let enter = |path, attributes| Level { path, attributes, unvisited: Default::default(), cookie: Some(0) };
    let mut levels = vec![enter(path.into(), None)];
    while let Some(level) = levels.last_mut() {
        match (level.unvisited.next(), level.cookie) {
            (Some(Entry { name, .. }), _) if name == b"." || name == b".." => {}
            (Some(Entry { name, attributes, .. }), _) => {
                let path = join(&level.path, &name);
                match attributes.unwrap_or_default() {
                    folder if is_folder(&folder) && levels.len() < depth => {
                        levels.push(enter(path, attributes))
                    }
                    other => visit(&path, other)?,
                }
            }
            (None, Some(cookie)) => {
                let Page { entries, is_last } =
                    page(&root.inode(&level.path)?, ownership, cookie, WALK_PAGE_ENTRIES)?;
                level.cookie = entries.last().filter(|_| !is_last).map(|last| last.cookie);
                level.unvisited = entries.into_iter();
            }
            (None, None) => {
                level.attributes.map(|attributes| visit(&level.path, attributes)).transpose()?;
                levels.pop();
            }
        }
    }
    Ok(())
}
