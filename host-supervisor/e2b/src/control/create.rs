//! Makes sandboxes: from a template, from a snapshot, or as forks of another.

use std::collections::BTreeMap;

use airlock_core::mounts::{Mount, Wanted};
use airlock_core::records::TimeoutPolicy;
use airlock_core::template::BASE;
use airlock_core::tenant::{NewSandbox, StartFrom, Tenant};
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::{Extension, Json};
use bytes::Bytes;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::describe::with_tokens;
use super::extract::{App, Caller, OwnSandbox};
use super::names::{find_snapshot, resolve_own_or_public};
use super::network::Network;
use super::sizes::size;
use super::times::{DEFAULT_TIMEOUT_S, millis};
use crate::failure::{Failure, Outcome, UnknownFields, parse};
use crate::notes::Notes;
use crate::server::Server;
use crate::wire::{IDEMPOTENCY_KEY, header};

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct CreateParams {
    #[serde(rename = "templateID")]
    template: Option<String>,
    timeout: Option<u32>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    auto_pause: Option<bool>,
    auto_pause_memory: Option<bool>,
    auto_resume: Option<AutoResume>,
    paused_retention_seconds: Option<u32>,
    #[serde(rename = "allow_internet_access")]
    allow_internet_access: Option<bool>,
    network: Option<Network>,
    metadata: Option<BTreeMap<String, String>>,
    env_vars: Option<BTreeMap<String, String>>,
    volume_mounts: Option<Vec<VolumeMount>>,
    /// A token is needed whatever this says, and SDKs send any that they are given.
    #[serde(rename = "secure")]
    _secure: IgnoredAny,
    /// The SDK itself starts the template's MCP gateway.
    #[serde(rename = "mcp")]
    _mcp: IgnoredAny,
    #[serde(flatten)]
    unknown: UnknownFields,
}

#[derive(Deserialize)]
struct VolumeMount {
    name: String,
    path: String,
    #[serde(flatten)]
    unknown: UnknownFields,
}

impl VolumeMount {
    fn translate(self, tenant: &Tenant) -> Outcome<Mount<Wanted>> {
        self.unknown.refuse()?;
        // SDKs take a 404 here for a missing template.
        tenant.volume_named(&self.name).map_err(Failure::invalid)?;
        Ok(Mount { source: Wanted::Volume(self.name), path: self.path, read_only: false })
    }
}

#[derive(Deserialize)]
struct AutoResume {
    enabled: bool,
}

pub async fn create(
    State(server): App,
    Extension(tenant): Caller,
    headers: HeaderMap,
    body: Bytes,
) -> Outcome<(StatusCode, Json<Value>)> {
    let new = parse(&body)?;
    let record =
        tenant.create(header(&headers, IDEMPOTENCY_KEY), || translate(&server, &tenant, new)).await?;
    Ok((StatusCode::CREATED, Json(with_tokens(&server, &record))))
}

fn translate(server: &Server, tenant: &Tenant, new: CreateParams) -> Outcome<NewSandbox> {
    new.unknown.refuse()?;
    let config = tenant.config()?;
    let ttl_ms = millis(new.timeout.unwrap_or(DEFAULT_TIMEOUT_S));
    let timeout_policy = TimeoutPolicy {
        pauses: new.auto_pause.unwrap_or(false),
        keeps_memory: new.auto_pause_memory.unwrap_or(true),
        wakes: new.auto_resume.is_some_and(|resume| resume.enabled),
        renewal_ms: ttl_ms.max(millis(DEFAULT_TIMEOUT_S)),
        retention_ms: new.paused_retention_seconds.map(millis),
        is_suspended: false,
    };
    let network = new.network.unwrap_or_default();
    let wanted = new.template.unwrap_or_else(|| BASE.into());
    let snapshot = find_snapshot(tenant, &wanted);
    // A snapshot holds running servers, which may rely on the token that their ports needed.
    let was_private =
        snapshot.as_ref().is_some_and(|snapshot| !Notes::parse(&snapshot.record.notes).is_public);
    let mut notes = Notes { is_public: config.e2b.public_ports && !was_private, ..Notes::default() };
    network.note_ingress(&mut notes)?;
    let egress = network.egress(tenant, new.allow_internet_access, &mut notes)?;
    let env = new.env_vars.unwrap_or_default();
    let labels = new.metadata.unwrap_or_default();
    let mounts = new
        .volume_mounts
        .into_iter()
        .flatten()
        .map(|mount| mount.translate(tenant))
        .collect::<Outcome<_>>()?;
    let notes = notes.to_value();
    let size = size(new.cpu_count, new.memory_mb);

    let from = match snapshot {
        Some(snapshot) => {
            let machine = snapshot.record.setup.machine;
            if ![0, machine.cpus].contains(&size.cpus)
                || ![0, machine.memory_bytes].contains(&size.memory_bytes)
            {
                return Err(Failure::unsupported("a cpuCount or memoryMB that differs from the snapshot's"));
            }
            StartFrom::Snapshot { snapshot, shown_as: wanted }
        }
        None => StartFrom::Template {
            name: resolve_own_or_public(tenant, &wanted)?,
            size,
            backend: server.backend,
        },
    };
    Ok(NewSandbox { from, env, labels, egress, mounts, ttl_ms, timeout_policy, notes })
}

#[derive(Deserialize)]
struct ForkParams {
    timeout: Option<u32>,
    count: Option<u32>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

pub async fn fork(
    State(server): App,
    Extension(tenant): Caller,
    OwnSandbox(source): OwnSandbox,
    body: Bytes,
) -> Outcome<(StatusCode, Json<Vec<Value>>)> {
    let ForkParams { timeout, count, unknown } = parse(&body)?;

    unknown.refuse()?;
    tenant.check_config()?;
    if count == Some(0) {
        return Err(Failure::invalid("count must be at least 1"));
    }
    if !source.with_record(|record| record.is_running()) {
        return Err(Failure::new(StatusCode::CONFLICT, "the sandbox is paused; connect to it first"));
    }
    let count = count.unwrap_or(1);
    let children = tenant.fork(source, count, millis(timeout.unwrap_or(DEFAULT_TIMEOUT_S))).await?;
    let missing = json!({"error": {"code": 503, "message": "no node could start this fork; try again"}});
    let made = children.iter().map(|child| json!({"sandbox": with_tokens(&server, child)}));
    Ok((StatusCode::CREATED, Json(made.chain(std::iter::repeat(missing)).take(count as usize).collect())))
}
