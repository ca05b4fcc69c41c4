//! Opens a TCP connection to a server, directly or through the operator's proxy.

use std::io;
use std::net::SocketAddr;

use airlock_common::error::{Context, Result, error};
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http_body_util::Empty;
use hyper::header::{HOST, PROXY_AUTHORIZATION};
use hyper_util::rt::TokioIo;
use percent_encoding::percent_decode_str;
use tokio::net::TcpStream;

use crate::prefixed_io::PrefixedIo;
use crate::share::{Bandwidth, Throttled};

/// The prefix holds any bytes that arrived with the proxy's response.
pub type Upstream = PrefixedIo<Throttled>;

pub async fn open(proxy: Option<Proxy>, address: SocketAddr, bandwidth: &Bandwidth) -> Result<Upstream> {
    let (prefix, stream) = match proxy {
        Some(proxy) => {
            proxy.tunnel(address).await.context(format_args!("reaching {address} through the proxy"))?
        }
        None => {
            let stream = TcpStream::connect(address).await.and_then(with_nodelay);
            (Bytes::new(), stream.context(format_args!("connecting to {address}"))?)
        }
    };
    Ok(PrefixedIo::new(prefix, bandwidth.throttle(stream)))
}

fn with_nodelay(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true).map(|()| stream)
}

/// An HTTP proxy that all connections go through.
#[derive(Clone)]
pub struct Proxy {
    authority: String,
    authorization: Option<String>,
}

impl Proxy {
    /// The error does not repeat the URL, which may hold a password.
    pub fn parse(text: &str) -> Result<Self> {
        let url = reqwest::Url::parse(text).ok().filter(|url| url.scheme() == "http");
        let url = url.ok_or_else(|| error!(Invalid, "proxy: give http://[USER:PASSWORD@]HOST[:PORT]"))?;
        let credentials = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let encoded = BASE64_STANDARD.encode(percent_decode_str(&credentials).collect::<Vec<u8>>());
        Ok(Self {
            authority: format!("{}:{}", url.host_str().unwrap_or_default(), url.port().unwrap_or(80)),
            authorization: (credentials != ":").then(|| format!("Basic {encoded}")),
        })
    }

    /// The proxy is given the address, so that it can't resolve the name to another.
    async fn tunnel(&self, address: SocketAddr) -> Result<(Bytes, TcpStream), Box<dyn std::error::Error>> {
        let stream = with_nodelay(TcpStream::connect(&self.authority).await?)?;
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        let mut request = hyper::Request::connect(address.to_string()).header(HOST, address.to_string());
        if let Some(authorization) = &self.authorization {
            request = request.header(PROXY_AUTHORIZATION, authorization);
        }
        let request = request.body(Empty::<Bytes>::new())?;
        let upgrade = async {
            let response = sender.send_request(request).await.map_err(io::Error::other)?;
            if !response.status().is_success() {
                return Err(io::Error::other(format!("it answered {}", response.status())));
            }
            hyper::upgrade::on(response).await.map_err(io::Error::other)
        };
        // If the connection fails, so does the request.
        let drive_connection = async { Ok(connection.with_upgrades().await.ok()) };
        let (upgraded, _) = tokio::try_join!(upgrade, drive_connection)?;
        let parts = upgraded.downcast::<TokioIo<TcpStream>>().map_err(|_| "the tunnel is of another type")?;
        Ok((parts.read_buf, parts.io.into_inner()))
    }
}
