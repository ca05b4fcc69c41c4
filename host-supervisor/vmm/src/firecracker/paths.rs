//! A snapshot stores the paths of its drives and socket, so every VM uses the same names, relative to a
//! root folder of its own.

use std::path::PathBuf;

use crate::metadata::VmMetadata;

pub const API_SOCKET: &str = "api.sock";
pub const VSOCK_SOCKET: &str = "vsock.sock";
pub const IMAGE: &str = "image";
pub const DISK: &str = "disk";
pub const KERNEL: &str = "kernel";
pub const INITRAMFS: &str = "initramfs";
/// A restore reads these two.
pub const STATE: &str = "state";
pub const MEMORY: &str = "memory";
/// A snapshot writes these two.
pub const SAVED_STATE: &str = "saved-state";
pub const SAVED_MEMORY: &str = "saved-memory";

/// The jailer chooses this path, given the VM's folder as its base.
pub fn root(vm: &VmMetadata) -> PathBuf {
    vm.folder.join("firecracker").join(&vm.id).join("root")
}

pub fn vsock_path(vm: &VmMetadata) -> PathBuf {
    root(vm).join(VSOCK_SOCKET)
}
