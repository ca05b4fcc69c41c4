//! Sandboxes as SDKs see them.

use airlock_common::units::{self, MIB};
use airlock_core::records;
use airlock_core::records::SandboxRecord;
use airlock_core::tenant::Tenant;
use axum::extract::State;
use axum::response::Response;
use axum::{Extension, Json};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};

use super::extract::{App, Caller, OwnSandbox};
use super::page::{self, Query};
use super::times::timestamp;
use crate::failure::{Failure, Outcome};
use crate::notes::Notes;
use crate::server::Server;
use crate::wire::{ACCESS_TOKEN, ENVD_VERSION, TRAFFIC_TOKEN};

/// A lost sandbox counts as paused, since connecting to it boots it from its disk.
fn summary(record: &SandboxRecord) -> Value {
    let machine = record.setup.machine;
    let is_running = record.is_running();
    let mounts = record
        .setup
        .mounts
        .iter()
        .filter_map(|mount| Some(json!({"name": mount.volume()?.name, "path": mount.path})));
    json!({
        "sandboxID": record.id,
        "templateID": record.setup.template,
        "alias": record.setup.template,
        "clientID": record.node().unwrap_or("airlock"),
        "lost": matches!(record.state, records::State::Lost { .. }),
        "envdVersion": ENVD_VERSION,
        "state": if is_running { "running" } else { "paused" },
        "startedAt": timestamp(record.created_ms),
        "endAt": timestamp(record.expires_ms.filter(|_| is_running).unwrap_or_else(units::now_ms)),
        "expiresAt": record.expires_ms.filter(|_| !is_running).map(timestamp),
        "pausedRetentionSeconds": record.timeout_policy.and_then(|policy| policy.retention_ms).map(|ms| ms / 1000),
        "cpuCount": machine.cpus,
        "memoryMB": machine.memory_bytes / MIB,
        "diskSizeMB": machine.disk_bytes / MIB,
        "metadata": record.setup.labels,
        "volumeMounts": Value::from_iter(mounts),
    })
}

/// Describes a sandbox in full, with the tokens that open it.
pub fn with_tokens(server: &Server, record: &SandboxRecord) -> Value {
    let mut info = summary(record);
    let Notes { is_public, masked_host, allows_internet, mut network, .. } = Notes::of(record);
    network.insert("allowPublicTraffic".into(), is_public.into());
    network.extend(masked_host.map(|host| ("maskRequestHost".into(), host.into())));
    let policy = record.timeout_policy.unwrap_or_default();
    info["domain"] = server.domain_and_port.clone().into();
    info["envdAccessToken"] = server.token(ACCESS_TOKEN, &record.id).into();
    info["trafficAccessToken"] = server.token(TRAFFIC_TOKEN, &record.id).into();
    info["allowInternetAccess"] = allows_internet.into();
    info["network"] = network.into();
    info["lifecycle"] =
        json!({"autoResume": policy.wakes, "onTimeout": if policy.pauses { "pause" } else { "kill" }});
    info
}

pub async fn info(State(server): App, OwnSandbox(sandbox): OwnSandbox) -> Json<Value> {
    Json(with_tokens(&server, &sandbox.view().record))
}

/// The pairs are a query string of their own, and SDKs escape each part once more inside it.
fn labels_in(filter: &str) -> Vec<(String, String)> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let twice = |text: &str| decode(&decode(&text.replace('+', " ")));
    filter
        .split('&')
        .filter_map(|pair| pair.split_once('='))
        .map(|(key, value)| (twice(key), twice(value)))
        .collect()
}

fn matching(tenant: &Tenant, query: &Query) -> Outcome<Vec<SandboxRecord>> {
    let labels = labels_in(page::parameter(query, "metadata").unwrap_or_default());
    let states = page::list(query, "state");
    let after = page::parameter(query, "startedAfter").map(unix_ms).transpose()?.unwrap_or(0);
    let mut records = tenant.sandboxes();
    records.retain(|record| {
        labels.iter().all(|(key, value)| record.setup.labels.get(key) == Some(value))
            && (states.is_empty() || states.contains(&if record.is_running() { "running" } else { "paused" }))
            && page::parameter(query, "template").is_none_or(|template| record.setup.template == template)
            && record.created_ms >= after
    });
    Ok(records)
}

fn unix_ms(time: &str) -> Outcome<u64> {
    let parsed = time::OffsetDateTime::parse(time, &time::format_description::well_known::Rfc3339);
    let parsed = parsed.map_err(|_| Failure::invalid("startedAfter is not an RFC 3339 time"))?;
    Ok((parsed.unix_timestamp_nanos() / 1_000_000).max(0) as u64)
}

pub async fn list(Extension(tenant): Caller, query: Query) -> Outcome<Response> {
    let records = matching(&tenant, &query)?;
    page::page(&query, records.iter().map(|record| (record.created_ms, record.id.clone(), summary(record))))
}

pub async fn list_running(Extension(tenant): Caller, query: Query) -> Outcome<Json<Vec<Value>>> {
    Ok(Json(matching(&tenant, &query)?.iter().filter(|record| record.is_running()).map(summary).collect()))
}

#[test]
fn a_metadata_filter_is_decoded_twice() {
    assert_eq!(labels_in("a%2520b=c%2526d&e=f"), [("a b".into(), "c&d".into()), ("e".into(), "f".into())]);
}
