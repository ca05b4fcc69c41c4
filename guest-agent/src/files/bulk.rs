//! Fills a new file past the page cache. An upload is synced anyway, and cached pages would cost the host
//! memory and make every snapshot larger.

use std::fs::File;
use std::io::{self, Write};

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::job::Pipe;

/// What a direct write's memory, offset and length must be multiples of.
const ALIGNMENT: usize = 4096;
/// The size of each direct write. What is left at the end, and so any smaller file, goes through the cache.
const RUN: usize = 1 << 20;

/// Writes `start`, then all that the pipe brings.
pub fn fill(file: &mut File, start: &[u8], pipe: &mut Pipe) -> io::Result<()> {
    let flags = OFlag::from_bits_retain(fcntl(&file, FcntlArg::F_GETFL)?);
    let mut buffer = Vec::<u8>::with_capacity(ALIGNMENT + RUN);
    let padding = buffer.as_ptr().align_offset(ALIGNMENT);
    buffer.resize(padding, 0);
    let mut take = |mut data: &[u8]| {
        while let Some((last, rest)) = data.split_at_checked(padding + RUN - buffer.len()) {
            buffer.extend_from_slice(last);
            // A file system that refuses takes the run through its cache.
            let _ = fcntl(&file, FcntlArg::F_SETFL(flags | OFlag::O_DIRECT));
            file.write_all(&buffer[padding..])?;
            buffer.truncate(padding);
            data = rest;
        }
        buffer.extend_from_slice(data);
        io::Result::Ok(())
    };
    take(start)?;
    while let Some(data) = pipe.receive()? {
        take(&data)?;
    }
    fcntl(&file, FcntlArg::F_SETFL(flags))?;
    file.write_all(&buffer[padding..])
}
