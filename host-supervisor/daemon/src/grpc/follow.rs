//! Streams that go on with whatever is broadcast.

use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tonic::Status;

pub type Following<T> = ReceiverStream<Result<T, Status>>;

/// A reader that falls behind holds nobody up: it gets what `gap` makes of the reason.
pub fn follow<T: Send + 'static, B: Clone + Send + 'static>(
    earlier: Vec<T>,
    later: Option<broadcast::Receiver<B>>,
    unwrap: fn(B) -> T,
    gap: fn(String) -> T,
) -> Following<T> {
    let (items, stream) = mpsc::channel(64);
    tokio::spawn(async move {
        for item in earlier {
            items.send(Ok(item)).await.ok()?;
        }
        let mut later = later?;
        loop {
            let next = tokio::select! {
                next = later.recv() => next,
                () = items.closed() => return None,
            };
            let item = match next {
                Ok(item) => unwrap(item),
                Err(RecvError::Lagged(count)) => {
                    gap(format!("{count} entries came faster than they were read"))
                }
                Err(RecvError::Closed) => return Some(()),
            };
            items.send(Ok(item)).await.ok()?;
        }
    });
    stream.into()
}
