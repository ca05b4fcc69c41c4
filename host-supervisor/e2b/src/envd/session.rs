//! The guest that a request is for, and the user that it acts as.

use std::sync::Arc;

use airlock_common::error::from_failure;
use airlock_common::ids::Named;
use airlock_core::account::OpenRequest;
use airlock_core::guest;
use airlock_core::sandbox::{GuestHandle, Sandbox};
use airlock_protocol::guest::{Request, UserPath, reply, request};
use axum::extract::FromRequestParts;
use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use base64::prelude::{BASE64_STANDARD, Engine};

use super::signature;
use crate::failure::{Failure, Outcome};
use crate::wire::{FILES_ROUTE, header};

const DEFAULT_USER: &str = "user";

/// Wakes a sandbox that resumes by itself.
pub async fn guest_of(sandbox: &Sandbox) -> Outcome<GuestHandle> {
    sandbox.guest().await.map_err(|_| Failure::gone(sandbox.id()))
}

/// A running sandbox, and the user that a request acts as.
pub struct Session {
    pub sandbox: Sandbox,
    pub guest: GuestHandle,
    pub user: String,
    /// What a handler keeps in memory is charged to this.
    pub open: Arc<OpenRequest>,
}

impl<S: Sync> FromRequestParts<S> for Session {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Outcome<Self> {
        let (sandbox, open) = (parts.extensions.remove::<Sandbox>())
            .zip(parts.extensions.remove::<Arc<OpenRequest>>())
            .ok_or_else(|| Failure::internal("no sandbox was admitted"))?;
        let named = header(&parts.headers, AUTHORIZATION.as_str()).and_then(|given| {
            let login =
                String::from_utf8(BASE64_STANDARD.decode(given.strip_prefix("Basic ")?).ok()?).ok()?;
            login.split(':').next().map(String::from)
        });
        // A signature covers the query's user, so for files only that counts.
        let named =
            if parts.uri.path() == FILES_ROUTE { signature::Query::of(&parts.uri)?.username } else { named };
        let user = named
            .filter(|user| !user.is_empty())
            .unwrap_or_else(|| sandbox.with_record(|record| record.setup.config.user.clone()));
        let user = if user.is_empty() { DEFAULT_USER.into() } else { user };
        Ok(Self { guest: guest_of(&sandbox).await?, sandbox, user, open })
    }
}

impl Session {
    /// As in E2B, root does the work, and what it makes is the user's.
    pub fn user_path(&self, path: &str) -> UserPath {
        UserPath { path: from_home(path).into(), user: self.user.clone(), elevated: true }
    }

    pub async fn call(&self, kind: request::Kind) -> Outcome<Option<reply::Kind>> {
        let request = Request { id: String::new(), kind: Some(kind) };
        guest::check_size(&request)?;
        match self.guest.call(request).await.map_err(|_| Failure::gone(self.sandbox.id()))?.kind {
            Some(reply::Kind::Failure(failure)) => Err(Failure::from_guest(from_failure(failure))),
            reply => Ok(reply),
        }
    }
}

/// The agent starts relative paths at the user's home, which is also what `~` means.
pub fn from_home(path: &str) -> String {
    match path.strip_prefix('~') {
        Some(rest) if rest.is_empty() || rest.starts_with('/') => format!(".{rest}"),
        _ if path.is_empty() => ".".into(),
        _ => path.into(),
    }
}

pub fn unexpected_reply() -> Failure {
    Failure::from_guest(airlock_common::error::unexpected())
}
