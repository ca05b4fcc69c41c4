//! An error as E2B's SDKs expect it: a status, and `{code, message}`.

use std::time::Duration;

use airlock_common::error::{Error, ErrorKind};
use airlock_http::{conceal, status_of};
use axum::Json;
use axum::body::to_bytes;
use axum::http::header::{CONTENT_TYPE, RETRY_AFTER};
use axum::http::{Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use crate::advice::advice;

pub type Outcome<T> = Result<T, Failure>;

#[derive(Clone, Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub message: String,
    retry_after: Option<Duration>,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), retry_after: None }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn unauthorized(message: impl ToString) -> Self {
        Self::new(StatusCode::UNAUTHORIZED, message)
    }

    pub fn not_found(kind: &str, name: &str) -> Self {
        Self::new(StatusCode::NOT_FOUND, format_args!("{kind} {name:?} was not found"))
    }

    pub fn too_large(limit: usize) -> Self {
        let message = format!("the body is over this route's limit of {} MiB; send less", limit >> 20);
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    }

    pub fn unsupported(what: &str) -> Self {
        Self::invalid(format_args!("Airlock does not implement {what}; leave it out"))
    }

    /// This answers a request into a sandbox. SDKs look for these words.
    pub fn gone(id: &str) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, format_args!("the sandbox {id:?} was not found, or is paused"))
    }

    /// The cause may tell of the host's files and settings, so it goes only to the log.
    pub fn internal(cause: impl std::fmt::Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, conceal(cause))
    }

    /// An error that the guest gave holds nothing of the host's.
    pub fn from_guest(error: Error) -> Self {
        let error = error.advise(advice);
        match error.kind() {
            ErrorKind::Other => Self::new(StatusCode::INTERNAL_SERVER_ERROR, error),
            ErrorKind::PermissionDenied => Self::invalid(error),
            // In E2B the user is a login, so one that the guest lacks fails to authenticate.
            ErrorKind::UnknownUser => Self::unauthorized(error),
            ErrorKind::Refused | ErrorKind::Unavailable => Self::new(StatusCode::BAD_GATEWAY, error),
            _ => error.into(),
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = status_of(&error);
        let error = error.advise(advice);
        let Some(status) = status else { return Self::internal(error) };
        Self { retry_after: error.retry_after(), ..Self::new(status, error) }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let body = Json(json!({"code": self.status.as_u16(), "message": self.message}));
        let hint = self.retry_after.map(|wait| [(RETRY_AFTER, wait.as_secs())]);
        let should_retry = if hint.is_some() { "true" } else { "false" };
        (self.status, [("should-retry", should_retry)], hint, body).into_response()
    }
}

/// Axum's extractors refuse a request in plain text, which SDKs can't read. This makes such a reply a failure.
pub async fn check_extractors(response: Response, body_limit: usize) -> Outcome<Response> {
    let status = response.status();
    let is_text =
        response.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/plain"));
    match status {
        _ if !is_text || !status.is_client_error() => Ok(response),
        StatusCode::PAYLOAD_TOO_LARGE => Err(Failure::too_large(body_limit)),
        _ => {
            let text = to_bytes(response.into_body(), body_limit).await.unwrap_or_default();
            Err(Failure::new(status, String::from_utf8_lossy(&text)))
        }
    }
}

pub async fn unimplemented(method: Method, uri: Uri) -> Failure {
    Failure::new(
        StatusCode::NOT_IMPLEMENTED,
        format_args!("Airlock does not implement {method} {}", uri.path()),
    )
}

/// Reads a body of JSON. An empty one is an empty object.
pub fn parse<T: DeserializeOwned>(body: &[u8]) -> Outcome<T> {
    serde_json::from_slice(if body.is_empty() { b"{}" } else { body })
        .map_err(|error| Failure::invalid(format_args!("the body is not what this route takes: {error}")))
}

/// The fields of a body that nothing here reads.
#[derive(Debug, Default, serde::Deserialize)]
pub struct UnknownFields(Map<String, Value>);

impl UnknownFields {
    /// Refuses, by its name, the first that asks for anything.
    pub fn refuse(&self) -> Outcome<()> {
        let is_empty =
            |value: &Value| [json!(null), json!(false), json!(""), json!([]), json!({})].contains(value);
        self.0
            .iter()
            .find(|(_, value)| !is_empty(value))
            .map_or(Ok(()), |(name, _)| Err(Failure::unsupported(name)))
    }
}

#[test]
fn only_a_refusal_that_waiting_mends_is_retried() {
    let told = |error: Error| {
        let reply = Failure::from(error).into_response();
        let headers = reply.headers();
        (reply.status().as_u16(), headers["should-retry"] == "true", headers.contains_key(RETRY_AFTER))
    };
    let full = || Error::new(ErrorKind::Exhausted, "full");
    assert_eq!(
        told(airlock_common::refusal::Refusal::QuotaFull("full".into()).into_error()),
        (429, false, false)
    );
    assert_eq!(told(full().with_retry_after(Duration::from_secs(5))), (429, true, true));
    assert_eq!(told(full()), (507, false, false));
}
