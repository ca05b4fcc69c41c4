//! The HTTP plumbing that the E2B API and a cluster's nodes share. It is internal to Airlock.

mod proxy;
mod server;

pub use self::proxy::{Forwarded, Forwarder, PendingUpgrade};
pub use self::server::{Handler, Responding, serve};
