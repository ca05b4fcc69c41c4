//! Passes requests on: to another node, or into a guest.

use std::any::Any;
use std::sync::Arc;

use axum::extract::Request;
use axum::http::header::{HOST, UPGRADE};
use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;

use crate::message::authority;
use crate::server::Responding;

/// Every client's request that a node passes on has this header. One without it is the node's own.
const FORWARDED: &str = "airlock-forwarded";
/// A second hop is for a sandbox that has just moved.
const MAX_HOPS: u8 = 2;

/// Answers some paths of one host name, whether a request came from a client or through another node.
#[derive(Clone)]
pub struct Site {
    pub has_path: fn(&str) -> bool,
    pub respond: Arc<dyn Fn(Request, Forwarded) -> Responding + Send + Sync>,
}

/// How a client's request got to this node.
#[derive(Clone, Copy)]
pub struct Forwarded {
    /// This is zero if the client sent it here.
    pub hops: u8,
    /// The request began on the loopback of a node that listens only there.
    pub is_local: bool,
}

impl Forwarded {
    /// The header can be trusted only on a connection from a node.
    pub fn take_from(request: &mut Request) -> Option<Self> {
        let (hops, is_local) =
            serde_json::from_slice(request.headers_mut().remove(FORWARDED)?.as_bytes()).ok()?;
        Some(Self { hops, is_local })
    }

    pub fn put_in(self, request: &mut Request) {
        let value = HeaderValue::try_from(serde_json::json!([self.hops, self.is_local]).to_string());
        request.headers_mut().insert(FORWARDED, value.expect("a number and a boolean fit in a header"));
    }
}

#[async_trait::async_trait]
pub trait Forwarder: Send + Sync {
    /// Streams a request to a node, and its response back. Returns `None` if the node can't be reached.
    async fn forward(&self, node: &str, request: Request, forwarded: Forwarded) -> Option<Response>;
}

/// Sends a client's request one hop further. Returns `None` if it has gone too far, or the node can't be reached.
pub async fn pass_on(
    forwarder: &dyn Forwarder,
    node: &str,
    mut request: Request,
    forwarded: Forwarded,
) -> Option<Response> {
    if forwarded.hops >= MAX_HOPS {
        return None;
    }
    let host = HeaderValue::try_from(authority(&request)).ok()?;
    request.headers_mut().insert(HOST, host);
    forwarder.forward(node, request, Forwarded { hops: forwarded.hops + 1, ..forwarded }).await
}

/// If a request has this among its extensions, the connection that it upgrades keeps the value until it ends.
#[derive(Clone)]
pub struct HeldWhileUpgraded(pub Arc<dyn Any + Send + Sync>);

/// The client's side of a request that a proxy passes on, if that asks for another protocol.
pub struct PendingUpgrade(Option<(OnUpgrade, Option<HeldWhileUpgraded>)>);

impl PendingUpgrade {
    pub fn take_from(request: &mut Request) -> Self {
        let held = request.extensions_mut().remove();
        Self(request.headers().contains_key(UPGRADE).then(|| (hyper::upgrade::on(request), held)))
    }

    /// Joins the two connections, if the server agreed.
    pub fn splice<B>(self, response: &mut Response<B>) {
        if let Some((client, held)) = self.0.filter(|_| response.status() == StatusCode::SWITCHING_PROTOCOLS)
        {
            spawn_copy(client, hyper::upgrade::on(response), held);
        }
    }
}

fn spawn_copy(client: OnUpgrade, server: OnUpgrade, held: Option<HeldWhileUpgraded>) {
    tokio::spawn(async move {
        let _held = held;
        let (client, server) = tokio::try_join!(client, server).ok()?;
        tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await.ok()
    });
}
