//! Progress notifications, which show the user a long call and keep a client from timing it out.

use std::pin::pin;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use airlock_common::locks::lock;
use airlock_common::text;
use rmcp::RoleServer;
use rmcp::model::ProgressNotificationParam;
use rmcp::service::RequestContext;
use tokio::time::timeout;

const INTERVAL: Duration = Duration::from_secs(2);
const TAIL_BYTES: usize = 200;

/// Holds the end of what one call has put out so far.
#[derive(Default)]
pub struct Activity(Mutex<Vec<u8>>);

impl Activity {
    pub fn push(&self, output: &[u8]) {
        let mut tail = lock(&self.0);
        tail.extend(output);
        let excess = tail.len().saturating_sub(TAIL_BYTES);
        tail.drain(..excess);
    }

    /// A progress bar ends its lines with a carriage return.
    fn last_line(&self) -> Option<String> {
        lock(&self.0)
            .trim_ascii()
            .rsplit(|byte| b"\r\n".contains(byte))
            .find(|line| !line.is_empty())
            .map(text::line)
    }

    /// Does `work`, and meanwhile reports to a client that asked for progress. No report follows the result.
    pub async fn report_during<T>(
        &self,
        work: impl Future<Output = T>,
        context: &RequestContext<RoleServer>,
    ) -> T {
        let Some(token) = context.meta.get_progress_token() else { return work.await };
        let start = Instant::now();
        let mut work = pin!(work);
        while !context.ct.is_cancelled() {
            if let Ok(outcome) = timeout(INTERVAL, &mut work).await {
                return outcome;
            }
            let mut report = ProgressNotificationParam::new(token.clone(), start.elapsed().as_secs() as f64);
            report.message = self.last_line();
            // A client that has gone ends the server by closing stdin.
            let _ = context.peer.notify_progress(report).await;
        }
        work.await
    }
}

#[test]
fn the_last_line_is_bounded_and_escaped() {
    let activity = Activity::default();
    assert_eq!(activity.last_line(), None);
    activity.push(b"one\n10%\r\x1b[1m2");
    activity.push(b"0%\r\n\n");
    assert_eq!(activity.last_line().unwrap(), "\\u{1b}[1m20%");
    activity.push(&[b'x'; 9999]);
    assert_eq!(activity.last_line().unwrap().len(), TAIL_BYTES);
}
