//! Finds whose a request is before anything is done for it, and charges that owner for what it holds.
//!
//! A request with no credential is nobody's. Its body is never read, and the listener bounds its connection.

use std::sync::Arc;

use airlock_common::ids::Named;
use airlock_core::account::{OpenRequest, RequestKind, SMALL_BUFFER};
use airlock_core::records::SandboxRecord;
use airlock_core::sandbox::Sandbox;
use airlock_http::{Connection, Forwarded, HeldWhileUpgraded, hold_until_sent, len_in_memory};
use axum::body::Body;
use axum::extract::Request;
use axum::http::Method;
use axum::response::Response;
use http_body_util::BodyExt;

use crate::envd::SignerSearch;
use crate::failure::{Failure, Outcome};
use crate::notes::Notes;
use crate::server::{Server, Shared};
use crate::wire::{ACCESS_TOKEN, ENVD_PORT, TRAFFIC_TOKEN};
use crate::{control, envd, volume_content};

/// What one request holds. Handlers find its [`OpenRequest`] among the extensions, in an `Arc`.
pub struct Admission {
    is_forwarded: bool,
    open: Option<Arc<OpenRequest>>,
    /// The sandbox that the request is for, if it is on this node.
    sandbox: Option<Sandbox>,
}

impl Admission {
    pub fn new(forwarded: Forwarded) -> Self {
        Self { is_forwarded: forwarded.hops > 0, open: None, sandbox: None }
    }

    /// This comes before routing, since a request that is passed on holds something here too.
    pub async fn admit(
        &mut self,
        server: &Shared,
        search: &Arc<SignerSearch>,
        request: &mut Request,
    ) -> Outcome<()> {
        match server.target(request)? {
            Some((id, port)) => {
                let has_token = match port {
                    ENVD_PORT => {
                        server.has_token(request, ACCESS_TOKEN, &id)
                            || envd::is_signed(request)
                                && envd::signer(server, request, Some(id.clone())).is_ok()
                    }
                    _ => {
                        [ACCESS_TOKEN, TRAFFIC_TOKEN].iter().any(|name| server.has_token(request, name, &id))
                    }
                };
                self.admit_to_sandbox(server, request, &id, port, has_token)
            }
            None if envd::is_signed(request) => {
                let id = search.find(server, request, self.is_forwarded).await?;
                self.admit_to_sandbox(server, request, &id, ENVD_PORT, true)
            }
            None => self.admit_to_control(server, request).await,
        }
    }

    fn admit_to_sandbox(
        &mut self,
        server: &Server,
        request: &mut Request,
        id: &str,
        port: u16,
        has_token: bool,
    ) -> Outcome<()> {
        let owner_of = |record: &SandboxRecord| {
            (has_token || port != ENVD_PORT && Notes::has_public_ports(record)).then(|| record.owner.clone())
        };
        self.sandbox = server.tenants.sandbox_by_token(id);
        let owner = match &self.sandbox {
            Some(sandbox) => sandbox.with_record(owner_of),
            None => server.tenants.shared_sandbox(id).and_then(|record| owner_of(&record)),
        };
        let kind = if port == ENVD_PORT { RequestKind::Guest } else { RequestKind::Port };
        owner.map_or(Ok(()), |owner| self.enter(server, request, &owner, kind))
    }

    async fn admit_to_control(&mut self, server: &Server, request: &mut Request) -> Outcome<()> {
        let is_put = request.method() == Method::PUT;
        let is_for_build = is_put && request.uri().path().starts_with("/templates/");
        let is_upload = is_for_build || is_put && request.uri().path().starts_with(volume_content::PREFIX);
        let signer = match is_for_build {
            true => control::upload_signer(server, request.uri()),
            false => {
                volume_content::authorize(server, request.uri(), request.headers()).map(|(tenant, _)| tenant)
            }
        };
        let Some(tenant) = signer.or_else(|| server.tenant_of(request)) else { return Ok(()) };
        self.enter(server, request, tenant.owner(), RequestKind::Control)?;
        if !self.is_forwarded {
            let lists = ["/sandboxes", "/snapshots", "/secrets", "/templates", "/volumes"];
            let is_list = lists.iter().any(|list| request.uri().path().ends_with(list));
            tenant.check_rate(is_list && request.method() == Method::GET)?;
        }
        if is_upload { Ok(()) } else { self.read_body(request, control::MAX_BODY_BYTES).await }
    }

    /// Counts the request as one of this owner's, unless it is counted already.
    pub fn enter(
        &mut self,
        server: &Server,
        request: &mut Request,
        owner: &str,
        kind: RequestKind,
    ) -> Outcome<()> {
        if self.open.is_some() {
            return Ok(());
        }
        let requests = server.supervisor.requests().of(owner);
        if !self.is_forwarded {
            requests.count_received();
            if let Some(connection) = request.extensions().get::<Arc<Connection>>() {
                match kind {
                    // A flood of visitors must not close the owner's own connections.
                    RequestKind::Port => connection.identify(&format!("visitors of {owner}")),
                    _ => connection.identify(owner),
                }
            }
        }
        let open = self.open.insert(Arc::new(requests.open(kind)?));
        request.extensions_mut().insert(open.clone());
        request.extensions_mut().insert(HeldWhileUpgraded(open.clone()));
        Ok(())
    }

    /// Finds a sandbox whose token has been checked. Routing may only just have brought it here.
    pub fn sandbox(&mut self, server: &Server, id: &str) -> Outcome<Sandbox> {
        let known = self.sandbox.take().filter(|sandbox| sandbox.id() == id && !sandbox.is_removed());
        known.map_or_else(|| server.sandbox(id), Ok)
    }

    /// Brings the body into memory, and charges it as it comes.
    pub async fn read_body(&self, request: &mut Request, limit: usize) -> Outcome<()> {
        let Some(open) = &self.open else { return Ok(()) };
        let mut whole = Vec::new();
        while let Some(frame) = request.body_mut().frame().await {
            let data = frame.map_err(Failure::invalid)?.into_data().unwrap_or_default();
            if whole.len() + data.len() > limit {
                return Err(Failure::too_large(limit));
            }
            open.buffer(whole.len() + data.len())?;
            whole.extend_from_slice(&data);
        }
        *request.body_mut() = whole.into();
        Ok(())
    }

    /// Charges a reply that is in memory until the client has read it. If there is no room, one that the client
    /// can ask for again is refused.
    pub async fn charge_reply(&self, response: Response, is_repeatable: bool) -> Outcome<Response> {
        let len = len_in_memory(&response);
        let Some(open) = self.open.clone().filter(|_| len > SMALL_BUFFER) else { return Ok(response) };
        match is_repeatable {
            true => open.buffer(len)?,
            false => open.buffer_anyway(len),
        }
        Ok(hold_until_sent(response, open).await?)
    }

    /// The request stays open for as long as its reply is being sent.
    pub fn hold_during(self, response: Response) -> Response {
        let Some(open) = self.open else { return response };
        response.map(|body| {
            // Unlike the other adapters, this one keeps the body's length.
            Body::new(body.map_err(move |error| {
                let _held = &open;
                error
            }))
        })
    }
}
