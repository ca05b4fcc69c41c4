//! Templates: a name for an image, and snapshots of that image freshly booted.

mod boot;
mod boot_cache;
mod build;
mod build_vm;
mod builder_memory;
mod builtin;
mod cache;
mod cache_mounts;
mod catalog;
mod debian;
mod download;
mod kernel;
mod output;
mod registries;
mod request;
mod scrub;
mod sdk;
mod service;
mod step;
mod step_mounts;
mod step_vm;
mod warm;

pub(crate) use self::boot_cache::BootSnapshot;
pub(crate) use self::build_vm::{BuildVms, Payer, build_stopped};
pub(crate) use self::builtin::BuiltIn;
pub use self::builtin::{BASE, is_built_in, is_built_in_record, is_reserved};
pub use self::cache::cache_folder;
pub(crate) use self::cache::stale_cache;
pub(crate) use self::kernel::debian_images;
pub use self::request::{BuildRequest, Source};
pub(crate) use self::sdk::inherited_size;
pub use self::sdk::{SdkBuild, in_login_shell};
pub use self::service::Templates;
pub(crate) use self::step::step_size;
