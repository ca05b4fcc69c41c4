//! How a sandbox's gateway reaches its history and its task.

use std::sync::Arc;

use airlock_egress::Egress;
use tokio::sync::{mpsc, oneshot};

use super::request::{Envelope, Request};
use crate::history::{History, Recorder};
use crate::records::SandboxRecord;

/// The gateway lets a guest have fewer requests under way.
const MAX_WAITING_REQUESTS: usize = 1024;

pub struct Hooks {
    pub(crate) recorder: Arc<Recorder>,
    /// Each is a guest's request that matches `checkpoint_on`. It goes out once its envelope is answered or dropped.
    pub(super) triggers: mpsc::Receiver<Envelope>,
}

impl Hooks {
    /// This must come before the guest has a network. Matching requests then wait until there is a task.
    pub(crate) fn install(egress: &Egress, history: Arc<History>, record: &SandboxRecord) -> Self {
        let recorder = Recorder::new(history, record);
        let observer = recorder.clone();
        egress.audit.set_observer(Arc::new(move |entry| observer.egress(entry)));
        let (sender, triggers) = mpsc::channel(MAX_WAITING_REQUESTS);
        egress.set_request_hook(Arc::new(move |trigger| {
            let sender = sender.clone();
            Box::pin(async move {
                let (reply, answered) = oneshot::channel();
                let request = Request::CheckpointFor { trigger };
                let _ = sender.send(Envelope { request, reply, span: tracing::Span::none() }).await;
                let _ = answered.await;
            })
        }));
        Self { recorder, triggers }
    }
}
