//! The port on which other nodes reach this one. It takes their own requests, and clients' that they pass on.

use std::convert::Infallible;
use std::sync::Arc;

use airlock_common::config::Place;
use airlock_common::error::{Context, Result};
use airlock_common::locks::lock;
use airlock_http::{Forwarded, Responding};
use airlock_vmm::VmmVersion;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use tokio::net::TcpListener;

use super::local_node::LocalNode;

/// While this exists, the node tells the others that it takes sandboxes.
pub struct PeerListener {
    node: Arc<LocalNode>,
    socket: TcpListener,
}

impl PeerListener {
    /// `vmm` is what this node's sandboxes will run on.
    pub async fn bind(node: Arc<LocalNode>, vmm: VmmVersion) -> Result<Self> {
        node.joined().await?;
        let address = node.connection.address;
        let socket = TcpListener::bind(address)
            .await
            .context(Place(node.supervisor.home(), &["cluster", "listen"]))?;
        node.supervisor.gateway().set_served(address.port(), true);
        let listener = Self { node, socket };
        listener.advertise(vmm).await.map(|()| listener)
    }

    pub async fn advertise(&self, vmm: VmmVersion) -> Result<()> {
        *lock(&self.node.serving) = Some(vmm);
        self.node.publish().await
    }

    /// `on_forwarded` answers the clients' requests. To drop this ends the connections.
    pub async fn run(
        &self,
        on_forwarded: impl Fn(Request, Forwarded) -> Responding + Send + Sync + 'static,
    ) -> Infallible {
        let node = self.node.clone();
        let handler = move |mut request: Request, _| match Forwarded::take_from(&mut request) {
            Some(forwarded) => on_forwarded(request, forwarded),
            None => {
                let node = node.clone();
                Box::pin(async move { node.answer(request.into_body()).await.into_response() })
            }
        };
        let tls = &self.node.connection.peers.acceptor;
        airlock_http::serve(&self.socket, Some(tls), &self.node.records.fence, Arc::new(handler)).await
    }
}

impl Drop for PeerListener {
    fn drop(&mut self) {
        *lock(&self.node.serving) = None;
        self.node.supervisor.gateway().set_served(self.node.connection.address.port(), false);
    }
}

#[async_trait::async_trait]
impl airlock_http::Forwarder for LocalNode {
    async fn forward(&self, node: &str, mut request: Request, forwarded: Forwarded) -> Option<Response> {
        forwarded.put_in(&mut request);
        self.connection.peers.send(self.node(node)?.address, request).await.ok()
    }
}
