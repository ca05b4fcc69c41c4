//! The JSON that the page asks for. It is no public API, and changes with the page.

mod actions;
mod catalog;
mod changes;
mod egress;
mod files;
mod health;
mod lineage;
mod processes;
mod reply;
mod sandboxes;
mod usage;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::routing::{get, post};

pub use self::sandboxes::describe;
pub use self::usage::Ids;
use crate::terminal;

pub const MAX_BODY_BYTES: usize = 16 << 10;

pub fn routes() -> Router {
    Router::new()
        .route("/api/me", get(health::me).delete(health::sign_out))
        .route("/api/sandboxes", get(sandboxes::list).post(actions::create))
        .route("/api/sandboxes/{id}", get(sandboxes::inspect).delete(actions::remove))
        .route("/api/sandboxes/{id}/pause", post(actions::pause))
        .route("/api/sandboxes/{id}/resume", post(actions::resume))
        .route("/api/sandboxes/{id}/checkpoint", post(actions::checkpoint))
        .route("/api/sandboxes/{id}/rollback", post(actions::roll_back))
        .route("/api/sandboxes/{id}/fork", post(actions::fork))
        .route("/api/checkpoints/{id}/fork", post(actions::fork_checkpoint))
        .route("/api/sandboxes/{id}/tree", get(lineage::tree))
        .route("/api/sandboxes/{id}/history", get(lineage::history))
        .route("/api/sandboxes/{id}/samples", get(usage::samples))
        .route("/api/activity", get(usage::activity))
        .route("/api/sandboxes/{id}/processes", get(processes::list))
        .route("/api/sandboxes/{id}/terminal", get(terminal::open))
        .route("/api/sandboxes/{id}/folder", get(files::folder))
        .route("/api/sandboxes/{id}/file", get(files::preview))
        .route("/api/sandboxes/{id}/download", get(files::download))
        .route("/api/sandboxes/{id}/changes", get(changes::list))
        .route("/api/sandboxes/{id}/apply", post(changes::apply))
        .route("/api/sandboxes/{id}/egress", get(egress::log))
        .route("/api/sandboxes/{id}/answer", post(egress::answer))
        .route("/api/sandboxes/{id}/allow", post(egress::allow))
        .route("/api/waiting", get(egress::waiting))
        .route("/api/templates", get(catalog::templates))
        .route("/api/builds", get(catalog::builds))
        .route("/api/build-log", get(catalog::build_log))
        .route("/api/volumes", get(catalog::volumes))
        .route("/api/secrets", get(catalog::secrets))
        .route("/api/health", get(health::health))
        .route("/api/health/examine", post(health::examine))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
}
