//! Who may sign in, and whose a session is.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use airlock_common::config::BackendChoice;
use airlock_common::error::Result;
use airlock_common::ids;
use airlock_common::locks::lock;
use airlock_core::keys::constant_time_eq;
use airlock_core::principal::Principal;
use airlock_core::supervisor::Supervisor;
use airlock_core::tenant::Tenants;
use airlock_http::{Forwarder, header};
use airlock_protocol::host;
use axum::http::header::{AUTHORIZATION, SEC_WEBSOCKET_PROTOCOL};
use axum::http::{HeaderMap, StatusCode};

use crate::failure::{Failure, Outcome};

/// A browser can set no header on a WebSocket, so it offers this protocol, and then the session as another.
pub const SOCKET_PROTOCOL: &str = "airlock";

/// What only the operator's console has, and the core does not.
#[async_trait::async_trait]
pub trait Operator: Send + Sync {
    /// Returns JSON for the page.
    async fn workspace(&self, request: host::WorkspaceRequest) -> Result<String>;

    /// There are none outside a cluster.
    async fn nodes(&self) -> Result<Vec<host::Node>>;
}

pub struct Access {
    pub kind: Kind,
    is_closed: AtomicBool,
}

pub enum Kind {
    Link(LinkAccess),
    Keys(KeyAccess),
}

/// The operator signs in once, by the token in a link.
pub struct LinkAccess {
    principal: Principal,
    operator: Arc<dyn Operator>,
    token: Mutex<Option<String>>,
    session: String,
}

pub struct KeyAccess {
    /// This is for the host's own state. All that has an owner is reached through `tenants`.
    pub supervisor: Arc<Supervisor>,
    pub tenants: Arc<Tenants>,
    pub forwarder: Option<Arc<dyn Forwarder>>,
    pub backend: BackendChoice,
}

fn new_token() -> String {
    hex::encode(ids::random::<32>())
}

/// Returns a session, or whatever is offered for one.
pub fn credential_in(headers: &HeaderMap) -> &str {
    let bearer = header(headers, AUTHORIZATION.as_str()).and_then(|value| value.strip_prefix("Bearer "));
    let offered = || Some(header(headers, SEC_WEBSOCKET_PROTOCOL.as_str())?.split_once(',')?.1.trim());
    bearer.or_else(offered).unwrap_or_default()
}

fn unauthorized(message: &str) -> Failure {
    Failure::new(StatusCode::UNAUTHORIZED, message)
}

impl Access {
    pub fn new(kind: Kind) -> Self {
        Self { kind, is_closed: AtomicBool::new(false) }
    }

    /// Returns the link's token too.
    pub fn by_link(principal: Principal, operator: Arc<dyn Operator>) -> (Self, String) {
        let token = new_token();
        let access =
            LinkAccess { principal, operator, token: Mutex::new(Some(token.clone())), session: new_token() };
        (Self::new(Kind::Link(access)), token)
    }

    /// Ends every session here, and so the terminals, which outlive the listener's connections.
    pub fn close(&self) {
        self.is_closed.store(true, SeqCst);
    }

    pub fn operator(&self) -> Option<&dyn Operator> {
        match &self.kind {
            Kind::Link(link) => Some(&*link.operator),
            Kind::Keys(_) => None,
        }
    }

    /// Trades a link's token, or a key, for a session.
    pub fn sign_in(&self, credential: &str) -> Outcome<String> {
        match &self.kind {
            Kind::Link(link) => lock(&link.token)
                .take_if(|token| constant_time_eq(credential, token))
                .map(|_| link.session.clone())
                .ok_or_else(|| unauthorized("this link has been used, or is from an earlier console")),
            Kind::Keys(keys) => keys.supervisor.keys().open_session(credential).ok_or_else(|| {
                unauthorized("that is no key of this server; check it, or ask the operator for one")
            }),
        }
    }

    pub fn principal(&self, session: &str) -> Outcome<Principal> {
        let principal = match &self.kind {
            Kind::Link(link) => constant_time_eq(session, &link.session).then(|| link.principal.clone()),
            Kind::Keys(keys) => {
                keys.supervisor.fence().check()?;
                keys.tenants.by_session(session).map(|tenant| Principal::of_tenant(tenant, keys.backend))
            }
        };
        principal
            .filter(|_| !self.is_closed.load(SeqCst))
            .ok_or_else(|| unauthorized("the session has ended; sign in again"))
    }
}
