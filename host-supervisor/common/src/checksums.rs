//! Checksums for a snapshot's files, which cost only what has changed.
//!
//! `NAME.sums` holds the little-endian XXH3-64 of each page of `NAME`, or zero for a page of zeros. So it has holes
//! where the file has, and a clone of the file needs only a patched clone of it. Snapshots of the first release have
//! no such files.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use crate::extents;
use crate::files::{self, PAGE};

const SUM_BYTES: u64 = 8;

pub fn path_for(file: &Path) -> PathBuf {
    file.with_extension("sums")
}

pub fn of_page(page: &[u8]) -> u64 {
    if files::is_zero(page) { 0 } else { xxhash_rust::xxh3::xxh3_64(page).max(1) }
}

/// Gives each page of `data`, which is at `offset`, with its own offset.
pub fn pages(offset: u64, data: &[u8]) -> impl Iterator<Item = (u64, &[u8])> {
    (offset..).step_by(PAGE as usize).zip(data.chunks(PAGE as usize))
}

fn table_len(file_len: u64) -> u64 {
    file_len.div_ceil(PAGE) * SUM_BYTES
}

/// A file, open for reading, with its checksums if it has them.
pub struct ChecksummedFile {
    pub file: File,
    len: u64,
    sums: Option<File>,
}

impl ChecksummedFile {
    /// Fails if the file's size is not the one that its checksums were made for.
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let len = file.metadata()?.len();
        let sums = match File::open(path_for(path)) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            sums => Some(sums?),
        };
        match &sums {
            Some(sums) if sums.metadata()?.len() != table_len(len) => {
                Err(io::Error::other("its size does not match its checksums"))
            }
            _ => Ok(Self { file, len, sums }),
        }
    }

    /// Returns each page's checksum.
    pub fn load(&self) -> io::Result<Vec<u64>> {
        let mut all = vec![0; self.len.div_ceil(PAGE) as usize];
        match &self.sums {
            Some(sums) => files::read_ranges(sums, &files::data_ranges(sums)?, &mut |offset, data| {
                let slots = all.iter_mut().skip((offset / SUM_BYTES) as usize);
                slots.zip(data.as_chunks().0).for_each(|(slot, sum)| *slot = u64::from_le_bytes(*sum));
                Ok(())
            }),
            None => self.sum(files::data_ranges(&self.file)?, &mut |offset, sum| {
                all[(offset / PAGE) as usize] = sum;
                Ok(())
            }),
        }?;
        Ok(all)
    }

    /// Reads all of the file, and fails at the first page that has changed. Returns false if it has no checksums.
    pub fn verify(&self) -> io::Result<bool> {
        let Some(sums) = &self.sums else { return Ok(false) };
        // A page that has become a hole must be noticed too.
        let covered = |sums: Range<u64>| sums.start / SUM_BYTES * PAGE..sums.end / SUM_BYTES * PAGE;
        let mut ranges = files::data_ranges(&self.file)?;
        ranges.extend(files::data_ranges(sums)?.into_iter().map(covered));
        let mut table = Table::new(sums.try_clone()?)?;
        self.sum(ranges, &mut |offset, sum| match u64::from_le_bytes(*table.slot(offset)?) == sum {
            true => Ok(()),
            false => Err(io::Error::other(format!("the page at byte {offset} does not match its checksum"))),
        })?;
        Ok(true)
    }

    /// Visits the offset and the checksum of each page that `ranges` touch, in order.
    fn sum(
        &self,
        ranges: Vec<Range<u64>>,
        visit: &mut dyn FnMut(u64, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let widen =
            |range: Range<u64>| range.start / PAGE * PAGE..range.end.next_multiple_of(PAGE).min(self.len);
        let ranges =
            extents::union(ranges.into_iter().map(widen).filter(|range| !range.is_empty()).collect());
        files::read_ranges(&self.file, &ranges, &mut |offset, data| {
            pages(offset, data).try_for_each(|(offset, page)| visit(offset, of_page(page)))
        })
    }

    /// Starts the checksums of a new copy of this file, which will be at `copy`.
    pub fn inherit(&self, copy: &Path) -> io::Result<Table> {
        let Some(sums) = &self.sums else {
            let mut table = Table::create(copy, self.len)?;
            self.sum(files::data_ranges(&self.file)?, &mut |offset, sum| table.set(offset, sum).map(drop))?;
            return Ok(table);
        };
        files::clone_open(sums, &path_for(copy))?;
        Table::new(File::options().read(true).write(true).open(path_for(copy))?)
    }

    /// Returns where this file may differ from `relative`, if they share blocks and that one has checksums.
    fn changes_since(&self, relative: &Self) -> Option<Vec<Range<u64>>> {
        relative.sums.as_ref().filter(|_| relative.len == self.len)?;
        let own = extents::of(&self.file).ok().filter(|own| own.iter().any(|e| e.shared_at.is_some()))?;
        Some(extents::differences(&own, &extents::of(&relative.file).ok()?))
    }
}

