//! Keeps one sandbox from taking the gateway: its CPU time, its bandwidth or its memory.

mod bandwidth;
mod memory;
mod turns;

pub use self::bandwidth::{Bandwidth, Throttled};
pub use self::memory::{OverQuota, Reservation};
pub use self::turns::Turns;

/// All of one sandbox's connections use this. The default has no cap.
#[derive(Clone, Default)]
pub struct Share {
    pub turns: Turns,
    pub bandwidth: Bandwidth,
}
