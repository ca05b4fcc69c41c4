//! What E2B's daemon serves inside a sandbox. Here the host serves it, and asks the agent.

pub(super) mod connect;
mod entries;
mod form;
mod processes;
mod search;
mod session;
mod signature;
mod transfer;
mod watch;

use std::sync::Arc;

use airlock_core::sandbox::Sandbox;
use axum::extract::DefaultBodyLimit;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Extension, Router};

pub use self::search::SignerSearch;
pub use self::session::guest_of;
pub use self::signature::{is_signed, signer};
use crate::wire::FILES_ROUTE;

/// Only these routes read their bodies as they come.
pub const STREAMED_ROUTES: [&str; 2] = [FILES_ROUTE, "/process.Process/StreamInput"];

pub fn routes() -> Router {
    let health = async |Extension(sandbox): Extension<Sandbox>| {
        guest_of(&sandbox).await.map(|_| StatusCode::NO_CONTENT)
    };
    Router::new()
        .route("/health", get(health))
        .route(FILES_ROUTE, get(transfer::download).post(transfer::upload))
        .route("/process.Process/Start", post(processes::start))
        .route("/process.Process/Connect", post(processes::connect))
        .route("/process.Process/List", post(processes::list))
        .route("/process.Process/SendInput", post(processes::send_input))
        .route("/process.Process/StreamInput", post(processes::stream_input))
        .route("/process.Process/CloseStdin", post(processes::close_stdin))
        .route("/process.Process/SendSignal", post(processes::send_signal))
        .route("/process.Process/Update", post(processes::update))
        .route("/filesystem.Filesystem/Stat", post(entries::stat))
        .route("/filesystem.Filesystem/ListDir", post(entries::list))
        .route("/filesystem.Filesystem/MakeDir", post(entries::make_dir))
        .route("/filesystem.Filesystem/Move", post(entries::rename))
        .route("/filesystem.Filesystem/Remove", post(entries::remove))
        .route("/filesystem.Filesystem/WatchDir", post(watch::stream))
        .route("/filesystem.Filesystem/CreateWatcher", post(watch::create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(watch::events))
        .route("/filesystem.Filesystem/RemoveWatcher", post(watch::remove))
        .fallback(crate::failure::unimplemented)
        .layer(DefaultBodyLimit::max(connect::MAX_MESSAGE))
        .with_state(Arc::new(watch::Watchers::default()))
}
