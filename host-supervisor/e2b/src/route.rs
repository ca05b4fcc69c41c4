//! In a cluster, tells the core what a request is for, and passes the request to the node that the core names.

use airlock_common::units::MIB;
use airlock_core::cluster::{Requirements, locations, new_idempotency_key};
use airlock_core::template::BASE;
use airlock_core::tenant::{Intent, Route, Router, Tenant, Unreachable};
use airlock_http::{Forwarded, Forwarder, pass_on};
use airlock_vmm::Size;
use axum::Json;
use axum::body::{Body, Bytes, to_bytes};
use axum::extract::{DefaultBodyLimit, FromRequest, Query, Request};
use axum::http::{HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use percent_encoding::percent_decode_str;
use serde_json::Value;

use crate::failure::{Failure, Outcome};
use crate::server::Server;
use crate::wire::{ACCESS_TOKEN, IDEMPOTENCY_KEY, TRAFFIC_TOKEN, header};
use crate::{control, envd, volume_content};

pub enum Routed {
    Here(Request),
    Answered(Response),
}

pub async fn route(server: &Server, request: Request, forwarded: Forwarded) -> Outcome<Routed> {
    match server.tenants.router(forwarded.hops > 0).zip(server.forwarder.as_deref()) {
        Some((router, forwarder)) => Routing { server, router, forwarder, forwarded }.route(request).await,
        None => Ok(Routed::Here(request)),
    }
}

struct Routing<'a> {
    server: &'a Server,
    router: Router<'a>,
    forwarder: &'a dyn Forwarder,
    forwarded: Forwarded,
}

