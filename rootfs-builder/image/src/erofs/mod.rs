//! Writes uncompressed EROFS in one pass: file contents as they arrive, then the inodes.

mod format;
mod inodes;
mod read;

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{FallocateFlags, fallocate};

use self::format::{BLOCK, offset};
use crate::budget::{self, Budget};
use crate::error::{At, malformed};
use crate::region::Region;
use crate::tree::{Extent, Files, Store, Tree};
use crate::{Error, limits};

const BUFFER_BYTES: usize = 1 << 20;

/// An image being written. It can be mounted after [`Image::seal`], until more is stored.
pub(crate) struct Image {
    path: PathBuf,
    file: Arc<File>,
    /// The end of what is stored, with what is still in the buffer.
    blocks: u32,
    buffer: Box<[u8]>,
    buffered: usize,
    /// The inodes of the last seal start at this block.
    sealed_at: Option<u32>,
    pub budget: Option<Arc<dyn Budget>>,
}

impl Image {
    pub(crate) fn create(path: &Path) -> Result<Self, Error> {
        let file = File::options().read(true).write(true).create(true).truncate(true).open(path).at(path)?;
        let buffer = vec![0; BUFFER_BYTES].into();
        // The first block is the superblock's.
        Ok(Self {
            path: path.into(),
            file: file.into(),
            blocks: 1,
            buffer,
            buffered: 0,
            sealed_at: None,
            budget: None,
        })
    }

    /// Starts from a copy of an image that this module wrote.
    pub(crate) fn copy(
        original: &Path,
        path: &Path,
        budget: Option<Arc<dyn Budget>>,
    ) -> Result<(Self, Tree), Error> {
        let mut image = Self { budget, ..Self::create(path)? };
        let mut from = File::open(original).at(original)?;
        let (tree, blocks) = read::tree(&from).at(original)?;
        budget::admit(image.budget.as_ref(), &image.file, offset(blocks) as usize).at(path)?;
        io::copy(&mut from, &mut &*image.file).at(path)?;
        image.blocks = blocks;
        Ok((image, tree))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The contents of a file that was stored before the last flush.
    pub(crate) fn open(&self, extent: Extent) -> Region {
        Region::new(self.file.clone(), offset(extent.block), extent.size)
    }

    pub(crate) fn flush(&mut self) -> Result<(), Error> {
        let data = &self.buffer[..std::mem::take(&mut self.buffered)];
        let start = offset(self.blocks) - data.len() as u64;
        let end = offset(self.blocks);
        // Images hold huge files of zeros, such as /var/log/lastlog. Those become holes.
        if data.chunks(BLOCK).all(|block| block == [0; BLOCK]) {
            return self.file.set_len(end).at(&self.path);
        }
        budget::admit(self.budget.as_ref(), &self.file, data.len()).at(&self.path)?;
        self.file.write_all_at(data, start).at(&self.path)
    }

    /// Writes the metadata of `tree`, whose files were stored in this image.
    pub(crate) fn seal(&mut self, tree: &Tree) -> Result<(), Error> {
        self.unseal()?;
        let start = self.blocks;
        let (table, count) = inodes::table(tree, self)?;
        let table = self.store(&mut &table[..], table.len() as u64)?;
        let superblock = format::superblock(inodes::ROOT_NID, count, self.blocks, table.block);
        self.flush()?;
        self.sealed_at = Some(start);
        self.file.write_all_at(&superblock, format::SUPERBLOCK_OFFSET).at(&self.path)
    }

    fn unseal(&mut self) -> Result<(), Error> {
        let Some(start) = self.sealed_at.take() else { return Ok(()) };
        self.blocks = start;
        self.file.set_len(offset(start)).at(&self.path)
    }

    /// Erases the contents of the files that `tree` no longer has, which frees their room too.
    pub(crate) fn erase_unused(&mut self, tree: &Tree) -> Result<(), Error> {
        self.unseal().and_then(|()| self.flush())?;
        let mut used = inodes::extents(tree);
        used.push(Extent { block: self.blocks, size: 0 });
        used.sort_by_key(|extent| (extent.block, extent.size));
        let mut end = offset(1);
        for extent in used {
            let start = offset(extent.block);
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            if start > end && fallocate(&self.file, hole, end, start - end).is_err() {
                let erase = |at| self.file.write_all_at(&[0; BLOCK], at);
                (end..start).step_by(BLOCK).try_for_each(erase).at(&self.path)?;
            }
            end = start + extent.size.next_multiple_of(BLOCK as u64);
        }
        Ok(())
    }
}

/// An image that this module wrote, open for reading.
pub(crate) struct Sealed {
    file: Arc<File>,
    tree: Tree,
}

impl Sealed {
    pub(crate) fn read(path: &Path) -> Result<Self, Error> {
        let file = File::open(path).at(path)?;
        Ok(Self { tree: read::tree(&file).at(path)?.0, file: file.into() })
    }
}

impl Files for Sealed {
    fn tree(&self) -> &Tree {
        &self.tree
    }

    fn open(&self, file: Extent) -> Result<Box<dyn Read + '_>, Error> {
        Ok(Box::new(Region::new(self.file.clone(), offset(file.block), file.size)))
    }
}

impl Store for Image {
    fn store(&mut self, contents: &mut dyn Read, size: u64) -> Result<Extent, Error> {
        self.unseal()?;
        limits::CONTENTS.check(offset(self.blocks).saturating_add(size))?;
        let extent = Extent { block: self.blocks, size };
        let mut remaining = size;
        while remaining > 0 {
            let room = &mut self.buffer[self.buffered..];
            let used = remaining.min(room.len() as u64) as usize;
            let padded = used.next_multiple_of(BLOCK);
            contents.read_exact(&mut room[..used]).map_err(|error| match error.kind() {
                ErrorKind::UnexpectedEof => Error::Archive("it ends in the middle of a file".into()),
                _ => malformed(error),
            })?;
            room[used..padded].fill(0);
            remaining -= used as u64;
            self.buffered += padded;
            self.blocks += (padded / BLOCK) as u32;
            if self.buffered == BUFFER_BYTES {
                self.flush()?;
            }
        }
        Ok(extent)
    }
}
