//! An error of these routes, whose `code` is a string, unlike the control plane's.

use airlock_volume::Errno;
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde_json::json;

use crate::failure::Failure;

pub type Outcome<T> = Result<T, ContentFailure>;

pub struct ContentFailure(Failure);

impl<T: Into<Failure>> From<T> for ContentFailure {
    fn from(failure: T) -> Self {
        Self(failure.into())
    }
}

impl ContentFailure {
    pub fn at(path: &str, error: Errno) -> Self {
        let (status, reason) = match error {
            Errno::NOENT => (StatusCode::NOT_FOUND, "it or its folder was not found"),
            Errno::EXIST => (StatusCode::CONFLICT, "it exists already; give force to replace a file"),
            Errno::STALE | Errno::NOTEMPTY => (StatusCode::CONFLICT, "it was changed meanwhile; try again"),
            Errno::NOSPC | Errno::DQUOT => {
                (StatusCode::INSUFFICIENT_STORAGE, "the volume or its host is full; remove some files")
            }
            Errno::ISDIR => (StatusCode::BAD_REQUEST, "it is a folder"),
            Errno::NOTDIR => (StatusCode::BAD_REQUEST, "a file is where a folder should be"),
            Errno::LOOP => (StatusCode::BAD_REQUEST, "links are not followed; give the target's own path"),
            Errno::NAMETOOLONG => (StatusCode::BAD_REQUEST, "the path is too long"),
            Errno::TOOBIG => (StatusCode::BAD_REQUEST, "the list is too long; give a smaller depth"),
            Errno::INVAL | Errno::PERM => {
                (StatusCode::BAD_REQUEST, "that can't be done to the root, a link or a special file")
            }
            _ => return Self(Failure::internal(error)),
        };
        Self(Failure::new(status, format_args!("{:?}: {reason}", format!("/{path}"))))
    }
}

impl IntoResponse for ContentFailure {
    fn into_response(self) -> Response {
        let Failure { status, message, .. } = self.0;
        let code = status.canonical_reason().unwrap_or_default().to_lowercase().replace(' ', "_");
        (status, Json(json!({"code": code, "message": message}))).into_response()
    }
}
