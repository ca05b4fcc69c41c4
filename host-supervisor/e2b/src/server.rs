//! What all requests share, and the checks of a sandbox's tokens.

use std::sync::Arc;

use airlock_common::config::BackendChoice;
use airlock_core::keys::constant_time_eq;
use airlock_core::sandbox::Sandbox;
use airlock_core::supervisor::Supervisor;
use airlock_core::tenant::{Tenant, Tenants};
use airlock_http::{Forwarder, host_of};
use axum::extract::Request;

use crate::failure::{Failure, Outcome};
use crate::notes::Notes;
use crate::volume_content::VolumeThreads;
use crate::wire::{
    ACCESS_TOKEN, API_KEY, ENVD_PORT, INTERPRETER_PORT, SANDBOX_ID, SANDBOX_PORT, TRAFFIC_TOKEN, header,
};

pub type Shared = Arc<Server>;

pub struct Server {
    /// This is for the host's own state. All that has an owner is reached through `tenants`.
    pub supervisor: Arc<Supervisor>,
    pub tenants: Arc<Tenants>,
    pub forwarder: Option<Arc<dyn Forwarder>>,
    pub backend: BackendChoice,
    /// This has no port.
    pub domain: String,
    /// What SDKs put after `api.` and `PORT-ID.`.
    pub domain_and_port: String,
    pub scheme: &'static str,
    pub is_on_loopback: bool,
    pub volume_threads: VolumeThreads,
}

impl Server {
    /// Returns the sandbox and port that a request is for, unless it is for the control plane.
    pub fn target(&self, request: &Request) -> Outcome<Option<(String, u16)>> {
        let host = host_of(request);
        let label = host.strip_suffix(&self.domain).and_then(|rest| rest.strip_suffix('.'));
        let by_name = label.and_then(|label| label.split_once('-'));
        if let Some(target) = by_name.and_then(|(port, id)| Some((id.to_owned(), port.parse().ok()?))) {
            return Ok(Some(target));
        }
        let headers = request.headers();
        let Some(id) = header(headers, SANDBOX_ID).filter(|_| !headers.contains_key(API_KEY)) else {
            return Ok(None);
        };
        let port = header(headers, SANDBOX_PORT).map_or(Ok(ENVD_PORT), str::parse);
        Ok(Some((id.into(), port.map_err(|_| Failure::invalid("E2b-Sandbox-Port is not a port"))?)))
    }

    /// The console has a host name of its own, since a guest's page must not share its origin.
    pub fn is_consoles_host(&self, request: &Request) -> bool {
        host_of(request).strip_prefix("console.") == Some(&self.domain)
    }

    pub fn tenant_of(&self, request: &Request) -> Option<Tenant> {
        self.tenants.authenticate(header(request.headers(), API_KEY)?)
    }

    /// Each token is named after the header that carries it.
    pub fn token(&self, name: &str, id: &str) -> String {
        self.supervisor.keys().token(name, id)
    }

    pub fn has_token(&self, request: &Request, name: &str, id: &str) -> bool {
        header(request.headers(), name).is_some_and(|given| constant_time_eq(given, &self.token(name, id)))
    }

    pub fn sandbox(&self, id: &str) -> Outcome<Sandbox> {
        self.tenants.sandbox_by_token(id).ok_or_else(|| Failure::gone(id))
    }

    pub fn admit_to_port(&self, request: &Request, id: &str, port: u16, is_local: bool) -> Outcome<Sandbox> {
        // The traffic token is handed to a web app's visitors, so it must run no code.
        let runs_code = port == INTERPRETER_PORT && !is_about_contexts(request.uri().path());
        if self.has_token(request, ACCESS_TOKEN, id)
            || !runs_code && self.has_token(request, TRAFFIC_TOKEN, id)
        {
            return self.sandbox(id);
        }
        let is_open = |sandbox: &Sandbox| match port {
            // Some of the code interpreter's SDKs send no token with these requests.
            INTERPRETER_PORT => is_local && !runs_code,
            _ => sandbox.with_record(Notes::has_public_ports),
        };
        self.sandbox(id).ok().filter(is_open).ok_or_else(|| {
            Failure::unauthorized(match port {
                INTERPRETER_PORT => "send this sandbox's X-Access-Token",
                _ => "send the sandbox's E2B-Traffic-Access-Token, or create it with allowPublicTraffic",
            })
        })
    }
}

fn is_about_contexts(path: &str) -> bool {
    let is_id = |id: &str| id.bytes().all(|c| c.is_ascii_alphanumeric() || b"-_".contains(&c));
    match path.split('/').collect::<Vec<_>>()[..] {
        ["", "contexts"] => true,
        ["", "contexts", id] | ["", "contexts", id, "restart"] => is_id(id),
        _ => false,
    }
}

#[test]
fn only_the_contexts_routes_count_as_such() {
    assert!(["/contexts", "/contexts/a-1", "/contexts/a/restart"].into_iter().all(is_about_contexts));
    assert!(
        !["/execute", "/contexts/../execute", "/contexts/%2e%2e", "/contextsx"]
            .into_iter()
            .any(is_about_contexts)
    );
}
