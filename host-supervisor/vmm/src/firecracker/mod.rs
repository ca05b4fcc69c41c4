//! The Firecracker back end.

mod api;
mod command;
mod control;
mod download;
pub mod install;
mod paths;
mod requests;
mod socket_watch;

pub use self::command::command;
pub use self::control::{capture, recover, replace_image, rescan_disk, resume, start};
pub use self::paths::vsock_path;
