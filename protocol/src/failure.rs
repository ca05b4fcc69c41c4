//! Makes `Failure` an ordinary Rust error.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind};

use crate::guest::failure::Kind;
use crate::guest::{Failure, Reply, reply};

impl Failure {
    pub fn new(kind: Kind, message: impl Into<String>) -> Self {
        Self { kind: kind.into(), message: message.into() }
    }
}

impl Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Failure {}

impl From<Result<Option<reply::Kind>, Failure>> for Reply {
    fn from(result: Result<Option<reply::Kind>, Failure>) -> Self {
        Self { kind: result.unwrap_or_else(|failure| Some(reply::Kind::Failure(failure))) }
    }
}

/// Turns an I/O error into a [`Failure`] that says what was being done.
pub trait Describe<T> {
    fn describe(self, context: impl Display) -> Result<T, Failure>;
}

impl<T, E: Into<io::Error>> Describe<T> for Result<T, E> {
    fn describe(self, context: impl Display) -> Result<T, Failure> {
        self.map_err(|error| {
            let error = error.into();
            let kind = match error.kind() {
                ErrorKind::NotFound => Kind::NotFound,
                ErrorKind::AlreadyExists => Kind::AlreadyExists,
                ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => Kind::PermissionDenied,
                ErrorKind::StorageFull | ErrorKind::QuotaExceeded => Kind::NoSpace,
                ErrorKind::InvalidInput
                | ErrorKind::InvalidData
                | ErrorKind::InvalidFilename
                | ErrorKind::IsADirectory
                | ErrorKind::NotADirectory
                | ErrorKind::DirectoryNotEmpty => Kind::Invalid,
                _ => Kind::Other,
            };
            let text = error.to_string();
            let reason = text.split(" (os error").next().unwrap_or(&text);
            Failure::new(kind, format!("{context}: {reason}"))
        })
    }
}
