//! Sandboxes. One task owns each, and everyone else holds a [`Sandbox`]: a handle that sends the task requests
//! and watches its state. `task` explains how that works.

mod decision;
mod handle;
mod health;
mod hooks;
mod idle;
mod metrics;
mod migration;
mod request;
mod resize;
mod restore;
mod rewind;
mod save;
mod task;
#[cfg(test)]
mod task_tests;
mod view;

pub use self::handle::{GuestHandle, Sandbox};
pub(crate) use self::hooks::Hooks;
pub use self::request::Request;
pub(crate) use self::task::{Dependencies, Initial, Origin};
pub use self::view::View;
