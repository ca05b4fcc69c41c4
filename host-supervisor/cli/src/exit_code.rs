//! The exit codes of failures, which follow Docker's.

use airlock_common::error::{Error, ErrorKind};

/// Airlock itself failed. Commands seldom use this code.
pub const FAILED: u8 = 125;

pub fn for_error(error: &Error) -> u8 {
    match error.kind() {
        ErrorKind::CommandNotFound => 127,
        ErrorKind::NotExecutable => 126,
        _ => FAILED,
    }
}
