//! Writes a new file with direct I/O. An upload is synced anyway, and cached pages would cost the host
//! memory and make every snapshot larger.

use std::fs::File;
use std::io::{self, Write};

use nix::fcntl::{FcntlArg, OFlag, fcntl};

use crate::job::Pipe;

/// A direct write's address, offset and length must be multiples of this.
const ALIGNMENT: usize = 4096;
/// A file's tail that is smaller than this goes through the page cache.
const DIRECT_WRITE_SIZE: usize = 1 << 20;

/// Writes `start`, and then the rest of the pipe's input.
pub fn fill(file: &mut File, start: &[u8], pipe: &mut Pipe) -> io::Result<()> {
    let flags = OFlag::from_bits_retain(fcntl(&file, FcntlArg::F_GETFL)?);
    let mut buffer = Vec::<u8>::with_capacity(ALIGNMENT + DIRECT_WRITE_SIZE);
    let padding = buffer.as_ptr().align_offset(ALIGNMENT);
    buffer.resize(padding, 0);
    let mut append = |mut data: &[u8]| {
        while let Some((last, rest)) = data.split_at_checked(padding + DIRECT_WRITE_SIZE - buffer.len()) {
            buffer.extend_from_slice(last);
            // A file system without direct I/O falls back to the page cache.
            let _ = fcntl(&file, FcntlArg::F_SETFL(flags | OFlag::O_DIRECT));
            file.write_all(&buffer[padding..])?;
            buffer.truncate(padding);
            data = rest;
        }
        buffer.extend_from_slice(data);
        io::Result::Ok(())
    };
    append(start)?;
    while let Some(data) = pipe.receive()? {
        append(&data)?;
    }
    fcntl(&file, FcntlArg::F_SETFL(flags))?;
    file.write_all(&buffer[padding..])
}
