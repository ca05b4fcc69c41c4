//! Whether this node may act for the cluster's sandboxes. Outside a cluster it always may.

use std::future::pending;

use tokio::sync::watch;
use tokio::time::{Instant, sleep_until};

use crate::error::{Result, error};

/// It closes by the clock alone, so a task that is stuck can't hold it open.
#[derive(Clone, Default)]
pub struct Fence(Option<watch::Sender<Instant>>);

impl Fence {
    pub fn closed() -> Self {
        Self(Some(watch::Sender::new(Instant::now())))
    }

    pub fn open_until(&self, end: Instant) {
        self.0.iter().for_each(|open_until| _ = open_until.send_replace(end));
    }

    pub fn is_open(&self) -> bool {
        self.0.as_ref().is_none_or(|open_until| Instant::now() < *open_until.borrow())
    }

    pub fn check(&self) -> Result<()> {
        let closed = || {
            error!(
                Unavailable,
                "this node has no lease from the cluster's etcd; try another node, or try again later"
            )
        };
        self.is_open().then_some(()).ok_or_else(closed)
    }

    pub async fn opened(&self) {
        if let Some(open_until) = &self.0 {
            let _ = open_until.subscribe().wait_for(|&end| Instant::now() < end).await;
        }
    }

    /// Waits until it next goes from open to closed.
    pub async fn closing(&self) {
        let Some(open_until) = &self.0 else { return pending().await };
        let mut changes = open_until.subscribe();
        self.opened().await;
        while self.is_open() {
            let end = *changes.borrow_and_update();
            tokio::select! {
                () = sleep_until(end) => {}
                _ = changes.changed() => {}
            }
        }
    }

    /// Does `work`, unless the fence closes first.
    pub async fn while_open<T>(self, work: impl Future<Output = Option<T>>) -> Option<T> {
        tokio::select! {
            biased;
            () = self.closing() => None,
            outcome = work => outcome,
        }
    }
}
