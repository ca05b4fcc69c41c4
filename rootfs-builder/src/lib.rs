//! Kernels, initramfs archives, root images and empty disks for Airlock's guests.
//!
//! This crate is `airlock-image` with the guest agent embedded. They are apart so that an edit to the agent
//! rebuilds only this one and the binaries.

use std::path::Path;

pub use airlock_image::{
    BASE_RECIPE, Builder, Config, Debian, Error, Host, Inputs, KERNEL_FILE, MODULES_FILE, ROOT_FILE, Recipe,
    Rootfs, Run, Sources, Tally, Template, anchor_reference, build_base, build_interpreter, build_kernel,
    copy_kernel, create_disk, docker_config, interpreter_recipe, missing_tools, recipe, registry_of,
};

/// The static guest agent.
pub const AGENT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/agent"));

/// Writes an uncompressed initramfs: the contents of `modules` (a `MODULES_FILE`), the agent as `/init`, and
/// `/dev/console`.
pub fn write_initramfs(modules: &Path, out: &Path) -> Result<(), Error> {
    airlock_image::write_initramfs(modules, AGENT, out)
}
