//! Template builds, which an SDK requests, starts, and then polls.

use std::sync::Arc;

use airlock_common::ids;
use airlock_core::records::TemplateRecord;
use airlock_core::template;
use airlock_core::tenant::{BuildJob, BuildPhase, BuildSpec, BuildStatus, Tenant};
use airlock_vmm::Size;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{App, Caller};
use super::names::{self, DEFAULT_TAG, find_snapshot};
use super::page::{self, Query};
use super::recipe::Plan;
use super::sizes;
use super::times::timestamp;
use crate::failure::{Failure, Outcome, UnknownFields, parse};

pub const MAX_LINES_IN_A_REPLY: usize = 100;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Params {
    name: Option<String>,
    alias: Option<String>,
    tags: Option<Vec<String>>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    max_cpu_count: Option<u32>,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: Option<u32>,
    min_free_disk_mb: Option<u32>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

fn find(tenant: &Tenant, (name, build): &(String, String)) -> Outcome<Arc<BuildJob>> {
    let found = tenant.builds().into_iter().find(|job| job.name == *name && names::uuid(&job.id) == *build);
    // Harbor would take the words "not found" for a build that is yet to appear, and wait for it.
    let message = format!("the build {build:?} is unknown, or was forgotten at a restart; request another");
    found.ok_or_else(|| Failure::new(StatusCode::NOT_FOUND, message))
}

/// A build that only its template's record tells of is ready, and has no log.
pub fn with_status<T>(
    tenant: &Tenant,
    ids: &(String, String),
    read: impl FnOnce(&BuildStatus) -> T,
) -> Outcome<T> {
    let unknown = match find(tenant, ids) {
        Ok(job) => return Ok(job.with_status(read)),
        Err(unknown) => unknown,
    };
    let is_it = |tag: &TemplateRecord| tag.name_without_tag() == ids.0 && names::build_id(tag) == ids.1;
    tenant.templates()?.iter().any(is_it).then(|| read(&BuildStatus::ready())).ok_or(unknown)
}

pub fn status_word(phase: &BuildPhase) -> &'static str {
    match phase {
        BuildPhase::Waiting => "waiting",
        BuildPhase::Building => "building",
        BuildPhase::Ready => "ready",
        BuildPhase::Failed(_) => "error",
    }
}

pub fn log_entry((unix_ms, line): &(u64, String)) -> Value {
    json!({"timestamp": timestamp(*unix_ms), "message": line, "level": "info"})
}

pub async fn request(Extension(tenant): Caller, body: Bytes) -> Outcome<(StatusCode, Json<Value>)> {
    let params: Params = parse(&body)?;
    params.unknown.refuse()?;
    let full = params.name.or(params.alias).unwrap_or_default();
    let name = names::split(&full).0;
    let mut tags = params.tags.unwrap_or_default();
    tags.extend(full.split_once(':').map(|(_, tag)| tag.into()));
    tags.extend(tags.is_empty().then(|| DEFAULT_TAG.into()));
    ids::check_name(name)?;
    let aliases = names::tagged_names(name, &tags)?;
    if template::is_reserved(name) || find_snapshot(&tenant, name).is_some() {
        return Err(Failure::new(
            StatusCode::CONFLICT,
            format_args!("the name {name:?} is taken; choose another"),
        ));
    }
    let disk_bytes = params.min_free_disk_mb.map_or(0, sizes::disk_with_room_for);
    let size = Size { disk_bytes, ..sizes::size(params.cpu_count, params.memory_mb) };
    // Any template can be had at any size, so the maxima only need to be possible.
    let largest = sizes::size(params.max_cpu_count, params.max_memory_mb).or(size).machine()?;
    if largest.cpus < size.cpus || largest.memory_bytes < size.memory_bytes {
        return Err(Failure::invalid(
            "give a maxCpuCount and a maxMemoryMB of at least cpuCount and memoryMB",
        ));
    }
    let is_public = names::is_public(&tenant, name)?;
    tenant.check_template_names(&aliases)?;
    let job = tenant.add_build(name, aliases, size)?;
    let reply = json!({
        "templateID": name, "buildID": names::uuid(&job.id), "names": [name], "aliases": [name],
        "tags": tags, "public": is_public,
    });
    Ok((StatusCode::ACCEPTED, Json(reply)))
}

pub async fn start(
    State(server): App,
    Extension(tenant): Caller,
    Path(ids): Path<(String, String)>,
    body: Bytes,
) -> Outcome<StatusCode> {
    let job = find(&tenant, &ids)?;
    let plan = parse::<Plan>(&body)?;
    plan.unknown.refuse()?;
    tenant.check_config()?;
    let (recipe, sdk) = plan.recipe(&tenant, &job.name)?;
    let spec = BuildSpec {
        recipe,
        sdk,
        login: plan.docker_config()?,
        no_cache: plan.skips_cache(),
        backend: server.backend,
        start: plan.start_cmd.clone().unwrap_or_default(),
        ready: plan.ready_cmd.clone().unwrap_or_default(),
        request_bytes: body.len(),
        fill_context: Box::new(plan.context_filler(&tenant)?),
    };
    tenant.start_build(job, spec, |error| Failure::from(error).message)?;
    Ok(StatusCode::ACCEPTED)
}

pub async fn status(
    Extension(tenant): Caller,
    Path(ids): Path<(String, String)>,
    query: Query,
) -> Outcome<Json<Value>> {
    let offset = page::number(&query, "logsOffset")?.unwrap_or(0);
    let limit = page::number(&query, "limit")?.unwrap_or(MAX_LINES_IN_A_REPLY).min(MAX_LINES_IN_A_REPLY);
    with_status(&tenant, &ids, |status| Json(describe(status, &ids, offset, limit)))
}

fn describe(status: &BuildStatus, ids: &(String, String), offset: usize, limit: usize) -> Value {
    let lines = || status.log.iter().skip(offset).take(limit);
    // Older SDKs stop reading the log at the first reply that says that the build is over.
    let has_more = status.log.len() > offset.saturating_add(limit);
    let mut reply = json!({
        "templateID": ids.0,
        "buildID": ids.1,
        "status": status_word(if has_more { &BuildPhase::Building } else { &status.phase }),
        "logs": lines().map(|(_, line)| line).collect::<Vec<_>>(),
        "logEntries": lines().map(log_entry).collect::<Vec<_>>(),
    });
    if let BuildPhase::Failed(message) = &status.phase {
        reply["reason"] = json!({"message": message});
    }
    reply
}
