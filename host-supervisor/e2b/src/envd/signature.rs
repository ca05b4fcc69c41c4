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

/// This is the length of a SHA-256 in base64.
const DIGEST_CHARACTERS: usize = 43;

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

/// The id of the sandbox that a search has found to have signed a request.
#[derive(Clone)]
pub(super) struct Signer(pub String);

pub(super) fn invalid_signature() -> Failure {
    Failure::unauthorized("invalid signature")
}

/// A signature that has the right form and has not expired.
pub(super) struct Signature {
    given: String,
    /// This has hashed all that comes before the token, so a long path costs its length only once.
    before_token: Sha256,
    after_token: String,
}

impl Signature {
    pub fn of(request: &Request) -> Outcome<Self> {
        let Query { path, username, signature, signature_expiration } = Query::of(request.uri())?;
        let given = signature.as_deref().and_then(|given| given.strip_prefix("v1_"));
        let given = given.filter(|given| given.len() == DIGEST_CHARACTERS).ok_or_else(invalid_signature)?;
        if signature_expiration.is_some_and(|seconds| seconds < units::since_epoch().as_secs() as i64) {
            return Err(Failure::unauthorized("signature is already expired"));
        }
        let operation = if request.method() == Method::POST { "write" } else { "read" };
        let path = path.unwrap_or_default();
        let user = username.unwrap_or_default();
        Ok(Self {
            given: given.into(),
            before_token: Sha256::new_with_prefix(format!("{path}:{operation}:{user}:")),
            after_token: signature_expiration.map(|seconds| format!(":{seconds}")).unwrap_or_default(),
        })
    }

    pub fn is_by(&self, server: &Server, id: &str) -> bool {
        let hasher = self.before_token.clone().chain_update(server.token(ACCESS_TOKEN, id));
        let digest = hasher.chain_update(&self.after_token).finalize();
        constant_time_eq(&self.given, &BASE64_STANDARD_NO_PAD.encode(digest))
    }
}

/// Returns the id of the sandbox whose token made the signature. If the URL names none, a search must have run.
pub fn signer(server: &Server, request: &Request, named: Option<String>) -> Outcome<String> {
    let signature = Signature::of(request)?;
    let id = named.or_else(|| request.extensions().get::<Signer>().map(|found| found.0.clone()));
    id.filter(|id| signature.is_by(server, id)).ok_or_else(invalid_signature)
}
