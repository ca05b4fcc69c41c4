//! Jobs: processes and transfers that belong to the agent, so that a dropped link loses nothing.

pub mod attach;
mod handle;
mod log;
mod pipe;
mod state;
mod table;

pub use self::handle::{Job, ProcessControl};
pub use self::pipe::Pipe;
pub use self::table::{Jobs, MAX_LIVE_JOBS};
