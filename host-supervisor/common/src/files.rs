//! Large sparse files: copying, merging, hashing and committing them.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, IoSliceMut, Read};
use std::num::NonZero;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::Path;

use rustix::fs::{Advice, FallocateFlags, Mode, OFlags, SeekFrom, fadvise, fallocate, ioctl_ficlone, seek};
use rustix::io::{Errno, ReadWriteFlags, preadv2};
use sha2::{Digest, Sha256};

use crate::space::ensure_room;

pub const PAGE: u64 = 4096;
const READ_BYTES: u64 = 1 << 20;
/// The kernel cuts a longer request down to the disk's read-ahead, of which this is the default.
const READ_AHEAD: u64 = 128 << 10;

/// The parts of a file that are not holes.
pub fn data_ranges(file: &File) -> io::Result<Vec<Range<u64>>> {
    data_ranges_within(file, 0..u64::MAX, u64::MAX)
}

/// As [`data_ranges`], for one part of a file. It stops once it has found over `max_bytes`.
pub fn data_ranges_within(file: &File, part: Range<u64>, max_bytes: u64) -> io::Result<Vec<Range<u64>>> {
    let mut ranges = Vec::new();
    let mut offset = part.start;
    let mut bytes = 0;
    while bytes <= max_bytes {
        let start = match seek(file, SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => break,
            Ok(start) if start >= part.end => break,
            start => start?,
        };
        offset = seek(file, SeekFrom::Hole(start))?.min(part.end);
        bytes += offset - start;
        ranges.push(start..offset);
    }
    Ok(ranges)
}

/// Says whether the start of a file's data is in the page cache.
pub fn is_cached(path: &Path) -> io::Result<bool> {
    let file = File::open(path)?;
    let start = seek(&file, SeekFrom::Data(0))?;
    Ok(preadv2(&file, &mut [IoSliceMut::new(&mut [0])], start, ReadWriteFlags::NOWAIT) != Err(Errno::AGAIN))
}

/// Starts to read the first `limit` bytes of these ranges, or else of a file's data, into the page cache.
pub fn prefetch(path: &Path, ranges: Option<Vec<Range<u64>>>, mut limit: u64) -> io::Result<()> {
    let file = File::open(path)?;
    for range in ranges.map_or_else(|| data_ranges(&file), Ok)? {
        let len = (range.end - range.start).min(limit);
        limit -= len;
        for offset in (range.start..range.start + len).step_by(READ_AHEAD as usize) {
            fadvise(&file, offset, NonZero::new(READ_AHEAD.min(range.end - offset)), Advice::WillNeed)?;
        }
    }
    Ok(())
}

/// Copies a range of `from` to `offset` in `to`. The two share the blocks, where the file system has reflinks.
pub fn copy_range(from: &File, range: Range<u64>, mut to: &File, offset: u64) -> io::Result<()> {
    let len = range.end - range.start;
    seek(from, SeekFrom::Start(range.start))?;
    seek(to, SeekFrom::Start(offset))?;
    if io::copy(&mut from.take(len), &mut to)? == len {
        Ok(())
    } else {
        Err(io::ErrorKind::UnexpectedEof.into())
    }
}

/// Passes the bytes in `ranges` to `visit`, a piece at a time, each with its offset.
pub fn read_ranges(
    file: &File,
    ranges: &[Range<u64>],
    visit: &mut dyn FnMut(u64, &[u8]) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = vec![0; total_len(ranges).min(READ_BYTES) as usize];
    for range in ranges {
        for offset in range.clone().step_by(READ_BYTES as usize) {
            let piece = &mut buffer[..READ_BYTES.min(range.end - offset) as usize];
            file.read_exact_at(piece, offset)?;
            visit(offset, piece)?;
        }
    }
    Ok(())
}

/// Makes a range read as zeros: by a hole, where the file system has them.
pub fn punch_hole(file: &File, range: Range<u64>) -> io::Result<()> {
    match fallocate(
        file,
        FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
        range.start,
        range.end - range.start,
    ) {
        Err(Errno::OPNOTSUPP) => {
            range.step_by(PAGE as usize).try_for_each(|offset| file.write_all_at(&[0; PAGE as usize], offset))
        }
        punched => Ok(punched?),
    }
}

pub fn is_zero(page: &[u8]) -> bool {
    page == &[0; PAGE as usize][..page.len()]
}

