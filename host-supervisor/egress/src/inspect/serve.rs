//! Sets up TLS and HTTP with the guest and the server, and serves the guest's requests.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use airlock_common::link::Io;
use airlock_common::locks::lock;
use hyper::server::conn as server;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;

use super::exchange::Exchange;
use super::websocket;
use crate::flow::{Flow, FlowError};
use crate::http_client::{
    self, CONNECTION_WINDOW, Driver, HTTP1, HTTP2, MAX_HEAD_BYTES, MAX_HEADERS, Protocol, STREAM_WINDOW,
};
use crate::prefixed_io::PrefixedIo;
use crate::sniff::{Preamble, sniff};
use crate::tcp::{Socket, Stream};
use crate::upstream::Upstream;

const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(120);
/// This applies to a request's headers, and so also to the wait between requests.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_STREAMS: u32 = 100;
/// HTTP/1.1 has a buffer for reading and one for writing on each side, and TLS has smaller ones.
const HTTP1_BYTES: usize = 6 * MAX_HEAD_BYTES;
/// The guest may fill its connection's window, and the server its own, which is four times that.
const HTTP2_BYTES: usize = HTTP1_BYTES + 5 * CONNECTION_WINDOW as usize;

/// Holds both connections, ready for HTTP. If the server's failed, each request is told why.
struct Transports {
    guest: Box<dyn Io>,
    server: Result<Box<dyn Io>, String>,
    is_http2: bool,
    over_tls: bool,
}

pub async fn serve(flow: &Arc<Flow>, guest: Stream, upstream: Upstream) -> Result<(), FlowError> {
    let timed_out = |_| FlowError::Denied("it is inspected, and began neither TLS nor HTTP in time".into());
    let guest_socket = guest.socket();
    let transports =
        timeout(HANDSHAKE_TIMEOUT, handshake(flow, guest, upstream)).await.map_err(timed_out)??;
    serve_requests(flow, transports, Some(guest_socket)).await
}

/// Serves a client in this process, which speaks plain HTTP/1.1 whether or not `server` has TLS.
pub async fn serve_local(
    flow: &Arc<Flow>,
    client: Box<dyn Io>,
    server: Box<dyn Io>,
    over_tls: bool,
) -> Result<(), FlowError> {
    serve_requests(flow, Transports { guest: client, server: Ok(server), is_http2: false, over_tls }, None)
        .await
}

async fn serve_requests(
    flow: &Arc<Flow>,
    transports: Transports,
    guest_socket: Option<Arc<Socket>>,
) -> Result<(), FlowError> {
    let turns = &flow.session.egress.share.turns;
    let mut memory = flow.session.egress.reservation();
    memory
        .grow(if transports.is_http2 { HTTP2_BYTES } else { HTTP1_BYTES })
        .map_err(|over_quota| FlowError::Denied(over_quota.to_string()))?;
    let connected = match transports.server {
        Ok(server) => http_client::start_http(server, transports.is_http2, turns)
            .await
            .map_err(|error| error.to_string()),
        Err(reason) => Err(reason),
    };
    let (sender, mut driver) = match connected {
        Ok((sender, driver)) => (Ok(sender), driver),
        Err(reason) => (Err(reason), Box::pin(std::future::pending()) as Driver),
    };
    let exchange = Arc::new(Exchange {
        flow: flow.clone(),
        sender,
        guest_socket,
        protocol: Protocol { is_http2: transports.is_http2, over_tls: transports.over_tls },
        upgrade: Mutex::default(),
        pattern_cache: Mutex::default(),
    });
    let guest = TokioIo::new(transports.guest);
    let service = service_fn(|request| exchange.clone().handle(request));
    // When the server hangs up, so does the gateway, once it has passed on what it has.
    let served = if transports.is_http2 {
        let mut builder = server::http2::Builder::new(turns.clone());
        builder
            .auto_date_header(false)
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEAD_BYTES as u32);
        builder.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
        let mut serving =
            pin!(builder.max_send_buf_size(STREAM_WINDOW as usize / 4).serve_connection(guest, service));
        tokio::select! {
            served = &mut serving => served,
            () = &mut driver => {
                serving.as_mut().graceful_shutdown();
                serving.await
            }
        }
    } else {
        let mut builder = server::http1::Builder::new();
        builder.auto_date_header(false).preserve_header_case(true).half_close(true);
        builder.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(MAX_HEAD_BYTES);
        let mut serving =
            pin!(builder.max_headers(MAX_HEADERS).serve_connection(guest, service).with_upgrades());
        tokio::select! {
            served = &mut serving => served,
            () = &mut driver => {
                if lock(&exchange.upgrade).is_none() {
                    serving.as_mut().graceful_shutdown();
                }
                serving.await
            }
        }
    };
    let upgrade = lock(&exchange.upgrade).take();
    match (served, upgrade) {
        (Ok(()), Some(websocket::Upgrade::Accepted(tunnel))) => tunnel.relay().await,
        (Err(error), _) if error.is_parse() => {
            Err(FlowError::Denied(format!("it is inspected, and is not HTTP: {error}")))
        }
        // Most clients hang up with no TLS close_notify, and each request's entry tells how that went.
        _ => Ok(()),
    }
}

async fn handshake(flow: &Flow, mut guest: Stream, upstream: Upstream) -> Result<Transports, FlowError> {
    let (preamble, prefix) = sniff(&mut guest).await?;
    flow.check_preamble(&preamble)?;
    let Preamble::Tls { protocols, .. } = preamble else {
        let is_http2 = prefix.starts_with(b"PRI ");
        let guest = Box::new(PrefixedIo::new(prefix, guest));
        return Ok(Transports { guest, server: Ok(Box::new(upstream)), is_http2, over_tls: false });
    };
    let host = flow.to.target.to_string();
    let offered: Vec<Vec<u8>> =
        [HTTP2, HTTP1].map(Vec::from).into_iter().filter(|ours| protocols.contains(ours)).collect();
    let effective = flow.session.egress.loaded_policy();
    let server = http_client::start_tls(&effective.settings, &host, offered.clone(), upstream).await;
    let protocol = match &server {
        Ok(server) => server.get_ref().1.alpn_protocol().map(Vec::from),
        Err(_) => offered.last().cloned(),
    };
    let config = flow.session.egress.gateway.ca.server_config(&host, protocol.as_deref());
    let acceptor = TlsAcceptor::from(config.map_err(|error| FlowError::Failed(error.to_string()))?);
    let guest = acceptor.accept(PrefixedIo::new(prefix, guest)).await;
    let guest = guest.map_err(|error| {
        FlowError::Failed(format!("the guest's TLS failed; does it trust the gateway's CA? ({error})"))
    })?;
    let server = server.map(|server| Box::new(server) as Box<dyn Io>).map_err(|error| {
        format!("TLS with {host} failed: {error}; a private CA goes under `ca_files` in config.toml")
    });
    Ok(Transports {
        guest: Box::new(guest),
        server,
        is_http2: protocol.as_deref() == Some(HTTP2),
        over_tls: true,
    })
}
