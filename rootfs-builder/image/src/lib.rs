//! Kernels, initramfs archives, root images and empty disks for Airlock's guests.
//!
//! A root comes from Debian, an OCI image or a Dockerfile. Every call blocks, and none needs root.

mod archive;
mod base;
mod budget;
mod build;
mod cache;
mod config;
mod context;
mod debian;
mod digest;
mod docker;
mod erofs;
mod error;
mod ext4;
#[cfg(fuzzing)]
pub mod fuzzing;
mod host;
mod initramfs;
mod interpreter;
mod kernel;
mod limits;
mod memory;
mod mount;
mod oci;
pub mod recipe;
mod region;
mod root;
mod tools;
mod tree;

pub use airlock_protocol::image_source::{anchor_reference, docker_config};
pub use base::{BASE_RECIPE, build_base, build_kernel};
pub use budget::Budget;
pub use build::{Builder, Inputs, Rootfs, Tally, set_budget, set_registries, write_with_modules};
pub use config::Config;
pub use debian::{Debian, DebianBuild, Installer};
pub use docker::docker_recipe;
pub use error::Error;
pub use ext4::create_disk;
pub use host::{Host, Run, Template};
pub use initramfs::write_initramfs;
pub use interpreter::{build_interpreter, interpreter_recipe};
pub use kernel::copy_kernel;
pub use memory::with_memory_budget;
pub use mount::{CacheMount, Mount, MountFiles, MountKind, RunOptions, SecretMount};
pub use oci::{RegistrySettings, Sources, registry_of};
pub use recipe::Recipe;
pub use recipe::dockerfile::Dockerfile;
pub use tools::missing_tools;

/// The kernel, as an ELF file.
pub const KERNEL_FILE: &str = "vmlinux";
/// A newc archive of the modules that the agent loads, as `modules/NN-name.ko` in load order.
pub const MODULES_FILE: &str = "modules.cpio";
/// The read-only root image.
pub const ROOT_FILE: &str = "root.erofs";

type Progress<'a> = &'a (dyn Fn(&str) + Sync);
