//! Implements file calls and file jobs. All of them run off the agent's main thread.

mod bulk;
pub mod changes;
mod details;
mod direct;
pub mod layer;
mod metadata;
pub mod ops;
mod put;
pub mod transfer;
mod user;
mod watch;
mod workspace;
mod write;

pub use self::user::as_user;
