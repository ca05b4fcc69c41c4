//! In a cluster, tells the core what an owner's request is for, and passes it to the node that the core names.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use airlock_core::cluster::{Requirements, locations};
use airlock_core::principal::Principal;
use airlock_core::template::BASE;
use airlock_core::tenant::{Intent, Route, Router, Unreachable};
use airlock_http::{Forwarded, Forwarder, pass_on};
use axum::Json;
use axum::body::{Body, to_bytes};
use axum::extract::{Query, Request};
use axum::http::{Method, StatusCode};
use axum::response::{IntoResponse, Response};
use serde_json::Value;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::access::KeyAccess;
use crate::api::{self, Ids};
use crate::failure::{Failure, Outcome};

/// A page asks again soon, so a slow node's rows are left out.
const GATHER_DEADLINE: Duration = Duration::from_secs(5);
const MAX_GATHERED_BYTES: usize = 8 << 20;

pub enum Routed {
    /// The rows are other nodes' parts of the answer.
    Here(Request, Vec<Value>),
    Answered(Response),
}

struct Routing<'a> {
    router: Router<'a>,
    forwarder: &'a Arc<dyn Forwarder>,
    forwarded: Forwarded,
}

pub async fn route(
    keys: &KeyAccess,
    principal: &Principal,
    request: Request,
    forwarded: Forwarded,
) -> Outcome<Routed> {
    let is_first_hop = forwarded.hops == 0;
    let (Some(router), Some(forwarder), Some(tenant)) =
        (keys.tenants.router(!is_first_hop), &keys.forwarder, principal.tenant())
    else {
        return Ok(Routed::Here(request, Vec::new()));
    };
    let routing = Routing { router, forwarder, forwarded };
    let router = &routing.router;
    let uri = request.uri().clone();
    let path: Vec<&str> = uri.path().split('/').skip(2).collect();
    let route = match (request.method().clone(), &path[..]) {
        (Method::GET, ["activity"]) => {
            let Query(ids) = Query::<Ids>::try_from_uri(&uri).map_err(Failure::invalid)?;
            return Ok(routing.gather(router.other_holders(tenant, &ids.list()), request).await);
        }
        (Method::GET, ["waiting"]) => {
            let asking =
                keys.tenants.records(|record| record.setup.egress.ask && record.owner == tenant.owner());
            let ids = Vec::from_iter(asking.iter().map(|record| &*record.id));
            return Ok(routing.gather(router.other_holders(tenant, &ids), request).await);
        }
        (Method::GET, ["sandboxes", id, "history"]) => {
            return Ok(routing.gather(router.others_with_history(tenant, id), request).await);
        }
        (Method::GET, ["sandboxes", _, "tree"]) => Route::Here,
        (_, ["builds" | "build-log"]) => router.to_builder(tenant.owner()),
        (Method::POST, ["sandboxes"]) if is_first_hop => {
            let machine = airlock_vmm::Size::default().machine()?;
            return routing
                .place(&Requirements { template: BASE, machine, vmm: None, volumes: Vec::new() }, request)
                .await;
        }
        (Method::POST, ["checkpoints", id, "fork"]) if is_first_hop => {
            let record = &principal.checkpoint(id)?.record;
            let requirements = Requirements {
                template: &record.setup.template,
                machine: record.setup.machine,
                vmm: record.memory().map(|saved| &saved.build),
                volumes: locations(&record.setup.mounts),
            };
            return routing.place(&requirements, request).await;
        }
        (method, ["sandboxes", id, rest @ ..]) => {
            // To look at a sandbox must never take it from its node.
            let intent = match (method, rest) {
                (Method::GET, _) => Intent::Describe,
                (Method::DELETE, []) => Intent::Remove,
                (_, ["resume"]) => Intent::Resume,
                _ => Intent::Control,
            };
            match router.to_own_sandbox(tenant, id, intent).await? {
                Route::Describe(_) if !rest.is_empty() => Route::Refuse(Unreachable::NeedsResume),
                route => route,
            }
        }
        _ => Route::Here,
    };
    match route {
        Route::Here => Ok(Routed::Here(request, Vec::new())),
        Route::Forward { node } => answer_of(&node, pass_on(&**forwarder, &node, request, forwarded).await),
        Route::Describe(record) => Ok(Routed::Answered(Json(api::describe(&record, false)).into_response())),
        Route::Refuse(reason) => Err(Failure::new(StatusCode::CONFLICT, explain(reason))),
    }
}

impl Routing<'_> {
    /// Asks all of the nodes at once.
    async fn gather(&self, nodes: BTreeSet<String>, request: Request) -> Routed {
        let (head, body) = request.into_parts();
        let mut asking = JoinSet::new();
        for node in nodes {
            let request = Request::from_parts(head.clone(), Body::empty());
            let forwarder = self.forwarder.clone();
            let forwarded = self.forwarded;
            asking.spawn(timeout(GATHER_DEADLINE, async move {
                let reply = pass_on(&*forwarder, &node, request, forwarded).await?;
                let bytes = to_bytes(reply.into_body(), MAX_GATHERED_BYTES).await.ok()?;
                serde_json::from_slice::<Vec<Value>>(&bytes).ok()
            }));
        }
        let rows = asking.join_all().await.into_iter().flatten().flatten().flatten();
        Routed::Here(Request::from_parts(head, body), rows.collect())
    }

    /// The best node may have less room than it seemed to, or no console. This one then tries.
    async fn place(&self, requirements: &Requirements<'_>, request: Request) -> Outcome<Routed> {
        let Route::Forward { node } = self.router.to_new_sandbox(requirements) else {
            return Ok(Routed::Here(request, Vec::new()));
        };
        let (head, body) = request.into_parts();
        let body = to_bytes(body, api::MAX_BODY_BYTES).await.map_err(Failure::invalid)?;
        let request = || Request::from_parts(head.clone(), Body::from(body.clone()));
        let reply = pass_on(&**self.forwarder, &node, request(), self.forwarded).await;
        let refusals = [StatusCode::UNAUTHORIZED, StatusCode::TOO_MANY_REQUESTS];
        if reply.as_ref().is_some_and(|reply| refusals.contains(&reply.status()))
            && self.router.fits_here(requirements)
        {
            return Ok(Routed::Here(request(), Vec::new()));
        }
        answer_of(&node, reply)
    }
}

/// Only this node can say that the session has ended. The other may be older, and have no console.
fn answer_of(node: &str, reply: Option<Response>) -> Outcome<Routed> {
    reply.filter(|reply| reply.status() != StatusCode::UNAUTHORIZED).map(Routed::Answered).ok_or_else(|| {
        let message =
            format!("node {node} did not answer; see whether the request took effect, then try again");
        Failure::new(StatusCode::SERVICE_UNAVAILABLE, message)
    })
}

fn explain(reason: Unreachable) -> &'static str {
    match reason {
        Unreachable::NoSnapshot => {
            "the sandbox's node is down, and it has no snapshot; remove it, or wait for the node"
        }
        Unreachable::VolumeOnNode => {
            "the sandbox's node is down, and only that has its volume; remove it, or wait for the node"
        }
        Unreachable::NeedsResume => {
            "the sandbox's node is down; wait for the node, or resume the sandbox from its last snapshot"
        }
    }
}
