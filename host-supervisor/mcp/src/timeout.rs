//! Keeps a stuck guest from blocking a tool call for ever.

use std::time::Duration;

use airlock_common::error::{Error, Result, error};
use tokio::time::timeout;

/// The guest has this long for a short request. It is also the slack on a command's timeout, which the guest
/// enforces.
pub const GUEST_TIMEOUT: Duration = Duration::from_secs(120);

pub fn timed_out() -> Error {
    error!(Unavailable, "the sandbox took too long to answer; if it is stuck, roll it back")
}

pub async fn with_timeout<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(GUEST_TIMEOUT, work).await.map_err(|_| timed_out())?
}
