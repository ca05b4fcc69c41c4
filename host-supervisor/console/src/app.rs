//! Takes each request through the guard, the session and the routing.

use std::sync::Arc;

use airlock_core::account::{OpenRequest, RequestKind};
use airlock_core::tenant::Tenant;
use airlock_http::{Connection, Forwarded, HeldWhileUpgraded, Responding};
use axum::extract::Request;
use axum::http::Method;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use serde_json::json;
use tower_service::Service;

use crate::access::{Access, KeyAccess, Kind, credential_in};
use crate::failure::{Failure, Outcome};
use crate::limits::Shares;
use crate::route::{self, Routed};
use crate::visitor::Visitor;
use crate::{api, assets, guard};

/// These read all that an owner has of a kind, or a whole log.
const LISTINGS: [&str; 7] =
    ["/sandboxes", "/tree", "/waiting", "/templates", "/volumes", "/secrets", "/egress"];

const API_PREFIX: &str = "/api/";

pub fn has_path(path: &str) -> bool {
    path.starts_with(API_PREFIX) || assets::find(path).is_some()
}

#[derive(Clone)]
pub struct App {
    pub access: Arc<Access>,
    shares: Arc<Shares>,
    api: Router,
}

impl App {
    pub fn new(access: Access) -> Self {
        Self { access: Arc::new(access), shares: Arc::default(), api: api::routes() }
    }

    pub fn respond(&self, request: Request, forwarded: Forwarded) -> Responding {
        let app = self.clone();
        Box::pin(async move {
            let is_operator = app.access.operator().is_some();
            let response = app.handle(request, forwarded).await.into_response();
            guard::protect(Failure::complete(response, is_operator))
        })
    }

    async fn handle(mut self, mut request: Request, forwarded: Forwarded) -> Outcome<Response> {
        if let Kind::Link(_) = self.access.kind {
            guard::check_loopback(&request)?;
        }
        guard::check_origin(&request)?;
        match (request.method(), request.uri().path()) {
            (&Method::GET, "/api/session") => {
                let method = if self.access.operator().is_some() { "link" } else { "key" };
                return Ok(Json(json!({"method": method})).into_response());
            }
            (&Method::POST, "/api/session") => {
                let session = self.access.sign_in(credential_in(request.headers()))?;
                return Ok(Json(json!({"session": session})).into_response());
            }
            (_, path) if !path.starts_with(API_PREFIX) => return Ok(assets::serve(path)),
            _ => {}
        }
        let session = credential_in(request.headers()).to_owned();
        let principal = self.access.principal(&session)?;
        let share = self.shares.of(principal.owner());
        let mut open = None;
        let mut gathered = Vec::new();
        if let (Kind::Keys(keys), Some(tenant)) = (&self.access.kind, principal.tenant()) {
            open = Some(admit(keys, tenant, &mut request, forwarded)?);
            match route::route(keys, &principal, request, forwarded).await? {
                Routed::Here(here, rows) => (request, gathered) = (here, rows),
                Routed::Answered(response) => return Ok(response),
            }
        }
        let access = self.access.clone();
        let visitor = Visitor { principal, access, session, share, _open: open.clone(), gathered };
        request.extensions_mut().insert(visitor);
        let response = self.api.call(request).await.into_response();
        charge_reply(response, open).await
    }
}

/// Charges the request to its owner, as the API's are.
fn admit(
    keys: &KeyAccess,
    tenant: &Tenant,
    request: &mut Request,
    forwarded: Forwarded,
) -> Outcome<Arc<OpenRequest>> {
    let requests = keys.supervisor.requests().of(tenant.owner());
    if forwarded.hops == 0 {
        requests.count_received();
        if let Some(connection) = request.extensions().get::<Arc<Connection>>() {
            connection.identify(tenant.owner());
        }
        let path = request.uri().path();
        tenant.check_rate(LISTINGS.iter().any(|list| path.ends_with(list)))?;
    }
    let open = Arc::new(requests.open(RequestKind::Control)?);
    request.extensions_mut().insert(HeldWhileUpgraded(open.clone()));
    Ok(open)
}

async fn charge_reply(response: Response, open: Option<Arc<OpenRequest>>) -> Outcome<Response> {
    let Some(open) = open else { return Ok(response) };
    open.buffer(airlock_http::len_in_memory(&response))?;
    Ok(airlock_http::hold_until_sent(response, open).await?)
}
