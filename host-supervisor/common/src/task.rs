//! Runs work in other tasks and threads. The work is boxed, so that tokio's task machinery is compiled once.

use std::pin::Pin;

use tokio::sync::oneshot;
use tracing::{Instrument, Span};

use crate::error::{Context, Result};

/// An `async fn` is compiled again in each crate that awaits it. A large one that returns this is compiled once.
pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// Starts a task that nobody waits for. It logs under the caller's span.
pub fn spawn_detached(work: BoxFuture<'static, ()>) {
    tokio::spawn(work.in_current_span());
}

/// Runs work in a task of its own, so that a caller that hangs up can't leave it half done.
pub async fn spawn_uncancellable<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> Result<T> {
    let (done, outcome) = oneshot::channel();
    let work = Box::pin(work);
    spawn_detached(Box::pin(async move { drop(done.send(work.await)) }));
    outcome.await.context("a task failed")?
}

/// Runs work that waits on the host's disk, off the async threads.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    let (done, outcome) = oneshot::channel();
    spawn_blocking(Box::new(move || drop(done.send(work()))));
    outcome.await.context("a thread failed")?
}

fn spawn_blocking(work: Box<dyn FnOnce() + Send>) {
    let span = Span::current();
    tokio::task::spawn_blocking(move || span.in_scope(work));
}
