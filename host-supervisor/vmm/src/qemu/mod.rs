//! QEMU with software emulation. It is handed descriptors, and opens nothing in the home.

mod command;
mod control;
mod memory;
mod peek;
mod qmp;

pub use self::command::{command, locate, socket_path};
pub use self::control::{capture, read_baseline, replace_image, resize_disk, resume, wait_until_loaded};
