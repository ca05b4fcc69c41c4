//! Sends each request to the control plane, to envd, to a guest's port, or to another node.

use std::sync::Arc;

use airlock_http::{Forwarded, Responding};
use axum::Router;
use axum::extract::Request;
use axum::response::{IntoResponse, Response};
use tower_service::Service;

use crate::envd::connect::{Fault, MAX_MESSAGE};
use crate::failure::{Failure, Outcome, check_extractors};
use crate::route::{self, Routed};
use crate::server::{Server, Shared};
use crate::wire::{ACCESS_TOKEN, ENVD_PORT};
use crate::{control, envd, ingress};

/// The routers, with the state that they share.
#[derive(Clone)]
pub struct App {
    pub server: Shared,
    control: Router,
    envd: Router,
}

impl App {
    pub fn new(server: Server) -> Self {
        let server = Arc::new(server);
        Self { control: control::routes(server.clone()), envd: envd::routes(), server }
    }

    pub fn respond(&self, request: Request, forwarded: Forwarded) -> Responding {
        let app = self.clone();
        Box::pin(async move { app.handle(request, forwarded).await.into_response() })
    }

    async fn handle(mut self, request: Request, forwarded: Forwarded) -> Outcome<Response> {
        let server = &self.server;
        let fence = server.supervisor.fence();
        fence.check()?;
        let mut request = match route::route(server, request, forwarded).await? {
            Routed::Here(request) => request,
            Routed::Answered(response) => return Ok(response),
        };
        let target = server.target(&request)?;
        let sandbox = match target {
            Some((id, port)) if port != ENVD_PORT => {
                let sandbox = server.admit_to_port(&request, &id, port, forwarded.is_local)?;
                return ingress::forward(&sandbox, port, request, fence.clone()).await;
            }
            Some((id, _)) if server.has_token(&request, ACCESS_TOKEN, &id) => server.sandbox(&id)?,
            _ if envd::is_signed(&request) => {
                server.sandbox(&envd::signer(server, &request, target.map(|(id, _)| id))?)?
            }
            Some(_) => return Err(Failure::unauthorized("send this sandbox's X-Access-Token")),
            None => {
                let response = self.control.call(request).await.into_response();
                return check_extractors(response, control::MAX_BODY_BYTES).await;
            }
        };
        request.extensions_mut().insert(sandbox);
        let response = self.envd.call(request).await.into_response();
        Ok(check_extractors(response, MAX_MESSAGE).await.map_err(Fault::from).into_response())
    }
}
