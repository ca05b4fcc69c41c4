//! Keeps the supervisor's memory near what it uses. Left alone, glibc holds on to a busy hour's buffers, in up
//! to eight arenas for each CPU.

#![allow(unsafe_code)]

use std::time::Duration;

const MAX_ARENAS: usize = 4;
const TRIM_INTERVAL: Duration = Duration::from_secs(60);

/// Call it before any thread starts.
pub fn limit_arenas() {
    let arenas = crate::procfs::cpus().min(MAX_ARENAS) as libc::c_int;
    // SAFETY: it takes only numbers, and no other thread is in the allocator.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, arenas) };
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
