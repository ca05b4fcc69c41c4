//! Firecracker's HTTP API, on its Unix socket.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, Instant};

use airlock_common::error::{Context, Result};
use airlock_common::{socket, text};
use bytes::Bytes;
use firecracker_rs_sdk::models::InternalError;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;

use super::requests::Request;
use super::socket_watch::{self, Watch};

const START_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_REPLY_BYTES: usize = 64 << 10;
const ERROR_CONTEXT: &str = "talking to Firecracker";

pub struct Api(SendRequest<Full<Bytes>>);

impl Api {
    /// Waits for a new process to make its socket.
    pub async fn connect(path: &Path) -> Result<Self> {
        let watch = path.parent().and_then(Watch::on);
        let start = Instant::now();
        loop {
            let created = socket_watch::file_created();
            let delay = match socket::connect(path).await {
                Err(error) if error.kind() == ErrorKind::NotFound && watch.is_some() => START_TIMEOUT,
                // No event says when a bound socket begins to listen, so this polls.
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                    Duration::from_millis(1)
                }
                stream => return Self::handshake(stream).await,
            };
            if start.elapsed() >= START_TIMEOUT {
                return Err("it made no socket in time").context(ERROR_CONTEXT);
            }
            let _ = tokio::time::timeout(delay, created).await;
        }
    }

    async fn handshake(stream: io::Result<UnixStream>) -> Result<Self> {
        let stream = stream.context(ERROR_CONTEXT)?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.context(ERROR_CONTEXT)?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    /// A binary that lacks a field refuses it by name, before it acts. That is how it is asked what it supports.
    pub async fn send(&mut self, request: Request) -> Result<()> {
        let Request { method, path, body, newer_body } = request;
        if let Some(newer_body) = newer_body {
            match self.exchange(method.clone(), &path, newer_body).await {
                Err(error) if error.to_string().contains("unknown field") => {}
                outcome => return outcome,
            }
        }
        self.exchange(method, &path, body).await
    }

    async fn exchange(&mut self, method: hyper::Method, path: &str, body: String) -> Result<()> {
        let request =
            hyper::Request::builder().method(method).uri(path).header("content-type", "application/json");
        let request = request.body(Full::from(body)).context(ERROR_CONTEXT)?;
        self.0.ready().await.context(ERROR_CONTEXT)?;
        let (head, body) = self.0.send_request(request).await.context(ERROR_CONTEXT)?.into_parts();
        let body = Limited::new(body, MAX_REPLY_BYTES)
            .collect()
            .await
            .map_err(|cause| cause.to_string())
            .context(ERROR_CONTEXT)?;
        if head.status.is_success() {
            return Ok(());
        }
        let fault = serde_json::from_slice::<InternalError>(&body.to_bytes());
        let reason = fault.as_ref().map_or(head.status.as_str(), |fault| &fault.fault_message);
        Err(text::line(reason.as_bytes())).context(format_args!("Firecracker refused {path}"))
    }
}
