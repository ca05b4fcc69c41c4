//! The Connect protocol, with JSON: its errors, and the frames of its streams.

use std::convert::Infallible;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::{Buf, Bytes, BytesMut};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;

use crate::failure::{Failure, Outcome, parse};
use crate::wire::header;

pub const MAX_MESSAGE: usize = 32 << 20;
const LAST: u8 = 2;
const DEFAULT_KEEPALIVE: u64 = 90;

/// A failure, in Connect's own form.
pub struct Fault(Failure);

impl From<Failure> for Fault {
    fn from(failure: Failure) -> Self {
        Self(failure)
    }
}

impl Fault {
    fn to_json(&self) -> Value {
        let code = match self.0.status {
            StatusCode::BAD_REQUEST => "invalid_argument",
            StatusCode::UNAUTHORIZED => "unauthenticated",
            StatusCode::NOT_FOUND => "not_found",
            StatusCode::CONFLICT => "already_exists",
            StatusCode::PRECONDITION_FAILED => "failed_precondition",
            StatusCode::INSUFFICIENT_STORAGE
            | StatusCode::PAYLOAD_TOO_LARGE
            | StatusCode::TOO_MANY_REQUESTS => "resource_exhausted",
            StatusCode::BAD_GATEWAY => "unavailable",
            StatusCode::GATEWAY_TIMEOUT => "deadline_exceeded",
            _ => "internal",
        };
        json!({"code": code, "message": self.0.message})
    }
}

impl IntoResponse for Fault {
    fn into_response(self) -> Response {
        (self.0.status, Json(self.to_json())).into_response()
    }
}

pub type Unary = Result<Json<Value>, Fault>;

pub fn empty() -> Unary {
    Ok(Json(json!({})))
}

/// Takes the first message off a stream, if all of it is there.
pub fn take_message<T: DeserializeOwned>(stream: &mut BytesMut) -> Outcome<Option<T>> {
    let Some(&[flags, a, b, c, d]) = stream.first_chunk() else { return Ok(None) };
    let len = u32::from_be_bytes([a, b, c, d]) as usize;
    if flags != 0 || len > MAX_MESSAGE {
        return Err(Failure::invalid("send frames of uncompressed JSON, up to 32 MiB each"));
    }
    if stream.len() < 5 + len {
        return Ok(None);
    }
    stream.advance(5);
    parse(&stream.split_to(len)).map(Some)
}

/// The one message of a request whose reply is a stream.
pub fn only_message<T: DeserializeOwned>(body: Bytes) -> Outcome<T> {
    take_message(&mut body.into())?.ok_or_else(|| Failure::invalid("the request's frame is cut short"))
}

fn frame(flags: u8, message: &Value) -> Bytes {
    let json = message.to_string();
    [&[flags][..], &(json.len() as u32).to_be_bytes(), json.as_bytes()].concat().into()
}

/// Where a stream's messages go.
pub struct Sink {
    frames: mpsc::Sender<Bytes>,
    keepalive: Duration,
}

impl Sink {
    pub async fn send(&self, message: Value) {
        let _ = self.frames.send(frame(0, &message)).await;
    }

    /// Waits for `next`, and sends `keepalive` as often as the client asked meanwhile.
    pub async fn awaiting<T>(&self, keepalive: Value, next: impl Future<Output = T>) -> T {
        let mut next = std::pin::pin!(next);
        loop {
            match tokio::time::timeout(self.keepalive, &mut next).await {
                Ok(next) => return next,
                Err(_) => self.send(keepalive.clone()).await,
            }
        }
    }
}

/// Replies with what `work` sends, and drops it if the client leaves.
pub fn stream<F>(headers: &HeaderMap, work: impl FnOnce(Sink) -> F) -> Response
where
    F: Future<Output = Outcome<()>> + Send + 'static,
{
    let seconds = header(headers, "keepalive-ping-interval").and_then(|seconds| seconds.parse().ok());
    let (frames, body) = mpsc::channel(2);
    let keepalive = Duration::from_secs(seconds.unwrap_or(DEFAULT_KEEPALIVE).clamp(1, 3600));
    let working = work(Sink { frames: frames.clone(), keepalive });
    tokio::spawn(async move {
        let last = match tokio::select! { outcome = working => outcome, () = frames.closed() => return } {
            Ok(()) => json!({}),
            Err(mut failure) => {
                // SDKs disagree on which broken connection means this, but all pass these words on.
                if failure.status == StatusCode::BAD_GATEWAY {
                    failure.message += "; if not paused, the sandbox was killed or reached its end of life";
                }
                json!({"error": Fault(failure).to_json()})
            }
        };
        let _ = frames.send(frame(LAST, &last)).await;
    });
    let body = Body::from_stream(ReceiverStream::new(body).map(Ok::<_, Infallible>));
    ([(CONTENT_TYPE, "application/connect+json")], body).into_response()
}
