//! What the control plane's handlers take from a request.

use airlock_core::sandbox::Sandbox;
use airlock_core::tenant::Tenant;
use axum::Extension;
use axum::extract::{FromRequestParts, RawPathParams, State};
use axum::http::request::Parts;

use crate::failure::{Failure, Outcome};
use crate::server::Shared;

pub type App = State<Shared>;
/// The owner of the request's key.
pub type Caller = Extension<Tenant>;

/// The sandbox that the path names, if it is the caller's.
pub struct OwnSandbox(pub Sandbox);

impl FromRequestParts<Shared> for OwnSandbox {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, server: &Shared) -> Outcome<Self> {
        let path = RawPathParams::from_request_parts(parts, server).await.map_err(Failure::invalid)?;
        let id = path.iter().find(|(name, _)| *name == "id").map_or("", |(_, id)| id);
        let sandbox = parts.extensions.get::<Tenant>().and_then(|tenant| tenant.sandbox(id));
        sandbox.map(Self).ok_or_else(|| Failure::not_found("sandbox", id))
    }
}
