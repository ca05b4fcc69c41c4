//! Firecracker's HTTP API, on its Unix socket.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::UnixStream;

use super::arrivals::{self, Watch};
use crate::error::{Context, Result};
use crate::{socket, text};

const START_DEADLINE: Duration = Duration::from_secs(60);
const LONGEST_REPLY: usize = 64 << 10;
const TALKING: &str = "talking to Firecracker";

pub struct Api(SendRequest<Full<Bytes>>);

impl Api {
    /// Waits for a new process to make its socket.
    pub async fn connect(path: &Path) -> Result<Self> {
        let (watch, start) = (path.parent().and_then(Watch::on), Instant::now());
        loop {
            let arrival = arrivals::next();
            let rest = match socket::connect(path).await {
                Err(early) if early.kind() == ErrorKind::NotFound && watch.is_some() => START_DEADLINE,
                // Nothing tells when a socket that is bound begins to listen.
                Err(early) if matches!(early.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                    Duration::from_millis(1)
                }
                stream => return Self::over(stream).await,
            };
            if start.elapsed() >= START_DEADLINE {
                return Err("it made no socket in time").context(TALKING);
            }
            let _ = tokio::time::timeout(rest, arrival).await;
        }
    }

    async fn over(stream: io::Result<UnixStream>) -> Result<Self> {
        let stream = stream.context(TALKING)?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.context(TALKING)?;
        tokio::spawn(connection);
        Ok(Self(sender))
    }

    pub async fn put(&mut self, path: &str, body: Value) -> Result<()> {
        self.send(Method::PUT, path, body.to_string()).await.map(drop)
    }

    pub async fn patch(&mut self, path: &str, body: Value) -> Result<()> {
        self.send(Method::PATCH, path, body.to_string()).await.map(drop)
    }

    async fn send(&mut self, method: Method, path: &str, body: String) -> Result<Value> {
        let request = Request::builder().method(method).uri(path).header("content-type", "application/json");
        let request = request.body(Full::from(body)).context(TALKING)?;
        self.0.ready().await.context(TALKING)?;
        let (head, body) = self.0.send_request(request).await.context(TALKING)?.into_parts();
        let body = Limited::new(body, LONGEST_REPLY)
            .collect()
            .await
            .map_err(|cause| cause.to_string())
            .context(TALKING)?;
        let reply: Value = serde_json::from_slice(&body.to_bytes()).unwrap_or_default();
        if head.status.is_success() {
            return Ok(reply);
        }
        let reason = text::line(reply["fault_message"].as_str().unwrap_or(head.status.as_str()).as_bytes());
        Err(reason).context(format_args!("Firecracker refused {path}"))
    }
}
