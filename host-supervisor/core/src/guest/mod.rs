//! The host's side of the control link. The link may break at any time, and the guest may lie.

mod clock;
mod follower;
#[cfg(test)]
mod hostile_agent_tests;
mod link;
mod position;
mod relay;
mod rest;
mod samples;

pub(crate) use self::follower::Follower;
pub use self::link::{Guest, check_size};
pub(crate) use self::link::{identity, succeeded, within};
pub use self::relay::relay;
pub use self::samples::Sample;
pub(crate) use self::samples::{Meter, Series};
