//! The host's own limits, which bind the operator too.

use airlock_common::config::Limits;
use airlock_common::error::{Error, Result, error};
use airlock_common::home::Home;
use airlock_common::procfs;

use super::resource::{RETRY_AFTER, at_capacity};

/// A guest's memory costs the host nothing until it is written, and most of it never is.
const OVERCOMMIT: u64 = 4;

/// The most that the sizes of all running guests may come to.
pub fn memory_limit(limits: &Limits) -> u64 {
    limits.memory.map_or_else(|| procfs::total_memory().saturating_mul(OVERCOMMIT), |limit| limit.0)
}

pub(crate) fn check_free(home: &Home, limits: &Limits, needs_disk: bool) -> Result<()> {
    if needs_disk && home.free_space().is_ok_and(|free| free < limits.free_disk.0) {
        return Err(disk_is_full());
    }
    if procfs::available_memory() < limits.free_memory.0 {
        return Err(at_capacity("the host's memory is full; pause or remove a sandbox"));
    }
    Ok(())
}

/// Says whether the host is well clear of its limits.
pub(crate) fn has_room_to_spare(home: &Home, limits: &Limits) -> bool {
    procfs::available_memory() / 2 > limits.free_memory.0
        && home.free_space().is_ok_and(|free| free / 2 > limits.free_disk.0)
}

pub(crate) fn disk_is_full() -> Error {
    error!(Exhausted, "the host's disk is full; free some space").with_retry_after(RETRY_AFTER)
}
