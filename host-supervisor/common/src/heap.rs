//! Keeps the supervisor's memory near what it uses. Left alone, glibc holds on to a busy hour's buffers, in up
//! to eight arenas for each CPU.

#![allow(unsafe_code)]

use std::time::Duration;

const MAX_ARENAS: usize = 4;
/// Left to itself, glibc raises this to twice the largest buffer that was ever freed. [`trim`] can't make up for
/// that, since it leaves the free end of every arena but the first.
const MAX_FREE_END_BYTES: libc::c_int = 2 << 20;
/// Setting the limit above fixes this one too, and its default would map each chunk of a transfer anew.
const MIN_MAPPED_BYTES: libc::c_int = 2 << 20;
const TRIM_INTERVAL: Duration = Duration::from_secs(60);

/// Call it before any thread starts.
pub fn set_limits() {
    let arenas = crate::procfs::cpus().min(MAX_ARENAS) as libc::c_int;
    for (option, value) in [
        (libc::M_ARENA_MAX, arenas),
        (libc::M_TRIM_THRESHOLD, MAX_FREE_END_BYTES),
        (libc::M_MMAP_THRESHOLD, MIN_MAPPED_BYTES),
    ] {
        // SAFETY: it takes only numbers, and no other thread is in the allocator.
        unsafe { libc::mallopt(option, value) };
    }
}

/// Gives the free pages back to the kernel.
pub fn trim() {
    // SAFETY: it takes only a number, and locks each arena that it works on.
    unsafe { libc::malloc_trim(0) };
}

pub async fn trim_periodically() {
    loop {
        tokio::time::sleep(TRIM_INTERVAL).await;
        tokio::task::block_in_place(trim);
    }
}
