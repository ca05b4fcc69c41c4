//! The host's side of volumes: folder trees that guests mount. It is internal to Airlock.
//!
//! Every request names its file by a path, and nothing stays open between requests. So the host has no state that a
//! fork, a rollback or a restart could lose, and a guest can't make it hold a file. The agent keeps the table of open
//! files, which goes into the guest's snapshots.
//!
//! | Module | Job |
//! |---|---|
//! | `resolve` | Turns a guest's path into a descriptor that is beneath the root, by the kernel's own checks |
//! | `attributes` | What a guest sees of a file, and who owns it |
//! | `listing` | Reads folders, and walks trees |
//! | `usage` | Counts a volume's bytes against its size, under a lock that all nodes share |
//! | `journal` | Keeps a change from being made twice, when its reply was lost |
//! | `changes`, `tree` | Does one request |
//! | `session`, `server` | Answers one guest's requests, in order and within its rates |
//! | [`files`] | Whole files and trees, for the HTTP API |
//! | [`folder`] | Makes and removes a volume's folder |

mod attributes;
mod changes;
pub mod files;
pub mod folder;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod journal;
mod listing;
mod resolve;
mod server;
mod session;
#[cfg(test)]
mod tests;
mod tree;
mod usage;

pub use rustix::io::Errno;

pub use self::server::{Rates, Server};
pub use self::session::Export;
pub use self::tree::{Source, Tree};
