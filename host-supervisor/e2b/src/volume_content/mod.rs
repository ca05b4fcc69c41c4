//! The routes for a volume's contents. Each request has that volume's token, and no key.

mod entries;
mod failure;
mod request;
mod threads;
mod transfer;

use axum::Router;
use axum::routing::get;

pub use self::request::{PREFIX, authorize};
pub use self::threads::VolumeThreads;
use crate::failure::unimplemented;
use crate::server::Shared;

pub fn routes(server: Shared) -> Router {
    Router::new()
        .route("/volumecontent/{id}/path", get(entries::stat).patch(entries::change).delete(entries::remove))
        .route("/volumecontent/{id}/dir", get(entries::list).post(entries::make_folder))
        .route("/volumecontent/{id}/file", get(transfer::download).put(transfer::upload))
        .fallback(unimplemented)
        .with_state(server)
}
