//! What an operator sees: lifecycle events, and the counts behind the metrics.

use std::time::Duration;

use airlock_common::units;
pub use airlock_protocol::host::Event;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use tokio::sync::broadcast;

use crate::records::SandboxRecord;

const SUBSCRIBER_QUEUE: usize = 4096;

pub(crate) type Label = [(&'static str, &'static str); 1];

pub struct Monitor {
    subscribers: broadcast::Sender<Event>,
    events: Family<Label, Counter>,
    creates: Family<Label, Histogram, fn() -> Histogram>,
    refills: Histogram,
    uploaded: Counter,
}

fn durations() -> Histogram {
    Histogram::new(exponential_buckets(0.001, 2.0, 16))
}

impl Default for Monitor {
    fn default() -> Self {
        Self {
            subscribers: broadcast::Sender::new(SUBSCRIBER_QUEUE),
            events: Family::default(),
            creates: Family::new_with_constructor(durations),
            refills: durations(),
            uploaded: Counter::default(),
        }
    }
}

impl Monitor {
    /// Any of a guest's text in `detail` must be escaped already.
    pub(crate) fn emit_event(&self, kind: &'static str, sandbox: &SandboxRecord, detail: &str) {
        tracing::info!(sandbox = sandbox.id, owner = sandbox.owner, detail, "{kind}");
        self.events.get_or_create(&[("kind", kind)]).inc();
        let _ = self.subscribers.send(Event {
            unix_ms: units::now_ms(),
            kind: kind.into(),
            sandbox: sandbox.id.clone(),
            owner: sandbox.owner.clone(),
            detail: detail.into(),
        });
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.subscribers.subscribe()
    }

    pub(crate) fn count_create(&self, took: Duration, was_pooled: bool) {
        self.creates
            .get_or_create(&[("pool", if was_pooled { "hit" } else { "miss" })])
            .observe(took.as_secs_f64());
    }

    pub(crate) fn count_upload(&self, bytes: u64) {
        self.uploaded.inc_by(bytes);
    }

    pub(crate) fn count_refill(&self, cpu_time: Duration) {
        self.refills.observe(cpu_time.as_secs_f64());
    }

    pub(crate) fn register(&self, registry: &mut Registry) {
        registry.register("events", "Lifecycle events of each kind", self.events.clone());
        let help = "Creates from a template, by whether the pool had a spare";
        registry.register("create_seconds", help, self.creates.clone());
        let help = "The CPU time that each spare's VMM took";
        registry.register("pool_refill_cpu_seconds", help, self.refills.clone());
        let help = "What pauses and checkpoints have sent to the bucket, less images";
        registry.register("uploaded_bytes", help, self.uploaded.clone());
    }
}
