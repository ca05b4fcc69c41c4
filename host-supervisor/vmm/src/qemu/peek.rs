//! Reads another process's memory, several times as fast as `/proc/PID/mem` does.

#![allow(unsafe_code)]

/// Fills `buffer` from that address. Returns false if it could not, as when only the process's own user may.
pub fn peek(pid: u32, address: u64, buffer: &mut [u8]) -> bool {
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote =
        libc::iovec { iov_base: std::ptr::without_provenance_mut(address as usize), iov_len: buffer.len() };
    // SAFETY: the kernel writes only to `buffer`, which is borrowed exclusively, and checks the remote address.
    let len = unsafe { libc::process_vm_readv(pid as i32, &local, 1, &remote, 1, 0) };
    usize::try_from(len) == Ok(buffer.len())
}
