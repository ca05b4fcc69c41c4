//! Accepts connections, with or without TLS.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use airlock_common::fence::Fence;
use airlock_common::link::Io;
use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tracing::Instrument;

use crate::connections::{Connection, Connections};

const MAX_STREAMS: u32 = 1024;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(30);
/// This is longer than SDKs keep an idle connection, so that one is never closed under a request.
const IDLE_DEADLINE: Duration = Duration::from_secs(620);
/// A peer that has shown a certificate is one of these, and no owner can have the name.
const NODES: &str = "other nodes";
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(100);

pub type Responding = Pin<Box<dyn Future<Output = Response> + Send>>;
/// Answers a request from a peer. It is no type parameter, so that hyper's server is compiled only once.
pub type Handler = Arc<dyn Fn(Request, SocketAddr) -> Responding + Send + Sync>;

/// Serves HTTP/1 and HTTP/2. The connections end when this is dropped, and whenever the fence closes.
pub async fn serve(
    socket: &TcpListener,
    tls: Option<&TlsAcceptor>,
    fence: &Fence,
    handler: Handler,
) -> Infallible {
    let connections = Connections::default();
    let mut tasks = JoinSet::new();
    loop {
        tokio::select! {
            Some(_) = tasks.join_next() => {}
            accepted = socket.accept() => match accepted {
                Ok((stream, peer)) => {
                    let connection = connections.add(peer);
                    let serving = serve_connection(stream, connection.clone(), tls.cloned(), handler.clone());
                    tasks.spawn(fence.clone().while_open(async move {
                        tokio::select! {
                            ended = serving => ended,
                            () = connection.evicted() => None,
                        }
                    }));
                }
                // The process is most likely out of descriptors.
                Err(_) => tokio::time::sleep(ACCEPT_RETRY_INTERVAL).await,
            },
        }
    }
}

/// The box keeps this future's code in this crate, rather than in each caller's.
type Serving = Pin<Box<dyn Future<Output = Option<()>> + Send>>;

fn serve_connection(
    stream: TcpStream,
    connection: Arc<Connection>,
    tls: Option<TlsAcceptor>,
    handler: Handler,
) -> Serving {
    Box::pin(async move {
        stream.set_nodelay(true).ok()?;
        timeout(IDLE_DEADLINE, stream.readable()).await.ok()?.ok()?;
        let stream: Box<dyn Io> = match tls {
            Some(tls) => {
                let stream = timeout(HANDSHAKE_DEADLINE, tls.accept(stream)).await.ok()?.ok()?;
                if stream.get_ref().1.peer_certificates().is_some() {
                    connection.identify(NODES);
                }
                Box::new(stream)
            }
            None => Box::new(stream),
        };
        let service = service_fn(move |request: hyper::Request<_>| {
            let mut request = request.map(Body::new);
            request.extensions_mut().insert(connection.clone());
            let responding =
                handler(request, connection.peer).instrument(airlock_common::ids::request_span());
            async move { Ok::<_, Infallible>(responding.await) }
        });
        let mut builder = auto::Builder::new(TokioExecutor::new());
        builder.http1().timer(TokioTimer::new()).header_read_timeout(IDLE_DEADLINE);
        builder
            .http2()
            .timer(TokioTimer::new())
            .keep_alive_interval(IDLE_DEADLINE)
            .max_concurrent_streams(MAX_STREAMS);
        builder.serve_connection_with_upgrades(TokioIo::new(stream), service).await.ok()
    })
}
