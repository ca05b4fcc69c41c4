//! Sends a project into a sandbox, and merges the result back.
//!
//! The host keeps what it sent as a commit, the *base*, in a private repository: the *store*. The guest's agent
//! reports which files differ, and the host reads those into a second commit, the *result*. A patch is the
//! difference of the two, and `apply` is git's three-way merge of the result with the project as it is now.
//!
//! ```text
//!  project --send--> base ----------------+
//!     |                \--(guest)--> result --merge--> project
//!     +------------------------> project now --+
//! ```
//!
//! The host's git only ever opens the project and the store. Of a guest it sees nothing but the paths and
//! contents that `select` has passed. All of this blocks, so callers run it off their async threads.

mod apply;
#[cfg(test)]
mod apply_tests;
mod autorun;
mod branch;
mod checkout;
mod collect;
mod credentials;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod git;
mod guest;
mod history;
mod ignores;
mod import;
mod lifecycle;
mod merge;
mod patch;
mod paths;
mod project;
mod select;
mod send;
mod store;
mod sync;
mod workspace;

pub use self::collect::Outcome;
pub use self::guest::Guest;
pub use self::ignores::Globs;
pub use self::lifecycle::NewSandbox;
pub use self::patch::{Comparison, Excerpt, FileStat, PatchStyle, Summary};
pub use self::paths::is_git_folder;
pub use self::send::Request;
pub use self::workspace::{LABEL, Workspaces};

/// Says something about one path, such as why it was left out. Both parts are safe to print.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub struct Remark {
    pub path: String,
    pub reason: String,
}

impl Remark {
    fn new(path: &[u8], reason: impl Into<String>) -> Self {
        Self { path: airlock_common::text::line(path), reason: reason.into() }
    }

    /// Returns the remarks, each on an indented line of its own.
    pub fn list_all(all: &[Self]) -> String {
        all.iter().map(|remark| format!("\n  {}: {}", remark.path, remark.reason)).collect()
    }

    /// As [`list_all`](Self::list_all), for the first few.
    pub fn list(all: &[Self]) -> String {
        const MAX_LINES: usize = 20;
        let mut lines = Self::list_all(&all[..all.len().min(MAX_LINES)]);
        if all.len() > MAX_LINES {
            lines += &format!("\n  and {} more", all.len() - MAX_LINES);
        }
        lines
    }
}
