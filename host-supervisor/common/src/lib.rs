//! What every part of Airlock's host side uses: errors, the home, the config, and small tools.
//!
//! Its items are internal to Airlock, except for those that `airlock-client` re-exports.

pub mod api_level;
pub mod block_store;
pub mod checksums;
pub mod config;
pub mod crash;
pub mod error;
pub mod extents;
pub mod fence;
pub mod files;
pub mod heap;
pub mod home;
pub mod ids;
pub mod job;
pub mod key_files;
pub mod link;
pub mod locks;
pub mod procfs;
pub mod progress;
pub mod refusal;
pub mod socket;
pub mod space;
pub mod spawn;
pub mod task;
pub mod text;
pub mod token_bucket;
pub mod units;

/// The owner of all that is made through the Unix socket.
pub const OPERATOR: &str = "operator";
