//! The HTTP and gRPC servers that the front ends and a cluster's nodes use. It is internal to Airlock.

mod connections;
mod grpc;
mod proxy;
mod server;

pub use self::connections::Connection;
pub use self::grpc::serve_grpc;
pub use self::proxy::{Forwarded, Forwarder, HeldWhileUpgraded, PendingUpgrade};
pub use self::server::{Handler, Responding, serve};
