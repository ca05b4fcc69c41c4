//! The HTTP and HTTPS servers. They remember every request; `routes` has their replies.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use hyper::body::Incoming;
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Version};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio_rustls::TlsAcceptor;

use super::certificates::Identity;
use super::routes;
use crate::Folder;

pub struct Web {
    /// The servers serve this folder under `/files` and `/git`.
    pub folder: Folder,
    /// The servers' own certificate, in PEM.
    pub certificate: String,
    pub authority: String,
    pub(super) ports: [(&'static str, u16); 4],
    site: Arc<Site>,
}

pub(super) struct Site {
    pub folder: PathBuf,
    pub feed: Mutex<Option<UnboundedReceiver<Bytes>>>,
    seen: Mutex<Vec<SeenRequest>>,
}

/// A request, as it arrived.
#[derive(Debug)]
pub struct SeenRequest {
    pub path: String,
    pub query: String,
    pub http2: bool,
    headers: HeaderMap,
}

impl SeenRequest {
    /// Returns all values of the header, joined by commas.
    pub fn header(&self, name: &str) -> String {
        let values: Vec<_> = self.headers.get_all(name).iter().map(|value| value.to_str().unwrap()).collect();
        values.join(",")
    }
}

impl Web {
    pub(super) async fn start() -> Self {
        let folder = Folder::with("");
        let identity = Identity::generate();
        let site = Arc::new(Site { folder: folder.join(""), feed: Mutex::default(), seen: Mutex::default() });
        let ports = [
            ("TLS", listen(&site, Some(identity.acceptor(&["h2", "http/1.1"]))).await),
            ("OLD", listen(&site, Some(identity.acceptor(&[]))).await),
            ("BAD", listen(&site, Some(Identity::generate().acceptor(&[]))).await),
            ("PLAIN", listen(&site, None).await),
        ];
        Self { folder, certificate: identity.certificate.pem(), authority: identity.authority, ports, site }
    }

    /// The requests since the last call.
    pub fn take_seen(&self) -> Vec<SeenRequest> {
        std::mem::take(&mut self.site.seen.lock().unwrap())
    }

    /// One header of each request since the last call.
    pub fn take_headers(&self, name: &str) -> Vec<String> {
        self.take_seen().iter().map(|request| request.header(name)).collect()
    }

    /// The body of the next reply to `/feed`. It ends when this is dropped.
    pub fn feed(&self) -> UnboundedSender<Bytes> {
        let (sender, receiver) = unbounded_channel();
        *self.site.feed.lock().unwrap() = Some(receiver);
        sender
    }
}

async fn listen(site: &Arc<Site>, tls: Option<TlsAcceptor>) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let site = site.clone();
    let port = listener.local_addr().unwrap().port();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let site = site.clone();
            let tls = tls.clone();
            stream.set_nodelay(true).unwrap();
            tokio::spawn(async move {
                let Some(tls) = tls else { return serve(site, stream, false).await };
                if let Ok(stream) = tls.accept(stream).await {
                    let http2 = stream.get_ref().1.alpn_protocol() == Some(b"h2");
                    serve(site, stream, http2).await;
                }
            });
        }
    });
    port
}

async fn serve(site: Arc<Site>, stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static, http2: bool) {
    let service = service_fn(move |request: Request<Incoming>| {
        let path = request.uri().path().into();
        let headers = request.headers().clone();
        site.seen.lock().unwrap().push(SeenRequest {
            path,
            query: request.uri().query().unwrap_or_default().into(),
            http2: request.version() == Version::HTTP_2,
            headers,
        });
        let site = site.clone();
        async move { Ok::<_, Infallible>(routes::reply(&site, request).await) }
    });
    let stream = TokioIo::new(stream);
    // Tests cut connections on purpose.
    let _ = match http2 {
        true => http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await,
        false => http1::Builder::new().serve_connection(stream, service).with_upgrades().await,
    };
}
