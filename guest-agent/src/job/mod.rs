//! The job protocol, which lets a command, transfer or tunnel outlive the link that started it.
//!
//! Every snapshot drops the link to the host, and it can also break at any byte. So a job belongs to the
//! agent, and an `Attach` stream is only a view of it. Ids and offsets let the host repeat any message
//! without anything being lost or done twice.
//!
//! # Ids
//!
//! The caller chooses two ids, and sends both in `Open`. The *job* id names the work. If that job exists,
//! the work in the `Open` is ignored, so a retry can't start it twice. The *attachment* id names one
//! client of the job across links. A job can have several attachments.
//!
//! # Output
//!
//! Stdout and stderr share one sequence of byte offsets, and the agent keeps the newest
//! [`WINDOW`](airlock_protocol::WINDOW) bytes, or more for a transfer. A reader's `ack` says that it has
//! everything before an offset.
//! The worker blocks rather than overwrite a byte that any attachment has not acknowledged. With
//! no attachment the oldest bytes are dropped, and `Opened.dropped` tells the next reader how many.
//! `Done` follows all output.
//!
//! # Input
//!
//! Each attachment counts its own input offsets. The host keeps input until `input_ack` covers it, and
//! has at most one window unacknowledged. The agent skips bytes that it has seen. It delays its acks while
//! a window of input is queued for the worker, which is what slows a fast writer.
//!
//! # After a dropped link
//!
//! ```text
//! host                                      agent
//! Open {job, attachment, work}          ->  starts the job
//! Input {offset: 0, 10 bytes}           ->
//!                                       <-  Output {offset: 0, 50 bytes}
//!                  (the link drops; the attachment stays)
//! Open {job, attachment, resume, 50}    ->  the new session replaces the old
//! Input {offset: 0, 10 bytes}           ->  already seen, so skipped
//!                                       <-  Opened {offset: 50}, input_ack 10, Output {offset: 50, ..}
//! ```
//!
//! An attachment waits 120 s for the host to re-attach, and is then removed. A later `resume` fails,
//! since the agent could no longer tell resent input from new. `leave` removes an attachment at once.
//! A process keeps running without attachments, and its output stays readable for a while after it exits.
//! Any other job is cancelled with its last attachment.
//!
//! `state` and `log` hold these rules, without I/O. `attach` speaks them on one link, in the frames of `stream`.
//! `table` finds jobs by id, and workers use `handle` and `pipe`. docs/guest-protocol.md has the wire format and the
//! limits.

pub mod attach;
mod handle;
mod log;
mod pipe;
mod state;
pub mod stream;
mod table;

pub use self::handle::{Job, ProcessControl};
pub use self::pipe::Pipe;
pub use self::table::{Jobs, MAX_LIVE_JOBS};
