//! Tells a client what a slow request is doing, and the request whether anyone still wants it.

use std::sync::Arc;
use std::time::Duration;

const CANCELLATION_POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone)]
pub struct Progress {
    sink: Arc<dyn Fn(String) + Send + Sync>,
    is_cancelled: Arc<dyn Fn() -> bool + Send + Sync>,
}

impl Progress {
    pub fn new(sink: impl Fn(String) + Send + Sync + 'static) -> Self {
        Self { sink: Arc::new(sink), is_cancelled: Arc::new(|| false) }
    }

    pub fn silent() -> Self {
        Self::new(drop)
    }

    /// Adds a reason to give up.
    pub fn cancelled_if(self, reason: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        let earlier = self.is_cancelled;
        Self { sink: self.sink, is_cancelled: Arc::new(move || earlier() || reason()) }
    }

    /// Sends a line to the client and to the log.
    pub fn report(&self, line: impl Into<String>) {
        let line = line.into();
        tracing::info!("{line}");
        self.show(line);
    }

    /// Sends a line to the client alone.
    pub fn show(&self, line: String) {
        (self.sink)(line);
    }

    pub fn is_cancelled(&self) -> bool {
        (self.is_cancelled)()
    }

    pub async fn cancelled(&self) {
        while !self.is_cancelled() {
            tokio::time::sleep(CANCELLATION_POLL_INTERVAL).await;
        }
    }
}
