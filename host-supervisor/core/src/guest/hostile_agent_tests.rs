//! The host against an agent that speaks gRPC well, and lies in it.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use airlock_common::job::{EVENT_QUEUE, Item};
use airlock_common::link::Dialer;
use airlock_protocol::CHUNK;
use airlock_protocol::guest::guest_server::{self, GuestServer};
use airlock_protocol::guest::{
    Failure, FromJob, Open, Opened, Output, QuiesceRequest, Reply, Request, ToJob, WakeRequest, failure,
    from_job,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnixListenerStream;
use tokio_stream::{Stream, StreamExt};
use tonic::{Response, Status, Streaming};

use super::link::{Guest, MAX_MESSAGE, RETRY_DEADLINE};
use super::relay::relay;

type Messages = Pin<Box<dyn Stream<Item = Result<FromJob, Status>> + Send>>;
type Answer<T> = Result<Response<T>, Status>;

type Script = fn() -> Messages;

struct HostileAgent(Script);

#[tonic::async_trait]
impl guest_server::Guest for HostileAgent {
    type AttachStream = Messages;

    async fn wake(&self, _: tonic::Request<WakeRequest>) -> Answer<Reply> {
        std::future::pending().await
    }

    async fn quiesce(&self, _: tonic::Request<QuiesceRequest>) -> Answer<Reply> {
        Ok(Response::new(Err(Failure::new(failure::Kind::Other, "\x1b[2J".repeat(100_000))).into()))
    }

    async fn attach(&self, _: tonic::Request<Streaming<ToJob>>) -> Answer<Messages> {
        Ok(Response::new(self.0()))
    }

    async fn call(&self, _: tonic::Request<Request>) -> Answer<Reply> {
        Ok(Response::new(Err(Failure::new(failure::Kind::Other, "x".repeat(MAX_MESSAGE))).into()))
    }
}

fn guest_that_sends(messages: Script) -> (Arc<Guest>, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("vsock.sock");
    let links = UnixListenerStream::new(tokio::net::UnixListener::bind(&path).unwrap()).then(async |link| {
        let mut link = link?;
        link.read_exact(&mut [0; "CONNECT 1\n".len()]).await?;
        link.write_all(b"OK 1\n").await.map(|()| link)
    });
    let server = tonic::transport::Server::builder().add_service(GuestServer::new(HostileAgent(messages)));
    tokio::spawn(server.serve_with_incoming(links));
    (Arc::new(Guest::new(Dialer::Vsock(path, 1))), folder)
}

fn opened_then(rest: impl Iterator<Item = FromJob> + Send + 'static) -> Messages {
    let opened = FromJob::from(from_job::Message::Opened(Opened::default()));
    Box::pin(tokio_stream::iter([opened].into_iter().chain(rest).map(Ok)))
}

fn output(offset: usize, len: usize) -> FromJob {
    from_job::Message::Output(Output { offset: offset as u64, data: vec![0; len].into(), stderr: false })
        .into()
}

#[tokio::test]
async fn a_job_that_lies_fails_with_the_reason() {
    let cases: [(Script, &str); 5] = [
        (|| Box::pin(tokio_stream::pending()), "never said that the job began"),
        (|| opened_then(std::iter::repeat_with(FromJob::default)), "without end"),
        (|| opened_then((0..).map(|at| output(at * CHUNK, CHUNK))), "more output than the window"),
        (|| opened_then([output(0, 64 << 20)].into_iter()), "too large"),
        (|| opened_then([output(7, 1)].into_iter()), "out of order"),
    ];
    for (messages, reason) in cases {
        let (guest, _folder) = guest_that_sends(messages);
        // Nothing is acknowledged, as when the client has stopped reading.
        let (events, mut told) = mpsc::channel(EVENT_QUEUE);
        relay(&guest, Open::default(), tokio_stream::pending(), events).await;
        let error = std::iter::from_fn(|| told.try_recv().ok()).find_map(Result::err).unwrap();
        assert!(error.to_string().contains(reason), "{error}");
    }
    let (guest, _folder) = guest_that_sends(|| opened_then([output(0, 1)].into_iter()));
    let mut honest = guest.open(Open::default()).await.unwrap();
    assert!(matches!(honest.next().await, Ok(Item::Output(_))));
}

#[tokio::test]
async fn missing_and_oversized_replies_end_at_the_deadline() {
    let (guest, _folder) = guest_that_sends(|| unreachable!());
    let deadline = Duration::from_secs(1);
    for outcome in [guest.wake(WakeRequest::default(), deadline).await, guest.ping(deadline).await.map(drop)]
    {
        assert_eq!(outcome.unwrap_err().kind(), airlock_common::error::ErrorKind::Unavailable);
    }
    let shown = guest.quiesce(QuiesceRequest::default(), RETRY_DEADLINE).await.unwrap_err().to_string();
    assert!(shown.len() < 16 << 10 && !shown.contains('\x1b'));
}
