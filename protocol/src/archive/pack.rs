//! Packs a tree into a tar stream.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType, Header};

use crate::Describe;
use crate::guest::Failure;

const BLOCK_SIZE: u64 = 512;

/// This gets an entry's name, and whether it is a directory. A directory that it refuses is not entered.
type Keep<'a> = &'a dyn Fn(&Path, bool) -> bool;

/// Returns the name of the first entry when `source` is packed. "." means only a directory's contents.
pub fn root_name(source: &Path) -> &OsStr {
    let contents_only = source.as_os_str().as_bytes().ends_with(b"/.");
    source.file_name().filter(|_| !contents_only).unwrap_or(".".as_ref())
}

/// Visits a tree in name order, parents first. Only `source` itself is ever followed if it is a symlink.
fn walk(
    source: &Path,
    follow: bool,
    keep: Keep<'_>,
    mut visit: impl FnMut(&Path, &Path, &Metadata) -> io::Result<()>,
) -> Result<(), Failure> {
    let mut pending = vec![(source.to_owned(), PathBuf::from(root_name(source)), follow)];
    while let Some((path, name, follow)) = pending.pop() {
        let mut step = || {
            let metadata = if follow { fs::metadata(&path) } else { fs::symlink_metadata(&path) }?;
            if !keep(&name, metadata.is_dir()) {
                return Ok(());
            }
            visit(&path, &name, &metadata)?;
            if metadata.is_dir() {
                let mut children = fs::read_dir(&path)?
                    .map(|entry| Ok(entry?.file_name()))
                    .collect::<io::Result<Vec<_>>>()?;
                children.sort();
                pending
                    .extend(children.iter().rev().map(|child| (path.join(child), name.join(child), false)));
            }
            io::Result::Ok(())
        };
        step().describe(path.display())?;
    }
    Ok(())
}

/// Estimates how many bytes [`pack`] will write.
pub fn packed_size(source: &Path, follow: bool, keep: Keep<'_>) -> Result<u64, Failure> {
    let mut size = 2 * BLOCK_SIZE;
    walk(source, follow, keep, |_, _, metadata| {
        size += BLOCK_SIZE + if metadata.is_file() { metadata.len().next_multiple_of(BLOCK_SIZE) } else { 0 };
        Ok(())
    })?;
    Ok(size)
}

/// Sockets and devices are left out. After an error the stream is incomplete, and must be discarded.
pub fn pack(source: &Path, follow: bool, keep: Keep<'_>, out: &mut impl Write) -> Result<(), Failure> {
    let mut archive = Builder::new(out);
    let mut hard_links: HashMap<(u64, u64), PathBuf> = HashMap::new();
    let walked = walk(source, follow, keep, |path, name, metadata| {
        let mut header = Header::new_gnu();
        header.set_metadata(metadata);
        header.set_mode(metadata.mode() & 0o7777);
        header.set_mtime(metadata.mtime().max(0) as u64);
        let kind = metadata.file_type();
        let inode = (metadata.dev(), metadata.ino());
        if let Some(first) = hard_links.get(&inode) {
            header.set_entry_type(EntryType::Link);
            header.set_size(0);
            archive.append_link(&mut header, name, first)
        } else if kind.is_file() {
            if metadata.nlink() > 1 {
                hard_links.insert(inode, name.into());
            }
            archive.append_data(&mut header, name, ExactReader(File::open(path)?.take(metadata.len())))
        } else if kind.is_symlink() {
            append_link(&mut archive, &mut header, name, &fs::read_link(path)?)
        } else if kind.is_dir() || kind.is_fifo() {
            archive.append_data(&mut header, name, io::empty())
        } else {
            Ok(())
        }
    });
    if walked.is_err() {
        // Dropping the builder would pad a half-written file with the archive's closing zeros.
        std::mem::forget(archive);
        return walked;
    }
    archive.into_inner().and_then(Write::flush).describe("sending the tree")
}

/// Appends a link whose header has its type.
pub fn append_link(
    archive: &mut Builder<impl Write>,
    header: &mut Header,
    name: &Path,
    target: &Path,
) -> io::Result<()> {
    // The literal form keeps "./" and "//", but has room only for a short target.
    match header.set_link_name_literal(target.as_os_str().as_bytes()) {
        Ok(()) => archive.append_data(header, name, io::empty()),
        Err(_) => archive.append_link(header, name, target),
    }
}

/// The header has promised a size, so a file that shrinks meanwhile is an error.
struct ExactReader(io::Take<File>);

impl Read for ExactReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match self.0.read(buffer)? {
            0 if self.0.limit() > 0 && !buffer.is_empty() => {
                Err(io::Error::other("it shrank while it was being read"))
            }
            len => Ok(len),
        }
    }
}
