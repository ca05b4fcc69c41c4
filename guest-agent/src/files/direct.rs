//! The two calls that a direct read needs, and that have no safe form.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::AsRawFd;
use std::ptr;

/// Says whether the page at `offset` is cached, which only a mapping shows through an overlay. A file that can't be
/// mapped counts as cached.
pub fn has_page(file: &File, offset: u64) -> bool {
    let Ok(offset) = offset.try_into() else { return true };
    // SAFETY: this makes a new mapping, which nothing reads.
    let page = unsafe {
        libc::mmap(ptr::null_mut(), 1, libc::PROT_NONE, libc::MAP_SHARED, file.as_raw_fd(), offset)
    };
    if page == libc::MAP_FAILED {
        return true;
    }
    let mut is_cached = 1;
    // SAFETY: the mapping is one page, for which the first call writes one byte. Nothing uses it after the second.
    unsafe {
        libc::mincore(page, 1, &mut is_cached);
        libc::munmap(page, 1);
    }
    is_cached & 1 == 1
}

/// Appends up to `len` bytes of the file, without zeroing the buffer first.
pub fn read_onto(file: &File, buffer: &mut Vec<u8>, len: usize) -> rustix::io::Result<usize> {
    let len = rustix::io::read(file, &mut buffer.spare_capacity_mut()[..len])?.0.len();
    // SAFETY: the read has initialised that much of the spare room.
    unsafe { buffer.set_len(buffer.len() + len) };
    Ok(len)
}
