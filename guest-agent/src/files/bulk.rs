//! Moves a large file's bytes with direct I/O. That saves a copy, and cached pages would cost the host memory and make
//! every snapshot larger.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::thread::ScopedJoinHandle;

use airlock_protocol::guest::file_work::Range;
use bytes::Bytes;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;

use super::direct;
use crate::job::Pipe;

/// A direct read's or write's address, offset and length must be multiples of this.
const ALIGNMENT: usize = 4096;
/// A file's tail that is smaller than this goes through the page cache.
const DIRECT_WRITE_SIZE: usize = 1 << 20;
/// A sync begins after this many writes, so that the one that ends an upload has little left to do.
const WRITES_PER_SYNC: usize = 8;
/// A smaller file is likely to be read again.
const MIN_DIRECT_READ: u64 = 8 << 20;

/// A file system without direct I/O goes on with the page cache.
fn set_direct(file: &File, is_direct: bool) -> io::Result<()> {
    let mut flags = OFlag::from_bits_retain(fcntl(file, FcntlArg::F_GETFL)?);
    flags.set(OFlag::O_DIRECT, is_direct);
    let _ = fcntl(file, FcntlArg::F_SETFL(flags));
    Ok(())
}

/// Returns a buffer with `len` bytes of room, and the length of the padding that aligns them.
fn aligned_buffer(len: usize) -> (Vec<u8>, usize) {
    let mut buffer = Vec::<u8>::with_capacity(ALIGNMENT + len);
    let padding = buffer.as_ptr().align_offset(ALIGNMENT);
    buffer.resize(padding, 0);
    (buffer, padding)
}

/// Writes `start`, and then the rest of the pipe's input.
pub fn fill(file: &mut File, start: &[u8], pipe: &mut Pipe) -> io::Result<()> {
    let mut file = &*file;
    let (mut buffer, padding) = aligned_buffer(DIRECT_WRITE_SIZE);
    let mut writes = 0;
    let finish = |syncing: Option<ScopedJoinHandle<'_, io::Result<()>>>| {
        syncing.map_or(Ok(()), |syncing| syncing.join().expect("a sync does not panic"))
    };
    std::thread::scope(|scope| {
        let mut syncing = None;
        let mut append = |mut data: &[u8]| {
            while let Some((last, rest)) = data.split_at_checked(padding + DIRECT_WRITE_SIZE - buffer.len()) {
                buffer.extend_from_slice(last);
                if writes == 0 {
                    set_direct(file, true)?;
                }
                file.write_all(&buffer[padding..])?;
                buffer.truncate(padding);
                data = rest;
                writes += 1;
                if writes % WRITES_PER_SYNC == 0 && syncing.as_ref().is_none_or(ScopedJoinHandle::is_finished)
                {
                    finish(syncing.take())?;
                    syncing = std::thread::Builder::new().spawn_scoped(scope, move || file.sync_data()).ok();
                }
            }
            buffer.extend_from_slice(data);
            io::Result::Ok(())
        };
        append(start)?;
        while let Some(data) = pipe.receive()? {
            append(&data)?;
        }
        finish(syncing)
    })?;
    set_direct(file, false)?;
    file.write_all(&buffer[padding..])
}

/// Sends a range of a file as the pipe's output.
pub fn send(mut file: File, range: Range, pipe: &mut Pipe) -> io::Result<()> {
    if range.offset > 0 {
        file.seek(SeekFrom::Start(range.offset))?;
    }
    let mut remaining = range.length.unwrap_or(u64::MAX);
    let found = file.metadata()?;
    let expected = remaining.min(found.len().saturating_sub(range.offset));
    let piece = pipe.job.window() / 4;
    if found.is_file()
        && expected >= MIN_DIRECT_READ
        && range.offset.is_multiple_of(ALIGNMENT as u64)
        && !direct::has_page(&file, range.offset)
    {
        set_direct(&file, true)?;
        remaining -= send_direct(&file, expected / piece as u64, piece, pipe)?;
        set_direct(&file, false)?;
    }
    while remaining > 0 {
        let mut data = Vec::with_capacity(remaining.min(piece as u64) as usize);
        if rustix::io::read(&file, spare_capacity(&mut data))? == 0 {
            break;
        }
        remaining -= data.len() as u64;
        data.shrink_to_fit();
        pipe.send(data.into())?;
    }
    Ok(())
}

/// Sends up to `count` pieces, and returns their bytes. It stops early if the file shrinks, or refuses.
fn send_direct(file: &File, count: u64, piece: usize, pipe: &mut Pipe) -> io::Result<u64> {
    let mut sent = 0;
    for _ in 0..count {
        let (mut buffer, padding) = aligned_buffer(piece);
        let len = match direct::read_onto(file, &mut buffer, piece) {
            Ok(0) | Err(Errno::INVAL) => break,
            len => len?,
        };
        sent += len as u64;
        pipe.send(Bytes::from(buffer).split_off(padding))?;
    }
    Ok(sent)
}
