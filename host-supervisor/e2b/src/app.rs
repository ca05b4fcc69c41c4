//! Sends each request to the control plane, to envd, to a guest's port, to the console, or to another node.

use std::sync::Arc;

use airlock_core::account::RequestKind;
use airlock_core::cluster::is_made_by_node;
use airlock_http::{Forwarded, Responding, Site};
use axum::Router;
use axum::extract::Request;
use axum::http::Method;
use axum::response::{IntoResponse, Response};
use tower_service::Service;

use crate::admission::Admission;
use crate::envd::SignerSearch;
use crate::envd::connect::{Fault, MAX_MESSAGE};
use crate::failure::{Failure, Outcome, check_extractors};
use crate::route::{self, Routed};
use crate::server::{Server, Shared};
use crate::wire::{ACCESS_TOKEN, ENVD_PORT, IDEMPOTENCY_KEY, header};
use crate::{control, envd, ingress, volume_content};

/// The routers, with the state that they share.
#[derive(Clone)]
pub struct App {
    pub server: Shared,
    control: Router,
    envd: Router,
    volume_content: Router,
    console: Site,
    search: Arc<SignerSearch>,
}

impl App {
    pub fn new(server: Server, console: Site) -> Self {
        let server = Arc::new(server);
        Self {
            control: control::routes(server.clone()),
            envd: envd::routes(),
            volume_content: volume_content::routes(server.clone()),
            console,
            search: Arc::new(SignerSearch::new()),
            server,
        }
    }

    pub fn respond(&self, request: Request, forwarded: Forwarded) -> Responding {
        // The API answers on every host name. On this one a browser can't open a guest's page, since that takes a header.
        if self.server.is_consoles_host(&request) && (self.console.has_path)(request.uri().path()) {
            return (self.console.respond)(request, forwarded);
        }
        let app = self.clone();
        Box::pin(async move {
            let mut admission = Admission::new(forwarded);
            let response = app.handle(request, forwarded, &mut admission).await.into_response();
            admission.hold_during(response)
        })
    }

    async fn handle(
        mut self,
        mut request: Request,
        forwarded: Forwarded,
        admission: &mut Admission,
    ) -> Outcome<Response> {
        let server = &self.server;
        let fence = server.supervisor.fence();
        fence.check()?;
        admission.admit(server, &self.search, &mut request).await?;
        let mut request = match route::route(server, request, forwarded).await? {
            Routed::Here(request) => request,
            Routed::Answered(response) => return Ok(response),
        };
        let target = server.target(&request)?;
        let sandbox = match target {
            Some((id, port)) if port != ENVD_PORT => {
                let sandbox = server.admit_to_port(&request, &id, port, forwarded.is_local)?;
                admission.enter(server, &mut request, &sandbox.owner(), RequestKind::Port)?;
                return ingress::forward(&sandbox, port, request, fence.clone()).await;
            }
            Some((id, _)) if server.has_token(&request, ACCESS_TOKEN, &id) => {
                admission.sandbox(server, &id)?
            }
            _ if envd::is_signed(&request) => {
                admission.sandbox(server, &envd::signer(server, &request, target.map(|(id, _)| id))?)?
            }
            Some(_) => return Err(Failure::unauthorized("send this sandbox's X-Access-Token")),
            None => {
                let is_repeatable = request.method() == Method::GET
                    || request.uri().path().ends_with("/connect")
                    || request.uri().path().ends_with("/sandboxes")
                        && header(request.headers(), IDEMPOTENCY_KEY)
                            .is_some_and(|key| !is_made_by_node(key));
                let is_content = request.uri().path().starts_with(volume_content::PREFIX);
                let router = if is_content { &mut self.volume_content } else { &mut self.control };
                let response = router.call(request).await.into_response();
                let response = admission.charge_reply(response, is_repeatable).await?;
                return check_extractors(response, control::MAX_BODY_BYTES).await;
            }
        };
        admission.enter(server, &mut request, &sandbox.owner(), RequestKind::Guest)?;
        if !envd::STREAMED_ROUTES.contains(&request.uri().path())
            && let Err(failure) = admission.read_body(&mut request, MAX_MESSAGE).await
        {
            return Ok(Fault::from(failure).into_response());
        }
        request.extensions_mut().insert(sandbox);
        let response = self.envd.call(request).await.into_response();
        let response = admission.charge_reply(response, false).await?;
        Ok(check_extractors(response, MAX_MESSAGE).await.map_err(Fault::from).into_response())
    }
}
