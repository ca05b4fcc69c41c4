//! The two ways to serve the console.

use std::convert::Infallible;
use std::net::Ipv4Addr;
use std::sync::Arc;

use airlock_common::config::BackendChoice;
use airlock_common::error::{Context, Result};
use airlock_common::fence::Fence;
use airlock_core::principal::Principal;
use airlock_core::supervisor::Supervisor;
use airlock_core::tenant::Tenants;
use airlock_http::{Forwarded, Forwarder, Responding, Site};
use axum::extract::Request;
use tokio::net::TcpListener;

use crate::access::{Access, KeyAccess, Kind, Operator};
use crate::app::{App, has_path};

/// Returns the console for keys' owners. The caller gives it only the requests for its own host name and paths.
pub fn for_keys(
    supervisor: Arc<Supervisor>,
    tenants: Arc<Tenants>,
    forwarder: Option<Arc<dyn Forwarder>>,
    backend: BackendChoice,
) -> Site {
    let served =
        Served(App::new(Access::new(Kind::Keys(KeyAccess { supervisor, tenants, forwarder, backend }))));
    Site { has_path, respond: Arc::new(move |request, forwarded| served.respond(request, forwarded)) }
}

/// The sessions end when this is dropped.
struct Served(App);

impl Served {
    fn respond(&self, request: Request, forwarded: Forwarded) -> Responding {
        self.0.respond(request, forwarded)
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        self.0.access.close();
    }
}

pub struct OperatorConsole {
    supervisor: Arc<Supervisor>,
    socket: TcpListener,
    port: u16,
    link: String,
    served: Served,
}

impl OperatorConsole {
    pub async fn bind(
        supervisor: Arc<Supervisor>,
        port: u16,
        backend: Option<BackendChoice>,
        operator: Arc<dyn Operator>,
    ) -> Result<Self> {
        let listening = format!("listening on port {port} (--port names another)");
        let socket = TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await.context(&listening)?;
        let address = socket.local_addr().context(listening)?;
        supervisor.gateway().set_served(address.port(), true);
        let (access, token) = Access::by_link(Principal::operator(supervisor.clone(), backend), operator);
        // A browser sends no fragment, so a chat's preview of the link can't use the token up.
        let link = format!("http://{address}/#token={token}");
        Ok(Self { supervisor, socket, port: address.port(), link, served: Served(App::new(access)) })
    }

    pub fn link(&self) -> &str {
        &self.link
    }

    /// It also serves while a node has no lease, which is when its operator most wants to look.
    pub async fn run(&self) -> Infallible {
        let app = self.served.0.clone();
        let handler = move |request, _| app.respond(request, Forwarded { hops: 0, is_local: true });
        airlock_http::serve(&self.socket, None, &Fence::default(), Arc::new(handler)).await
    }
}

impl Drop for OperatorConsole {
    fn drop(&mut self) {
        self.supervisor.gateway().set_served(self.port, false);
    }
}
