//! Gives gRPC clients one HTTP/2 connection. Unlike tonic's channel it never reconnects by itself, so its
//! owner decides when a link exists.

use std::io;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::Incoming;
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::body::Body;
use tonic::codegen::{BoxFuture, Service, http};

use crate::{CHUNK, CONNECTION_WINDOW, STREAM_WINDOW};

trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

#[derive(Clone, Debug)]
pub struct Channel(SendRequest<Body>);

impl Channel {
    /// The connection lasts until `io` fails, or every clone and stream is dropped.
    pub async fn over(io: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> io::Result<Self> {
        Self::handshake(Box::new(io)).await
    }

    /// The boxes make this crate compile hyper's client, once and optimised. Otherwise each caller would.
    fn handshake(io: Box<dyn Io>) -> BoxFuture<Self, io::Error> {
        Box::pin(async move {
            let (sender, connection) = Builder::new(TokioExecutor::new())
                .initial_connection_window_size(CONNECTION_WINDOW)
                .initial_stream_window_size(STREAM_WINDOW)
                .max_frame_size(CHUNK as u32)
                .timer(TokioTimer::new())
                // Pings detect a hung peer while a stream is open.
                .keep_alive_interval(Duration::from_secs(15))
                .keep_alive_timeout(Duration::from_secs(60))
                .handshake(TokioIo::new(io))
                .await
                .map_err(io::Error::other)?;
            tokio::spawn(connection);
            Ok(Self(sender))
        })
    }

    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }

    /// A generated client's `with_origin` needs a URI, though no server reads it.
    pub fn origin() -> http::Uri {
        http::Uri::from_static("http://airlock")
    }
}

impl Service<http::Request<Body>> for Channel {
    type Response = http::Response<Incoming>;
    type Error = hyper::Error;
    type Future = BoxFuture<Self::Response, Self::Error>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, request: http::Request<Body>) -> Self::Future {
        Box::pin(self.0.send_request(request))
    }
}
