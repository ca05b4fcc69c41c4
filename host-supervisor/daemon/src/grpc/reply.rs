//! The shapes of replies: one answer, a stream, or steps of progress and then a result.

use std::pin::Pin;

use airlock_common::error::{Error, Result, to_status};
use airlock_common::progress::Progress;
use airlock_common::task::{spawn_detached, spawn_uncancellable};
use airlock_protocol::host::{Step, step};
use tokio::sync::mpsc;
use tokio_stream::Stream;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Response, Status};

use super::advice::advice;

pub type Answer<T> = Result<Response<T>, Status>;
pub type Replies<T> = Pin<Box<dyn Stream<Item = Result<T, Status>> + Send>>;
pub type Steps = UnboundedReceiverStream<Result<Step, Status>>;

pub fn status(error: Error) -> Status {
    to_status(error.advise(advice))
}

/// The sending half of a slow request's reply.
pub struct Reporter(mpsc::UnboundedSender<Result<Step, Status>>);

impl Reporter {
    pub fn progress(&self) -> Progress {
        let steps = self.0.clone();
        let client = self.0.clone();
        let send = move |line| drop(steps.send(Ok(Step { kind: Some(step::Kind::Progress(line)) })));
        Progress::new(send).cancelled_if(move || client.is_closed())
    }

    /// Returns whether the client is still there.
    pub fn send(&self, step: Result<step::Kind>) -> bool {
        self.0.send(step.map(|kind| Step { kind: Some(kind) }).map_err(status)).is_ok()
    }

    /// Waits for the client to hang up.
    pub async fn closed(&self) {
        self.0.closed().await;
    }
}

/// Runs slow work in a task of its own, so that a client that hangs up can't leave it half done.
pub fn in_steps<F: Future<Output = ()> + Send + 'static>(work: impl FnOnce(Reporter) -> F) -> Answer<Steps> {
    let (steps, stream) = mpsc::unbounded_channel();
    spawn_detached(Box::pin(work(Reporter(steps))));
    Ok(Response::new(stream.into()))
}

/// Does as [`in_steps`] does, for work with one answer.
pub async fn uncancellable<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Answer<T> {
    spawn_uncancellable(work).await.map(Response::new).map_err(status)
}
