//! Tunes glibc's allocator, since a page fault in a guest costs more than copying the page.

#![allow(unsafe_code)]

/// A transfer's buffers stay below this, and so are used again without a fault.
const KEPT_BYTES: libc::c_int = 4 << 20;

/// Call it before any thread starts.
pub fn keep_buffers() {
    for option in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: it takes only numbers, and no other thread is in the allocator.
        unsafe { libc::mallopt(option, KEPT_BYTES) };
    }
    // SAFETY: as above. Only the first arena can be trimmed in full.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

pub fn trim() {
    // SAFETY: it takes only a number, and locks the arena.
    unsafe { libc::malloc_trim(0) };
}
