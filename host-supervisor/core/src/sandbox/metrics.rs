//! What a sandbox uses, and has used. Asking neither wakes it nor keeps it awake.

use std::time::Duration;

use airlock_common::units;
use airlock_protocol::guest::{Empty, Request, Stats, reply, request};
use tokio::time::{sleep, timeout};

use super::handle::Sandbox;
use super::health::PING_INTERVAL;
use crate::guest::{Meter, Sample};

/// CPU use is the difference of two readings this far apart.
const READING_INTERVAL: Duration = Duration::from_millis(200);
const ANSWER_DEADLINE: Duration = Duration::from_secs(10);

impl Sandbox {
    /// Returns what the health checks have seen, oldest first.
    pub fn past_samples(&self) -> Vec<Sample> {
        self.samples.samples()
    }

    /// Asks the guest only if the health checks have no recent sample, as after a resume.
    pub async fn recent_sample(&self) -> Option<Sample> {
        let oldest_ms = units::now_ms().saturating_sub(units::millis(PING_INTERVAL + PING_INTERVAL / 2));
        match self.past_samples().pop() {
            Some(sample) if sample.unix_ms >= oldest_ms => Some(sample),
            _ => self.current_sample().await,
        }
    }

    /// There is none if the sandbox is paused, or doesn't answer.
    pub async fn current_sample(&self) -> Option<Sample> {
        let mut meter = Meter::new(self.with_record(|record| record.setup.machine.cpus));
        meter.read(&self.stats().await?);
        sleep(READING_INTERVAL).await;
        meter.read(&self.stats().await?)
    }

    pub async fn is_answering(&self) -> bool {
        self.stats().await.is_some()
    }

    async fn stats(&self) -> Option<Stats> {
        let request = Request { id: String::new(), kind: Some(request::Kind::Stats(Empty {})) };
        let asking = async { self.guest_if_awake().await?.call(request).await };
        match timeout(ANSWER_DEADLINE, asking).await.ok()?.ok()?.kind? {
            reply::Kind::Stats(stats) => Some(stats),
            _ => None,
        }
    }
}
