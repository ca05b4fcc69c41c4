//! Signed URLs, with which anyone may read or write one file.

use airlock_common::units;
use airlock_core::keys::constant_time_eq;
use axum::extract::Request;
use axum::http::{Method, Uri};
use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use crate::failure::{Failure, Outcome};
use crate::server::Server;
use crate::wire::ACCESS_TOKEN;

#[derive(Deserialize)]
pub struct Query {
    pub path: Option<String>,
    pub username: Option<String>,
    signature: Option<String>,
    signature_expiration: Option<i64>,
}

impl Query {
    pub fn of(uri: &Uri) -> Outcome<Self> {
        axum::extract::Query::try_from_uri(uri)
            .map(|query| query.0)
            .map_err(|error| Failure::invalid(error.body_text()))
    }
}

pub fn is_signed(request: &Request) -> bool {
    request.uri().path() == crate::wire::FILES_ROUTE
        && Query::of(request.uri()).is_ok_and(|query| query.signature.is_some())
}

/// Returns the id of the sandbox whose token made the signature. The URL may not name it, and then each is tried.
pub fn signer(server: &Server, request: &Request, named: Option<String>) -> Outcome<String> {
    let Query { path, username, signature, signature_expiration } = Query::of(request.uri())?;
    let operation = if request.method() == Method::POST { "write" } else { "read" };
    let path = path.unwrap_or_default();
    let user = username.unwrap_or_default();
    let signature = signature.unwrap_or_default();
    let expiry = signature_expiration.map(|seconds| format!(":{seconds}")).unwrap_or_default();
    let has_signed = |id: &str| {
        let digest =
            Sha256::digest(format!("{path}:{operation}:{user}:{}{expiry}", server.token(ACCESS_TOKEN, id)));
        constant_time_eq(&signature, &format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest)))
    };
    let id = match named {
        Some(id) => Some(id).filter(|id| has_signed(id)),
        None => server.tenants.records(|record| has_signed(&record.id)).pop().map(|record| record.id),
    };
    let id = id.ok_or_else(|| Failure::unauthorized("invalid signature"))?;
    if signature_expiration.is_some_and(|seconds| seconds < units::since_epoch().as_secs() as i64) {
        return Err(Failure::unauthorized("signature is already expired"));
    }
    Ok(id)
}
