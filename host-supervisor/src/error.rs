//! The one error type. Its message is written for the user: the cause, then the mend.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use airlock_protocol::guest::{Failure, failure};
use tonic::{Code, Status};

use crate::text;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a request failed. Text that came from a guest is escaped, so it is safe to print.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    retry_after: Option<Duration>,
}

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request makes no sense.
    Invalid,
    /// No such sandbox, snapshot, process or file.
    NotFound,
    /// The name or path is taken.
    AlreadyExists,
    /// The user lacks permission.
    PermissionDenied,
    /// A disk is full, or a limit has been reached.
    Exhausted,
    /// The sandbox or the host is not in a state for this.
    Refused,
    /// The supervisor or the guest can't be reached.
    Unavailable,
    /// The sandbox has no such program.
    CommandNotFound,
    /// The program is there, but can't be run.
    NotExecutable,
    /// The sandbox has no such user or group.
    UnknownUser,
    /// Anything else.
    Other,
}

/// In gRPC metadata as in HTTP, a number of seconds.
const RETRY_AFTER: &str = "retry-after";

const CODES: [(ErrorKind, Code); 8] = [
    (ErrorKind::Invalid, Code::InvalidArgument),
    (ErrorKind::NotFound, Code::NotFound),
    (ErrorKind::AlreadyExists, Code::AlreadyExists),
    (ErrorKind::PermissionDenied, Code::PermissionDenied),
    (ErrorKind::Exhausted, Code::ResourceExhausted),
    (ErrorKind::Refused, Code::FailedPrecondition),
    (ErrorKind::Unavailable, Code::Unavailable),
    (ErrorKind::Other, Code::Internal),
];

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), retry_after: None }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// When to try again, if the request was refused because the host or a quota is full.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    pub(crate) fn with_retry_after(self, wait: Duration) -> Self {
        Self {
            retry_after: Some(wait),
            ..self.followed_by(format_args!("; try again in {} s", wait.as_secs()))
        }
    }

    pub(crate) fn preceded_by(self, doing: impl Display) -> Self {
        Self { message: format!("{doing}: {}", self.message), ..self }
    }

    pub(crate) fn followed_by(self, more: impl Display) -> Self {
        Self { message: format!("{}{more}", self.message), ..self }
    }
}

/// Makes an [`Error`] of the named kind from a format string.
macro_rules! error {
    ($kind:ident, $($format:tt)*) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($format)*))
    };
}
pub(crate) use error;

pub(crate) fn status(error: Error) -> Status {
    let code = CODES.iter().find(|(kind, _)| *kind == error.kind).map_or(Code::Internal, |(_, code)| *code);
    let mut status = Status::new(code, error.message);
    if let Some(wait) = error.retry_after {
        status.metadata_mut().insert(RETRY_AFTER, wait.as_secs().into());
    }
    status
}

pub(crate) fn from_status(status: Status) -> Error {
    // Only a status that was made on this side, from a broken connection, has a source.
    if std::error::Error::source(&status).is_some() {
        return error!(Unavailable, "the supervisor went away; the next command starts it again");
    }
    let kind =
        CODES.iter().find(|(_, code)| *code == status.code()).map_or(ErrorKind::Other, |(kind, _)| *kind);
    let seconds = status.metadata().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    Error { retry_after: seconds.map(Duration::from_secs), ..Error::new(kind, status.message()) }
}

pub(crate) fn from_failure(failure: Failure) -> Error {
    let kind = match failure.kind() {
        failure::Kind::Invalid => ErrorKind::Invalid,
        failure::Kind::NotFound => ErrorKind::NotFound,
        failure::Kind::AlreadyExists => ErrorKind::AlreadyExists,
        failure::Kind::PermissionDenied => ErrorKind::PermissionDenied,
        failure::Kind::NoSpace | failure::Kind::LimitReached => ErrorKind::Exhausted,
        failure::Kind::CommandNotFound => ErrorKind::CommandNotFound,
        failure::Kind::NotExecutable => ErrorKind::NotExecutable,
        failure::Kind::UnknownUser => ErrorKind::UnknownUser,
        failure::Kind::Unsupported => ErrorKind::Refused,
        failure::Kind::Other => ErrorKind::Other,
    };
    Error::new(kind, text::line(failure.message.as_bytes()))
}

pub(crate) fn unexpected() -> Error {
    error!(Other, "the reply was not of the kind that was asked for")
}

/// Says what was being done when an error on the host came.
pub(crate) trait Context<T> {
    fn context(self, doing: impl Display) -> Result<T>;
}

impl<T, E: Into<Box<dyn std::error::Error>>> Context<T> for Result<T, E> {
    fn context(self, doing: impl Display) -> Result<T> {
        self.map_err(|cause| {
            let cause = cause.into();
            if let Some(ours) = cause.downcast_ref::<Error>() {
                return ours.clone().preceded_by(doing);
            }
            let reason = cause.to_string();
            // Firecracker, SQLite and mke2fs give only text.
            if ["No space left", "disk is full", "quota exceeded"].iter().any(|sign| reason.contains(sign)) {
                return error!(
                    Exhausted,
                    "{doing}: the host's disk is full; free some space, then try again"
                );
            }
            let kind = match cause.downcast_ref::<io::Error>().map(io::Error::kind) {
                Some(io::ErrorKind::PermissionDenied) => ErrorKind::PermissionDenied,
                _ => ErrorKind::Other,
            };
            Error::new(kind, format!("{doing}: {}", reason.split(" (os error").next().unwrap_or(&reason)))
        })
    }
}

/// Runs work that waits on the host's disk, off the async threads.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.context("a thread failed")?
}
