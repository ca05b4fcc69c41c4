//! The control plane. Each request has a key, and sees only what that key's owner has.

mod builds;
mod catalog;
mod create;
mod describe;
mod extract;
mod lifecycle;
mod logs;
mod metrics;
mod names;
mod network;
mod page;
mod recipe;
mod secrets;
mod sizes;
mod snapshots;
mod templates;
mod times;
mod uploads;
mod volumes;

use axum::Router;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::middleware::{self, Next};
use axum::response::Response;
use axum::routing::{get, post, put};

pub use self::describe::with_tokens;
use self::extract::App;
pub use self::metrics::{LatestSamples, sampled_ids};
pub use self::names::find_snapshot;
pub use self::times::timestamp;
pub use self::uploads::signer as upload_signer;
use crate::failure::{Failure, Outcome, unimplemented};
use crate::server::Shared;

pub const MAX_BODY_BYTES: usize = 2 << 20;

pub fn routes(server: Shared) -> Router {
    let keyed = Router::new()
        .route("/sandboxes", get(describe::list_running).post(create::create))
        .route("/v2/sandboxes", get(describe::list).post(create::create))
        .route("/sandboxes/{id}", get(describe::info).delete(lifecycle::kill))
        .route("/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/v2/sandboxes/{id}/connect", post(lifecycle::connect))
        .route("/sandboxes/{id}/resume", post(lifecycle::resume))
        .route("/sandboxes/{id}/pause", post(lifecycle::pause))
        .route("/sandboxes/{id}/timeout", post(lifecycle::set_timeout))
        .route("/sandboxes/{id}/refreshes", post(lifecycle::refresh))
        .route("/sandboxes/{id}/paused-retention", put(lifecycle::set_retention))
        .route("/sandboxes/{id}/fork", post(create::fork))
        .route("/sandboxes/{id}/network", put(network::replace))
        .route("/sandboxes/{id}/metrics", get(metrics::over_time))
        .route("/sandboxes/metrics", get(metrics::latest))
        .route("/sandboxes/{id}/logs", get(logs::of_sandbox))
        .route("/v2/sandboxes/{id}/logs", get(logs::of_sandbox_v2))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/snapshots", get(snapshots::list))
        .route("/secrets", get(secrets::list).post(secrets::create))
        .route("/secrets/{id}", get(secrets::info).post(secrets::update).delete(secrets::remove))
        .route("/volumes", get(volumes::list).post(volumes::create))
        .route("/volumes/{id}", get(volumes::info).delete(volumes::remove))
        .route("/templates", get(catalog::list))
        .route("/v2/templates", get(catalog::page))
        .route("/templates/{id}", get(catalog::info).patch(templates::update).delete(templates::remove))
        .route("/v2/templates/{id}", get(catalog::info_v2).patch(templates::update))
        .route("/templates/{id}/builds", get(catalog::builds))
        .route("/templates/aliases/{alias}", get(templates::alias))
        .route("/templates/tags", post(templates::add_tags).delete(templates::remove_tags))
        .route("/templates/{id}/tags", get(templates::tags))
        .route("/templates/{id}/files/{hash}", get(uploads::link))
        .route("/templates/{id}/builds/{build}/status", get(builds::status))
        .route("/templates/{id}/builds/{build}/logs", get(logs::of_build))
        .route("/v2/templates/{id}/builds/{build}", post(builds::start))
        .route("/v3/templates", post(builds::request))
        .method_not_allowed_fallback(unimplemented)
        .fallback(unimplemented)
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .layer(middleware::from_fn_with_state(server.clone(), check_key))
        .with_state(server.clone());
    // An upload's URL is signed instead.
    let upload = put(uploads::receive).fallback_service(keyed.clone());
    Router::new().route("/templates/{id}/files/{hash}", upload).fallback_service(keyed).with_state(server)
}

async fn check_key(State(server): App, mut request: Request, next: Next) -> Outcome<Response> {
    let tenant = server.tenant_of(&request);
    let tenant =
        tenant.ok_or_else(|| Failure::unauthorized("send a key from `airlock key create` as X-API-Key"))?;
    request.extensions_mut().insert(tenant);
    Ok(next.run(request).await)
}
