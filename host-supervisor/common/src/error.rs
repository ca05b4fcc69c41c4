//! The one error type. Its message is written for the user: the cause, then the remedy.
//!
//! Its hidden methods are for Airlock's own crates, and are no part of the released API.

use std::fmt::Display;
use std::io;
use std::time::Duration;

use airlock_protocol::guest::{Failure, failure};
use tonic::{Code, Status};

use crate::refusal::{OLD_AGENT, Refusal};
use crate::text;

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a request failed. Text that came from a guest is escaped, so it is safe to print.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    retry_after: Option<Duration>,
    /// The message holds the text of each of these.
    refusals: Vec<Refusal>,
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
    #[doc(hidden)]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), retry_after: None, refusals: Vec::new() }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// When to try again, if the request was refused because the host or a quota is full.
    pub fn retry_after(&self) -> Option<Duration> {
        self.retry_after
    }

    #[doc(hidden)]
    pub fn with_retry_after(self, wait: Duration) -> Self {
        Self {
            retry_after: Some(wait),
            ..self.with_suffix(format_args!("; try again in {} s", wait.as_secs()))
        }
    }

    #[doc(hidden)]
    pub fn with_prefix(self, doing: impl Display) -> Self {
        Self { message: format!("{doing}: {}", self.message), ..self }
    }

    #[doc(hidden)]
    pub fn with_suffix(self, more: impl Display) -> Self {
        Self { message: format!("{}{more}", self.message), ..self }
    }

    /// Marks refusals whose text the message already holds.
    #[doc(hidden)]
    pub fn with_refusals(mut self, refusals: impl IntoIterator<Item = Refusal>) -> Self {
        self.refusals.extend(refusals);
        self
    }

    #[doc(hidden)]
    pub fn refusals(&self) -> &[Refusal] {
        &self.refusals
    }

    /// Puts a front end's advice, which brings its own punctuation, right after each refusal's text.
    #[doc(hidden)]
    pub fn advise(mut self, advice: fn(&Refusal) -> String) -> Self {
        for refusal in std::mem::take(&mut self.refusals) {
            let fact = refusal.to_string();
            self.message = self.message.replacen(&fact, &format!("{fact}{}", advice(&refusal)), 1);
        }
        self
    }
}

impl Refusal {
    /// This is no `From`, which would add `Refusal` to the released API of `Error`.
    pub fn into_error(self) -> Error {
        use Refusal::*;
        let kind = match self {
            NoSandbox(_)
            | NoCheckpoint(_)
            | NoForkSource(_)
            | NoTemplate(_)
            | NoTemplateOrImage(_)
            | NoSecret(_)
            | NoVolume(_)
            | NoKey
            | NoNode(_)
            | SecretVariableUnset(_) => ErrorKind::NotFound,
            SandboxNameTaken(_) | CheckpointNameTaken(_) => ErrorKind::AlreadyExists,
            Paused { .. }
            | InterruptedByPause { .. }
            | Lost { .. }
            | VolumeInUse { .. }
            | MemoryUnusable
            | NoKvm(_)
            | BuildBlocked(_)
            | NodeNameTaken(_)
            | NodeKeysDiffer => ErrorKind::Refused,
            Hung { .. } => ErrorKind::Unavailable,
            TooManyCpus { .. }
            | SizeNeedsColdBoot
            | SizeOutOfRange { .. }
            | NotAnExport
            | SecretNeedsHosts => ErrorKind::Invalid,
            Stalled { .. } | QuotaFull(_) | BuildOutOfMemory(_) | BuildTimedOut(_) => ErrorKind::Exhausted,
        };
        Error::new(kind, self.to_string()).with_refusals([self])
    }
}

/// Makes an [`Error`] of the named kind from a format string.
#[doc(hidden)]
#[macro_export]
macro_rules! __error {
    ($kind:ident, $($format:tt)*) => {
        $crate::error::Error::new($crate::error::ErrorKind::$kind, format!($($format)*))
    };
}
pub use __error as error;

pub fn to_status(error: Error) -> Status {
    let code = CODES.iter().find(|(kind, _)| *kind == error.kind).map_or(Code::Internal, |(_, code)| *code);
    let mut status = Status::new(code, error.message);
    if let Some(wait) = error.retry_after {
        status.metadata_mut().insert(RETRY_AFTER, wait.as_secs().into());
    }
    status
}

pub fn from_status(status: Status) -> Error {
    // Only a status that was made on this side, from a broken connection, has a source.
    if std::error::Error::source(&status).is_some() {
        return error!(Unavailable, "the supervisor went away; the next command starts it again");
    }
    let kind =
        CODES.iter().find(|(_, code)| *code == status.code()).map_or(ErrorKind::Other, |(kind, _)| *kind);
    let seconds = status.metadata().get(RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
    Error { retry_after: seconds.map(Duration::from_secs), ..Error::new(kind, status.message()) }
}

pub fn from_failure(failure: Failure) -> Error {
    let kind = match failure.kind() {
        failure::Kind::Invalid => ErrorKind::Invalid,
        failure::Kind::NotFound => ErrorKind::NotFound,
        failure::Kind::AlreadyExists => ErrorKind::AlreadyExists,
        failure::Kind::PermissionDenied => ErrorKind::PermissionDenied,
        failure::Kind::NoSpace | failure::Kind::LimitReached => ErrorKind::Exhausted,
        failure::Kind::CommandNotFound => ErrorKind::CommandNotFound,
        failure::Kind::NotExecutable => ErrorKind::NotExecutable,
        failure::Kind::UnknownUser => ErrorKind::UnknownUser,
        failure::Kind::Unsupported => return error!(Refused, "{OLD_AGENT}"),
        failure::Kind::Other => ErrorKind::Other,
    };
    Error::new(kind, text::line(failure.message.as_bytes()))
}

pub fn unexpected() -> Error {
    error!(Other, "the reply was not of the kind that was asked for")
}

/// Says what was being done when an error on the host came.
pub trait Context<T> {
    fn context(self, doing: impl Display) -> Result<T>;
}

impl<T, E: Into<Box<dyn std::error::Error>>> Context<T> for Result<T, E> {
    fn context(self, doing: impl Display) -> Result<T> {
        self.map_err(|cause| {
            let cause = cause.into();
            if let Some(ours) = cause.downcast_ref::<Error>() {
                return ours.clone().with_prefix(doing);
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

#[test]
fn advice_follows_its_refusal_however_the_message_has_grown() {
    let lost = Refusal::Lost { id: "a".into(), last_checkpoint: None }.into_error();
    let error = Err::<(), _>(lost.with_suffix(". The cause: b")).context("forking").unwrap_err();
    assert_eq!(error.to_string(), "forking: sandbox a is lost. The cause: b");
    let advised = error.advise(|_| "; boot it".into()).advise(|_| "; again".into());
    assert_eq!(advised.to_string(), "forking: sandbox a is lost; boot it. The cause: b");
    assert_eq!(advised.kind(), ErrorKind::Refused);
}