/// Writes a new file's checksums. Blocks that it shares with `relative`, which must never change, are not read.
pub fn write(path: &Path, relative: Option<&Path>) -> io::Result<()> {
    let new = ChecksummedFile::open(path)?;
    let relative = relative.and_then(|relative| ChecksummedFile::open(relative).ok());
    let Some((changed, relative)) = relative.and_then(|old| Some((new.changes_since(&old)?, old))) else {
        return new.inherit(path)?.flush();
    };
    let mut table = relative.inherit(path)?;
    new.sum(changed, &mut |offset, sum| table.set(offset, sum).map(drop))?;
    table.flush()
}

/// Links a file, and its checksums if it has them. Old checksums never stay beside the new file.
pub fn link(from: &Path, to: &Path) -> io::Result<()> {
    unlink(to)?;
    fs::hard_link(from, to)?;
    unless_missing(fs::hard_link(path_for(from), path_for(to)))
}

pub fn unlink(path: &Path) -> io::Result<()> {
    unless_missing(fs::remove_file(path_for(path)))?;
    unless_missing(fs::remove_file(path))
}

fn unless_missing(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
}

/// A file of checksums, of which one block is in memory. Blocks that don't change stay shared, or stay holes.
pub struct Table {
    file: File,
    len: u64,
    start: u64,
    block: Vec<u8>,
    is_dirty: bool,
}

impl Table {
    fn new(file: File) -> io::Result<Self> {
        Ok(Self { len: file.metadata()?.len(), file, start: 0, block: Vec::new(), is_dirty: false })
    }

    /// Starts the checksums of a file that is `len` zeros.
    pub fn create(path: &Path, len: u64) -> io::Result<Self> {
        let file = File::create_new(path_for(path))?;
        file.set_len(table_len(len))?;
        Self::new(file)
    }

    fn slot(&mut self, offset: u64) -> io::Result<&mut [u8; 8]> {
        let at = offset / PAGE * SUM_BYTES;
        if !(self.start..self.start + self.block.len() as u64).contains(&at) {
            self.flush()?;
            self.start = at / PAGE * PAGE;
            self.block.resize(PAGE.min(self.len.saturating_sub(self.start)) as usize, 0);
            self.file.read_exact_at(&mut self.block, self.start)?;
        }
        let slots = self.block.as_chunks_mut().0;
        slots.get_mut((at % PAGE / SUM_BYTES) as usize).ok_or_else(|| ErrorKind::UnexpectedEof.into())
    }

    /// Sets the checksum of the page at `offset`, and says whether that changed it.
    pub fn set(&mut self, offset: u64, sum: u64) -> io::Result<bool> {
        let has_changed = std::mem::replace(self.slot(offset)?, sum.to_le_bytes()) != sum.to_le_bytes();
        self.is_dirty |= has_changed;
        Ok(has_changed)
    }

    pub fn flush(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.is_dirty) {
            self.file.write_all_at(&self.block, self.start)?;
        }
        Ok(())
    }
}

#[test]
fn any_change_to_a_sparse_file_is_noticed() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("file");
    let far = 5000 * PAGE;
    let changes: [fn(&File) -> io::Result<()>; 6] = [
        |file| file.write_all_at(b"x", 1),
        |file| file.write_all_at(b"x", 2000 * PAGE),
        |file| file.write_all_at(b"x", 5000 * PAGE + 2),
        |file| files::punch_hole(file, 0..PAGE),
        |file| file.set_len(5000 * PAGE + 2),
        |file| file.set_len(PAGE),
    ];
    for change in changes {
        unlink(&path).unwrap();
        let file = File::create(&path).unwrap();
        file.write_all_at(b"first", 0).and_then(|()| file.write_all_at(b"last", far)).unwrap();
        let unsummed = ChecksummedFile::open(&path).unwrap();
        assert!(!unsummed.verify().unwrap());
        write(&path, None).unwrap();
        let summed = ChecksummedFile::open(&path).unwrap();
        assert!(summed.verify().unwrap() && summed.load().unwrap() == unsummed.load().unwrap());
        change(&file).unwrap();
        assert!(ChecksummedFile::open(&path).and_then(|changed| changed.verify()).is_err());
    }
}
