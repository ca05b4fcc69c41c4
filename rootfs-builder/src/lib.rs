//! Kernels, initramfs archives, root images and empty disks for Airlock's guests.
//!
//! This crate is `airlock-image` with the guest agent embedded. They are apart so that an edit to the agent
//! rebuilds only this one and the binaries.

use std::path::Path;

pub use airlock_image::*;

/// The static guest agent.
pub const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));

/// Writes an uncompressed initramfs: the contents of `modules` (a `MODULES_FILE`), the agent as `/init`, and
/// `/dev/console`.
pub fn write_initramfs(modules: &Path, out: &Path) -> Result<(), Error> {
    airlock_image::write_initramfs(modules, AGENT, out)
}
