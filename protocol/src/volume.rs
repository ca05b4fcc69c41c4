//! The messages about volumes, and the limits that both sides keep.

tonic::include_proto!("airlock.volume.v1");

/// A guest has at most this many requests that wait for a reply.
pub const MAX_PENDING: usize = 32;
/// A reply with this much data still fits one chunk of a job's input, so the agent need not join it.
pub const MAX_READ: usize = crate::CHUNK - 4096;
pub const MAX_WRITE: usize = 1 << 20;
/// This is Linux's PATH_MAX, which counts a NUL.
pub const MAX_PATH: usize = 4096;
/// In a [`Change`], this time means the host's own.
pub const NOW: i64 = i64::MIN;

impl request::Kind {
    pub fn is_change(&self) -> bool {
        use request::Kind::*;
        !matches!(self, Stat(_) | List(_) | ReadLink(_) | Read(_) | Sync(_) | Space(_))
    }
}
