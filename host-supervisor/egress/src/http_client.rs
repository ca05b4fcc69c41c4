//! TLS and HTTP on the gateway's own connection to a server.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use airlock_common::error::{Context, Result};
use airlock_common::link::Io;
use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use hyper::body::Incoming;
use hyper::client::conn::{http1, http2};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::ServerName;

use crate::dial;
use crate::policy::{Destination, ResolvedAddress};
use crate::settings::Settings;
use crate::share::{Share, Turns};
use crate::upstream::Upstream;

pub const HTTP2: &[u8] = b"h2";
pub const HTTP1: &[u8] = b"http/1.1";
pub const MAX_HEAD_BYTES: usize = 128 << 10;
pub const MAX_HEADERS: usize = 256;
pub const STREAM_WINDOW: u32 = 256 << 10;
pub const CONNECTION_WINDOW: u32 = 4 * STREAM_WINDOW;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(20);

pub type Body = BoxBody<Bytes, hyper::Error>;
/// This must run for requests to move, and ends when the server's connection does.
pub type Driver = Pin<Box<dyn Future<Output = ()> + Send>>;

#[derive(Clone, Copy)]
pub struct Protocol {
    pub is_http2: bool,
    pub over_tls: bool,
}

pub enum Sender {
    Http1(tokio::sync::Mutex<http1::SendRequest<Body>>),
    Http2(http2::SendRequest<Body>),
}

impl Sender {
    pub async fn send(&self, request: Request<Body>) -> hyper::Result<Response<Incoming>> {
        match self {
            Self::Http1(sender) => {
                let mut sender = sender.lock().await;
                sender.ready().await?;
                sender.send_request(request).await
            }
            Self::Http2(sender) => sender.clone().send_request(request).await,
        }
    }

    pub async fn is_closed(&self) -> bool {
        match self {
            Self::Http1(sender) => sender.lock().await.is_closed(),
            Self::Http2(sender) => sender.is_closed(),
        }
    }
}

/// Verifies that the server is `host`.
pub async fn start_tls(
    settings: &Settings,
    host: &str,
    protocols: Vec<Vec<u8>>,
    upstream: Upstream,
) -> std::io::Result<TlsStream<Upstream>> {
    let mut config = settings.tls().clone();
    config.alpn_protocols = protocols;
    let name = ServerName::try_from(host.to_owned()).map_err(std::io::Error::other)?;
    timeout(HANDSHAKE_TIMEOUT, TlsConnector::from(Arc::new(config)).connect(name, upstream)).await?
}

pub async fn start_http(
    server: Box<dyn Io>,
    is_http2: bool,
    turns: &Turns,
) -> hyper::Result<(Sender, Driver)> {
    let server = TokioIo::new(server);
    if is_http2 {
        let mut builder = http2::Builder::new(turns.clone());
        builder
            .initial_stream_window_size(4 * STREAM_WINDOW)
            .initial_connection_window_size(4 * CONNECTION_WINDOW);
        builder.max_header_list_size(MAX_HEAD_BYTES as u32).max_send_buf_size(STREAM_WINDOW as usize);
        let (sender, connection) = builder.handshake(server).await?;
        return Ok((Sender::Http2(sender), Box::pin(async { drop(connection.await) })));
    }
    let mut builder = http1::Builder::new();
    builder.preserve_header_case(true).max_headers(MAX_HEADERS).max_buf_size(MAX_HEAD_BYTES);
    let (sender, connection) = builder.handshake(server).await?;
    Ok((Sender::Http1(sender.into()), Box::pin(async { drop(connection.with_upgrades().await) })))
}

/// Connects to one of these checked addresses. The connection lasts as long as the sender or a reply's body.
pub async fn open(
    settings: &Settings,
    to: &Destination,
    addresses: Vec<ResolvedAddress>,
    protocol: Protocol,
    share: &Share,
) -> Result<Sender> {
    let (upstream, _) = dial::connect(settings, addresses, to.port, &share.bandwidth).await?;
    let server: Box<dyn Io> = if protocol.over_tls {
        let protocols = vec![if protocol.is_http2 { HTTP2 } else { HTTP1 }.into()];
        let server = start_tls(settings, &to.target.to_string(), protocols, upstream).await;
        Box::new(server.context(format_args!("TLS with {} failed", to.target))?)
    } else {
        Box::new(upstream)
    };
    let (sender, driver) =
        start_http(server, protocol.is_http2, &share.turns).await.context("starting HTTP")?;
    tokio::spawn(share.turns.run(driver));
    Ok(sender)
}