pub fn total_len(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

/// A reflink where the file system has them, and otherwise a copy that keeps the holes.
pub fn clone(from: &Path, to: &Path) -> io::Result<File> {
    clone_open(&File::open(from)?, to)
}

pub fn clone_open(from: &File, to: &Path) -> io::Result<File> {
    let to = File::create_new(to)?;
    if ioctl_ficlone(&to, from).is_err() {
        let ranges = data_ranges(from)?;
        ensure_room(&to, total_len(&ranges))?;
        to.set_len(from.metadata()?.len())?;
        ranges.into_iter().try_for_each(|range| copy_range(from, range.clone(), &to, range.start))?;
    }
    Ok(to)
}

pub fn has_reflinks(folder: &Path) -> io::Result<bool> {
    Ok(ioctl_ficlone(tempfile::tempfile_in(folder)?, tempfile::tempfile_in(folder)?).is_ok())
}

/// Whether holes tell exactly which pages were written, even pages of zeros. On ZFS they don't.
pub fn holes_are_exact(folder: &Path) -> io::Result<bool> {
    let file = tempfile::tempfile_in(folder)?;
    file.set_len(1024 * PAGE)?;
    file.write_all_at(&[0; PAGE as usize], 3 * PAGE)?;
    file.sync_data()?;
    Ok(matches!(&data_ranges(&file)?[..], [only] if *only == (3 * PAGE..4 * PAGE)))
}

/// What a folder's files take, counting blocks that they share with others.
pub fn size_on_disk(folder: &Path) -> u64 {
    fs::read_dir(folder)
        .into_iter()
        .flatten()
        .filter_map(|entry| Some(entry.ok()?.metadata().ok()?.blocks() * 512))
        .sum()
}

/// Visits each plain file under a folder. Those that go meanwhile are left out.
pub fn walk(folder: &Path, visit: &mut dyn FnMut(&Path, &fs::Metadata)) {
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        match entry.metadata() {
            Ok(found) if found.is_dir() => walk(&entry.path(), visit),
            Ok(found) if found.is_file() => visit(&entry.path(), &found),
            _ => {}
        }
    }
}

/// Writes `data` into a hole, and leaves the hole wherever a whole page is zero.
pub fn write_sparsely(file: &File, data: &[u8], offset: u64) -> io::Result<()> {
    let pages: Vec<bool> = data.chunks(PAGE as usize).map(|page| !is_zero(page)).collect();
    let mut start = 0;
    for run in pages.chunk_by(|a, b| a == b) {
        let end = data.len().min(start + run.len() * PAGE as usize);
        if run[0] {
            file.write_all_at(&data[start..end], offset + start as u64)?;
        }
        start = end;
    }
    Ok(())
}

/// Opens what a VMM wrote, which may be a link, a FIFO or a device in disguise.
pub fn open_untrusted(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(path, flags, Mode::empty())?);
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a plain file")) }
}

pub fn sha256(path: &Path) -> io::Result<String> {
    let mut reader = BufReader::with_capacity(1 << 20, File::open(path)?);
    let mut hash = Sha256::new();
    while let data @ [_, ..] = reader.fill_buf()? {
        hash.update(data);
        let len = data.len();
        reader.consume(len);
    }
    Ok(hex::encode(hash.finalize()))
}

pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

/// Makes a file read-only, and for any user, since each VMM has its own. The home's mode keeps others out.
pub fn share(path: &Path) -> io::Result<()> {
    let executable = fs::metadata(path)?.permissions().mode() & 0o100 != 0;
    fs::set_permissions(path, Permissions::from_mode(if executable { 0o555 } else { 0o444 }))
}

pub fn share_all(folder: &Path) -> io::Result<()> {
    fs::read_dir(folder)?.try_for_each(|entry| share(&entry?.path()))
}

/// Makes a finished folder's files shareable and durable, then moves it to `destination` in one step.
pub fn commit(folder: &Path, destination: &Path) -> io::Result<()> {
    share_all(folder)?;
    fs::read_dir(folder)?.try_for_each(|entry| sync(&entry?.path()))?;
    sync(folder)?;
    fs::rename(folder, destination)?;
    sync(destination.parent().unwrap_or(destination))
}

/// Removes a folder that nothing needs. A failure is only logged: the next start tries again.
pub fn discard(folder: &Path) {
    match fs::remove_dir_all(folder) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            tracing::warn!("removing {}: {error}", folder.display())
        }
        _ => {}
    }
}

#[test]
fn sparse_writes_and_clones_keep_the_bytes() {
    let folder = tempfile::tempdir().unwrap();
    let original = folder.path().join("a");
    let copy = folder.path().join("b");
    let data = [vec![0; 8192], vec![1; 10], vec![0; 20_000], vec![2; 5]].concat();
    write_sparsely(&File::create(&original).unwrap(), &data, 0).unwrap();
    clone(&original, &copy).unwrap();
    assert_eq!(fs::read(copy).unwrap(), data);
}
