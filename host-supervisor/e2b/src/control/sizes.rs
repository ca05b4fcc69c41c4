//! The API's fields for a machine's size.

use airlock_common::units::MIB;
use airlock_vmm::Size;

/// The file system keeps up to this part of a disk for itself.
const OVERHEAD_DIVISOR: u64 = 16;

pub fn size(cpu_count: Option<u32>, memory_mb: Option<u32>) -> Size {
    Size {
        cpus: cpu_count.unwrap_or(0),
        memory_bytes: u64::from(memory_mb.unwrap_or(0)) * MIB,
        disk_bytes: 0,
    }
}

/// A template's files are not on its sandboxes' disks, so those start empty. Zero means the default size.
pub fn disk_with_room_for(mb: u32) -> u64 {
    let bytes = u64::from(mb) * MIB;
    Some(bytes + bytes / OVERHEAD_DIVISOR).filter(|&disk| disk > Size::DEFAULT.disk_bytes).unwrap_or(0)
}
