//! Serves gRPC on the control link.

use std::convert::Infallible;
use std::sync::Arc;

use airlock_protocol::guest::guest_server::{Guest, GuestServer};
use airlock_protocol::{CHUNK, CONNECTION_WINDOW, CONTROL_PORT, STREAM_WINDOW};
use anyhow::Result;
use hyper::body::Incoming;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::service::service_fn;
use hyper::{Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::task::JoinHandle;
use tonic::Status;
use tonic::body::Body;
use tonic::codegen::Service as _;

use crate::job::stream::{Events, Requests};
use crate::link::{self, Io, Transport};

const ATTACH_PATH: &str = "/airlock.guest.v1.Guest/Attach";

/// `Attach` carries the bulk of the bytes, so it is served apart from tonic's calls.
pub trait Service: Guest {
    fn open_stream(&self, requests: Requests) -> impl Future<Output = Result<Events, Status>> + Send;
}

async fn route(service: Arc<impl Service>, request: Request<Incoming>) -> Result<Response<Body>, Infallible> {
    if request.uri().path() != ATTACH_PATH {
        return GuestServer::from_arc(service).call(request).await;
    }
    let events = service.open_stream(Requests::new(request.into_body())).await;
    Ok(events.map_or_else(Status::into_http, |events| {
        let mut response = Response::new(Body::new(events));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
        response
    }))
}

pub async fn serve(transport: Transport, service: impl Service) -> Result<()> {
    let mut control = ControlServer { service: Arc::new(service), link: None };
    link::accept(transport, CONTROL_PORT, "control", |link| control.replace(link)).await
}

/// The host keeps one link, so a new link aborts the old one and every request on it.
struct ControlServer<S> {
    service: Arc<S>,
    link: Option<JoinHandle<hyper::Result<()>>>,
}

impl<S: Service> ControlServer<S> {
    fn replace(&mut self, io: Box<dyn Io>) {
        let service = self.service.clone();
        let connection = hyper::server::conn::http2::Builder::new(TokioExecutor::new())
            .initial_connection_window_size(CONNECTION_WINDOW)
            .initial_stream_window_size(STREAM_WINDOW)
            // A message of input then fits one frame.
            .max_frame_size(2 * CHUNK as u32)
            .max_concurrent_streams(None)
            .max_pending_accept_reset_streams(crate::job::MAX_LIVE_JOBS)
            .auto_date_header(false)
            .serve_connection(TokioIo::new(io), service_fn(move |request| route(service.clone(), request)));
        if let Some(old) = self.link.replace(tokio::spawn(connection)) {
            old.abort();
        }
    }
}
