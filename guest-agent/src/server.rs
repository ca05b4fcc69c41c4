//! Serves gRPC on the control link.

use airlock_protocol::guest::guest_server::{Guest, GuestServer};
use airlock_protocol::{CHUNK, CONNECTION_WINDOW, CONTROL_PORT, STREAM_WINDOW};
use anyhow::Result;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tokio::task::JoinHandle;

use crate::link::{self, Io, Transport};

pub async fn serve(transport: Transport, service: impl Guest) -> Result<()> {
    let mut control = ControlServer { server: GuestServer::new(service), link: None };
    link::accept(transport, CONTROL_PORT, "control", |link| control.replace(link)).await
}

/// The host keeps one link, so a new link aborts the old one and every request on it.
struct ControlServer<S> {
    server: GuestServer<S>,
    link: Option<JoinHandle<hyper::Result<()>>>,
}

impl<S: Guest> ControlServer<S> {
    fn replace(&mut self, io: Box<dyn Io>) {
        let connection = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_stream_window_size(STREAM_WINDOW)
            .max_frame_size(CHUNK as u32)
            .max_concurrent_streams(None)
            .max_pending_accept_reset_streams(crate::job::MAX_LIVE_JOBS)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(io), TowerToHyperService::new(self.server.clone()));
        if let Some(old) = self.link.replace(tokio::spawn(connection)) {
            old.abort();
        }
    }
}
