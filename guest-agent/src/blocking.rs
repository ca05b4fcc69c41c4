//! Keeps disk I/O off the main thread, which must answer the host even while the disk is frozen.

use airlock_protocol::Describe;
use airlock_protocol::guest::Failure;

pub async fn run<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, Failure> + Send + 'static,
) -> Result<T, Failure> {
    tokio::task::spawn_blocking(work).await.describe("a thread of the agent failed")?
}
