//! Reads a serial port straight into a buffer's spare room. No safe call takes vectors of uninitialised memory.

#![allow(unsafe_code)]

use std::os::fd::{AsRawFd, OwnedFd};

use bytes::BytesMut;
use nix::errno::Errno;

/// The driver returns at most one page for each vector of a read.
pub const PAGE_SIZE: usize = 4096;
const MAX_PAGES: usize = 17;

/// Appends up to `wanted` bytes, rounded up to whole pages, in one system call.
pub fn read(port: &OwnedFd, buffer: &mut BytesMut, wanted: usize) -> nix::Result<usize> {
    let count = wanted.div_ceil(PAGE_SIZE).clamp(1, MAX_PAGES);
    buffer.reserve(count * PAGE_SIZE);
    let mut vectors = [libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 }; MAX_PAGES];
    for (vector, page) in vectors.iter_mut().zip(buffer.spare_capacity_mut().chunks_exact_mut(PAGE_SIZE)) {
        *vector = libc::iovec { iov_base: page.as_mut_ptr().cast(), iov_len: PAGE_SIZE };
    }
    // SAFETY: the first `count` vectors are pages of the buffer's spare room.
    let len =
        Errno::result(unsafe { libc::readv(port.as_raw_fd(), vectors.as_ptr(), count as libc::c_int) })?;
    // SAFETY: the kernel fills the vectors in order, and they are adjacent, so that many bytes are initialised.
    unsafe { buffer.set_len(buffer.len() + len as usize) };
    Ok(len as usize)
}
