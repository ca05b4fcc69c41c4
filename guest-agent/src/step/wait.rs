//! Waits for the kernel to finish what it does in the background.

use std::io;
use std::time::{Duration, Instant};

const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// Tries until `attempt` succeeds. After `limit`, it gives the last error.
pub fn retry(limit: Duration, mut attempt: impl FnMut() -> io::Result<()>) -> io::Result<()> {
    let start = Instant::now();
    loop {
        match attempt() {
            Err(_) if start.elapsed() < limit => std::thread::sleep(POLL_INTERVAL + start.elapsed() / 10),
            outcome => return outcome,
        }
    }
}
