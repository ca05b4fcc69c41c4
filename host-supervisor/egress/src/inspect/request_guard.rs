//! Tracks one inspected request until its reply has ended.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use airlock_common::locks::lock;
use tokio::sync::OwnedSemaphorePermit;

use crate::audit::Entry;
use crate::flow::Flow;
use crate::share::Reservation;
use crate::tcp::Traffic;

/// Dropping this logs the request, and frees its slot.
pub struct RequestGuard {
    pub entry: Entry,
    pub traffic: Arc<Traffic>,
    flow: Arc<Flow>,
    pub id: u64,
    /// This is `None` if the VM has too many requests in flight.
    pub slot: Option<OwnedSemaphorePermit>,
    pub memory: Reservation,
}

impl RequestGuard {
    pub fn new(flow: Arc<Flow>, entry: Entry) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let slot = flow.session.requests.clone().try_acquire_owned().ok();
        let memory = flow.session.egress.reservation();
        Self { entry, traffic: Arc::default(), flow, id: NEXT_ID.fetch_add(1, Relaxed), slot, memory }
    }

    pub fn update_entry(&mut self, change: impl FnOnce(Entry) -> Entry) {
        self.entry = change(std::mem::take(&mut self.entry));
    }
}

impl Drop for RequestGuard {
    fn drop(&mut self) {
        lock(&self.flow.requests).remove(&self.id);
        let sent = self.traffic.sent.load(Relaxed);
        let received = self.traffic.received.load(Relaxed);
        let entry = std::mem::take(&mut self.entry);
        self.flow.session.record(Entry { sent_bytes: Some(sent), received_bytes: Some(received), ..entry });
    }
}
