//! The HTTP and gRPC servers that the front ends and a cluster's nodes use. It is internal to Airlock.

mod connections;
mod grpc;
mod message;
mod proxy;
mod server;

pub use self::connections::Connection;
pub use self::grpc::serve_grpc;
pub use self::message::{authority, conceal, header, hold_until_sent, host_of, len_in_memory, status_of};
pub use self::proxy::{Forwarded, Forwarder, HeldWhileUpgraded, PendingUpgrade, Site, pass_on};
pub use self::server::{Handler, Responding, serve};
