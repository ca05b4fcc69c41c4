//! An error as the page shows it: a status, and `{message}`.

use airlock_common::error::Error;
use airlock_common::refusal::Refusal;
use airlock_http::{conceal, status_of};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde_json::json;

pub type Outcome<T> = Result<T, Failure>;

#[derive(Clone, Debug)]
pub struct Failure {
    status: StatusCode,
    message: String,
    for_owners: Disclosure,
}

/// A message may tell of the host's files and settings, which are not an owner's business.
#[derive(Clone, Debug)]
enum Disclosure {
    Whole,
    Instead(String),
    /// The message goes to the log.
    None,
}

/// The page adds no advice of its own, so this names its buttons.
fn advice(refusal: &Refusal) -> String {
    match refusal {
        Refusal::NoSandbox(_) | Refusal::NoCheckpoint(_) => "; it may have been removed",
        Refusal::NoTemplate(_) => "; Templates lists them",
        Refusal::Paused { .. } | Refusal::InterruptedByPause { .. } => "; Resume brings it back",
        Refusal::Lost { .. } => "; Boot from disk brings back its files",
        Refusal::Hung { .. } => "; wait, or roll it back",
        _ => "",
    }
    .into()
}

impl Failure {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), for_owners: Disclosure::Whole }
    }

    pub fn invalid(message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, message)
    }

    pub fn for_operator_alone() -> Self {
        Self::new(StatusCode::FORBIDDEN, "only the operator can do that, in `airlock console` on the host")
    }

    /// An error that the guest gave holds nothing of the host's.
    pub fn from_guest(error: Error) -> Self {
        match error.into() {
            failure @ Self { for_owners: Disclosure::None, .. } => {
                Self { for_owners: Disclosure::Whole, ..failure }
            }
            failure => failure,
        }
    }

    pub fn for_viewer(self, is_operator: bool) -> String {
        match self.for_owners {
            Disclosure::Instead(message) if !is_operator => message,
            Disclosure::None if !is_operator => conceal(self.message),
            _ => self.message,
        }
    }

    /// Gives a response the message that [`IntoResponse`] held back.
    pub fn complete(mut response: Response, is_operator: bool) -> Response {
        match response.extensions_mut().remove::<Self>() {
            Some(failure) => {
                (failure.status, Json(json!({"message": failure.for_viewer(is_operator)}))).into_response()
            }
            None => response,
        }
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = status_of(&error);
        // The rest of that message is why it was lost.
        let lost = error.refusals().iter().find(|refusal| matches!(refusal, Refusal::Lost { .. }));
        let for_owners = match (lost, status) {
            (Some(lost), _) => Disclosure::Instead(format!("{lost}{}", advice(lost))),
            (None, Some(_)) => Disclosure::Whole,
            (None, None) => Disclosure::None,
        };
        Self {
            status: status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR),
            message: error.advise(advice).to_string(),
            for_owners,
        }
    }
}

/// What may be said depends on who asked, which a handler's error does not know.
impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.status, Extension(self)).into_response()
    }
}

#[test]
fn an_owner_is_told_nothing_of_the_host() {
    let lost = Refusal::Lost { id: "a".into(), last_checkpoint: None }.into_error().with_suffix(": /var/lib");
    let failures =
        [Failure::from_guest(lost), airlock_common::error::error!(Other, "reading /var/lib").into()];
    for failure in failures {
        assert_eq!(
            [true, false].map(|is_operator| failure.clone().for_viewer(is_operator).contains("/var")),
            [true, false]
        );
    }
}
