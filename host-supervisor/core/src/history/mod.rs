//! One timeline of what sandboxes have done, which outlives them.
//!
//! Each sandbox has a [`Recorder`], which its task, its guest's relays and its gateway write to. That only queues
//! a draft, so no request waits for a disk. [`History`] later takes the queue in a batch, hides the values of
//! variables and secrets, and stores the entries in a database of their own.
//!
//! Every limit counts each class of entry apart, so a guest that floods pushes out only entries of its own making.

mod describe;
mod entry;
mod log;
mod page;
mod recorder;
mod redact;
mod table;

pub use self::entry::{Entry, Subject};
pub use self::log::{History, Reading};
pub use self::page::{Page, Severity};
pub(crate) use self::recorder::{Recorder, TrackedJob};