impl Routing<'_> {
    async fn route(&self, request: Request) -> Outcome<Routed> {
        let Self { server, router, .. } = self;
        if let Some((id, _)) = server.target(&request)? {
            let has_token =
                [ACCESS_TOKEN, TRAFFIC_TOKEN].iter().any(|name| server.has_token(&request, name, &id));
            return self.follow(router.to_guest(&id, has_token).await?, request).await;
        }
        if envd::is_signed(&request) {
            let id = envd::signer(server, &request, None)?;
            return self.follow(router.to_guest(&id, true).await?, request).await;
        }
        if let Some((_, volume)) = volume_content::authorize(server, request.uri(), request.headers()) {
            return self.follow(router.to_volume(&volume, false), request).await;
        }
        let tenant = server.tenant_of(&request);
        let uri = request.uri().clone();
        let path: Vec<&str> =
            uri.path().split('/').skip(1).skip_while(|part| ["v2", "v3"].contains(part)).collect();
        let method = request.method().clone();
        let route = match (&path[..], method, tenant) {
            (["templates", _, "files", _], Method::PUT, None) => {
                let owner =
                    uri.query().unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("owner="));
                router.to_builder(owner.unwrap_or_default())
            }
            (["templates", "aliases", _] | ["templates", _, "tags"], ..)
            | (["templates", "tags"], Method::POST | Method::DELETE, _) => Route::Here,
            (["templates", id], Method::DELETE, Some(tenant))
                if control::find_snapshot(&tenant, id).is_some() =>
            {
                Route::Here
            }
            // Only that node knows the builds that have left no record.
            (["templates", ..], _, Some(tenant)) => router.to_builder(tenant.owner()),
            (["volumes"], Method::POST, Some(tenant)) => router.to_new_volume(&tenant),
            (["volumes", id], Method::DELETE, Some(tenant)) => tenant
                .volume(&percent_decode_str(id).decode_utf8_lossy())
                .map_or(Route::Here, |volume| router.to_volume(&volume, true)),
            (["sandboxes", "metrics"], Method::GET, Some(tenant)) => {
                return self.gather_samples(request, &tenant).await;
            }
            (["sandboxes", id, "logs"], Method::GET, Some(tenant)) => {
                return self.find_logs(request, &tenant, id).await;
            }
            (["sandboxes"], Method::POST, Some(tenant)) if self.forwarded.hops == 0 => {
                return self.route_create(request, &tenant).await;
            }
            (["sandboxes", id, rest @ ..], method, Some(tenant)) => {
                let intent = match (rest, method) {
                    ([], Method::GET) => Intent::Describe,
                    ([], Method::DELETE) => Intent::Remove,
                    (["connect" | "resume"], Method::POST) => Intent::Resume,
                    _ => Intent::Control,
                };
                router.to_own_sandbox(&tenant, id, intent).await?
            }
            _ => Route::Here,
        };
        self.follow(route, request).await
    }

    async fn route_create(&self, request: Request, tenant: &Tenant) -> Outcome<Routed> {
        let (head, body) = request.into_parts();
        let mut limited = Request::new(body);
        DefaultBodyLimit::max(control::MAX_BODY_BYTES).apply(&mut limited);
        let body = Bytes::from_request(limited, &()).await;
        let body = body.map_err(|rejection| match rejection.status() {
            StatusCode::PAYLOAD_TOO_LARGE => Failure::too_large(control::MAX_BODY_BYTES),
            _ => Failure::invalid(rejection),
        })?;
        let request = || Request::from_parts(head.clone(), Body::from(body.clone()));
        let clients_key = header(&head.headers, IDEMPOTENCY_KEY);
        if let Some(route) = clients_key.and_then(|key| self.router.to_earlier_create(tenant, key)) {
            // If that node can't be reached, this one answers from the record.
            return self.follow(route, request()).await.or_else(|_| Ok(Routed::Here(request())));
        }
        let params = serde_json::from_slice::<Value>(&body).unwrap_or_default();
        let template = params["templateID"].as_str().unwrap_or(BASE);
        let number = |name: &str| params[name].as_u64().unwrap_or(0);
        let size = Size {
            cpus: number("cpuCount") as u32,
            memory_bytes: number("memoryMB").saturating_mul(MIB),
            disk_bytes: 0,
        };
        let snapshot = control::find_snapshot(tenant, template);
        let names = params["volumeMounts"]
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|mount| mount["name"].as_str());
        // If one is unknown, this node refuses the request.
        let Ok(volumes) = names.map(|name| tenant.volume_named(name)).collect::<Result<Vec<_>, _>>() else {
            return Ok(Routed::Here(request()));
        };
        let volumes = Vec::from_iter(volumes.iter().map(|volume| &volume.location));
        let requirements = match snapshot.as_ref().map(|snapshot| &snapshot.record) {
            Some(record) => Requirements {
                template,
                machine: record.setup.machine,
                vmm: record.memory().map(|saved| &saved.build),
                volumes: if volumes.is_empty() { locations(&record.setup.mounts) } else { volumes },
            },
            None => Requirements { template, machine: size.machine()?, vmm: None, volumes },
        };
        let Route::Forward { node } = self.router.to_new_sandbox(&requirements) else {
            return Ok(Routed::Here(request()));
        };
        let key = clients_key.map_or_else(new_idempotency_key, String::from);
        let mut keyed = request();
        keyed.headers_mut().insert(IDEMPOTENCY_KEY, HeaderValue::try_from(&key).map_err(Failure::invalid)?);
        let failed = match self.forward_whole(&node, keyed).await {
            // A write that failed may have left a record with no VM, which a try with the same key would find.
            Ok(reply) if reply.status() == StatusCode::SERVICE_UNAVAILABLE && clients_key.is_some() => {
                match self.router.settle_create(tenant, &key).await? {
                    Some(_) => return Ok(Routed::Answered(reply)),
                    None => Ok(Routed::Answered(reply)),
                }
            }
            // The node may have less room than it seemed to.
            Ok(reply) if [429, 503].contains(&reply.status().as_u16()) => Ok(Routed::Answered(reply)),
            Ok(reply) => return Ok(Routed::Answered(reply)),
            Err(failure) => match self.router.settle_create(tenant, &key).await? {
                Some(record) => {
                    let made = Json(control::with_tokens(self.server, &record));
                    return Ok(Routed::Answered((StatusCode::CREATED, made).into_response()));
                }
                None => Err(failure),
            },
        };
        if self.router.fits_here(&requirements) { Ok(Routed::Here(request())) } else { failed }
    }

    /// A reply that breaks off counts as lost.
    async fn forward_whole(&self, node: &str, request: Request) -> Outcome<Response> {
        let (head, body) = self.forward(node, request).await?.into_parts();
        let body = to_bytes(body, usize::MAX).await.map_err(|_| unreachable(node))?;
        Ok(Response::from_parts(head, body.into()))
    }

    /// Adds the other nodes' samples to the request. A node that can't be reached has none.
    async fn gather_samples(&self, request: Request, tenant: &Tenant) -> Outcome<Routed> {
        let (mut head, body) = request.into_parts();
        let query = Query::try_from_uri(&head.uri).map_err(Failure::invalid)?;
        let nodes = self.router.other_holders(tenant, &control::sampled_ids(&query)?);
        let mut gathered = control::LatestSamples::default();
        for node in nodes {
            if let Ok(reply) = self.forward(&node, Request::from_parts(head.clone(), Body::empty())).await
                && let Ok(reply) = to_bytes(reply.into_body(), control::MAX_BODY_BYTES).await
                && let Ok(theirs) = serde_json::from_slice::<control::LatestSamples>(&reply)
            {
                gathered.sandboxes.extend(theirs.sandboxes);
            }
        }
        head.extensions.insert(gathered);
        Ok(Routed::Here(Request::from_parts(head, body)))
    }

    /// The first node that has logs of the sandbox answers, and this one is the last to try.
    async fn find_logs(&self, request: Request, tenant: &Tenant, id: &str) -> Outcome<Routed> {
        let (head, body) = request.into_parts();
        for node in self.router.others_with_history(tenant, id) {
            if let Ok(reply) = self.forward(&node, Request::from_parts(head.clone(), Body::empty())).await
                && reply.status().is_success()
            {
                return Ok(Routed::Answered(reply));
            }
        }
        Ok(Routed::Here(Request::from_parts(head, body)))
    }

    async fn follow(&self, route: Route, request: Request) -> Outcome<Routed> {
        match route {
            Route::Here => Ok(Routed::Here(request)),
            Route::Forward { node } => self.forward(&node, request).await.map(Routed::Answered),
            Route::Describe(record) => {
                Ok(Routed::Answered(Json(control::with_tokens(self.server, &record)).into_response()))
            }
            Route::Refuse(Unreachable::NoSnapshot) => Err(Failure::new(
                StatusCode::CONFLICT,
                "the sandbox is lost with its node, and has no snapshot; kill it, or wait for the node",
            )),
            Route::Refuse(Unreachable::VolumeOnNode) => Err(Failure::new(
                StatusCode::CONFLICT,
                "the sandbox's node is down, and only that has its volume; kill it, or wait for the node",
            )),
            Route::Refuse(Unreachable::NeedsResume) => Err(Failure::new(
                StatusCode::CONFLICT,
                "the sandbox is lost with its node; connect to it to go on from its last snapshot",
            )),
        }
    }

    async fn forward(&self, node: &str, request: Request) -> Outcome<Response> {
        pass_on(self.forwarder, node, request, self.forwarded).await.ok_or_else(|| unreachable(node))
    }
}

fn unreachable(node: &str) -> Failure {
    Failure::new(StatusCode::SERVICE_UNAVAILABLE, format_args!("node {node} can't be reached; try again"))
}
