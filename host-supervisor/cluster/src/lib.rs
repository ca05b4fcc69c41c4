//! Several hosts that act as one, through etcd and a bucket. docs/cluster.md tells how. It is internal to Airlock.
//!
//! Only keys and their owners' things are the cluster's. The operator's stay on their host.
//!
//! A node starts in two steps. [`Connection::open`] gives the core its shared records and its bucket. Once the
//! supervisor is open, [`Connection::join`] takes a lease and gives a [`LocalNode`], which is the core's
//! [`Cluster`](airlock_core::cluster::Cluster).

mod admission;
mod bucket;
mod claims;
mod connection;
mod drain;
mod etcd;
mod fork;
mod format;
mod local_node;
mod membership;
mod mirror;
mod ownership;

mod peer_listener;
mod peer_rpc;
mod peers;
mod placement;
mod records;
mod retries;
mod service;
mod storage;
mod tally;
mod usage;

pub use self::connection::Connection;
pub use self::local_node::LocalNode;
pub use self::peer_listener::PeerListener;
pub use self::placement::{Load, Node};
