//! What the front ends read of a request, and how they make a reply.

use std::any::Any;
use std::sync::Arc;

use airlock_common::error::{Context, Error, ErrorKind};
use airlock_common::refusal::Refusal;
use axum::body::{Bytes, HttpBody, to_bytes};
use axum::extract::Request;
use axum::http::header::HOST;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;

pub fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Returns the host with its port. HTTP/2 has it in the target.
pub fn authority(request: &Request) -> &str {
    let in_target = request.uri().authority().map(|authority| authority.as_str());
    in_target.or(header(request.headers(), HOST.as_str())).unwrap_or_default()
}

/// Returns the host in lower case, without its port.
pub fn host_of(request: &Request) -> String {
    authority(request).split(':').next().unwrap_or_default().to_ascii_lowercase()
}

/// Returns `None` for a failure of the host, whose message is not for a key's eyes.
pub fn status_of(error: &Error) -> Option<StatusCode> {
    let is_over_quota = error.refusals().iter().any(|refusal| matches!(refusal, Refusal::QuotaFull(_)));
    Some(match error.kind() {
        ErrorKind::Invalid
        | ErrorKind::CommandNotFound
        | ErrorKind::NotExecutable
        | ErrorKind::UnknownUser => StatusCode::BAD_REQUEST,
        ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::AlreadyExists | ErrorKind::Refused => StatusCode::CONFLICT,
        ErrorKind::Exhausted if is_over_quota || error.retry_after().is_some() => {
            StatusCode::TOO_MANY_REQUESTS
        }
        ErrorKind::Exhausted => StatusCode::INSUFFICIENT_STORAGE,
        ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        _ => return None,
    })
}

/// Logs a cause that may tell of the host's files and settings, and returns what to say in its place.
pub fn conceal(cause: impl std::fmt::Display) -> String {
    let mark = airlock_common::ids::new();
    tracing::warn!(mark, "an HTTP request failed: {cause}");
    format!("the host failed; its operator will find {mark} in supervisor.log")
}

/// Returns zero for a body that is streamed.
pub fn len_in_memory(response: &Response) -> usize {
    response.body().size_hint().exact().unwrap_or(0) as usize
}

/// Keeps `held` until the client has read a body that is in memory. The server drops a body once it has taken
/// the bytes, which is long before that.
pub async fn hold_until_sent(
    response: Response,
    held: Arc<dyn Any + Send + Sync>,
) -> Result<Response, Error> {
    let len = len_in_memory(&response);
    if len == 0 {
        return Ok(response);
    }
    let (head, body) = response.into_parts();
    let bytes = to_bytes(body, len).await.context("reading a reply")?;
    Ok(Response::from_parts(head, Bytes::from_owner(Held { bytes, _held: held }).into()))
}

struct Held {
    bytes: Bytes,
    _held: Arc<dyn Any + Send + Sync>,
}

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}
