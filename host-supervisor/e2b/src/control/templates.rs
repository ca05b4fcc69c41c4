//! An owner's templates, and their tags.

use airlock_common::units::MIB;
use airlock_core::records::TemplateRecord;
use airlock_core::template;
use airlock_core::tenant::Tenant;
use airlock_vmm::Size;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::{Extension, Json};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::Caller;
use super::names::{build_id, find_snapshot, resolve_template, split, tagged_names, without_default_tag};
use super::times::timestamp;
use crate::failure::{Failure, Outcome, parse};
use crate::wire::ENVD_VERSION;

/// Returns every tag of the owner's template.
fn tagged(tenant: &Tenant, name: &str) -> Outcome<Vec<TemplateRecord>> {
    let mut all = tenant.templates()?;
    all.retain(|template| template.owner == tenant.owner() && split(&template.name).0 == name);
    if all.is_empty() { Err(Failure::not_found("template", name)) } else { Ok(all) }
}

pub async fn list(Extension(tenant): Caller) -> Outcome<Json<Vec<Value>>> {
    let mut all = tenant.templates()?;
    all.retain(|template| template.owner == tenant.owner() && !template.build.is_empty());
    all.dedup_by(|a, b| split(&a.name).0 == split(&b.name).0);
    let to_json = |template: &TemplateRecord| {
        let name = split(&template.name).0;
        let size = template.size.or(Size::DEFAULT);
        let time = timestamp(template.created_ms);
        json!({
            "templateID": name, "buildID": build_id(template), "names": [name], "aliases": [name], "public": false,
            "cpuCount": size.cpus, "memoryMB": size.memory_bytes / MIB, "diskSizeMB": size.disk_bytes / MIB,
            "createdAt": time, "updatedAt": time, "createdBy": null, "lastSpawnedAt": null,
            // SDKs need these two, which are not counted.
            "spawnCount": 0, "buildCount": 0,
            "envdVersion": ENVD_VERSION, "buildStatus": "ready",
        })
    };
    Ok(Json(all.iter().map(to_json).collect()))
}

pub async fn alias(Extension(tenant): Caller, Path(alias): Path<String>) -> Outcome<Json<Value>> {
    let id = match find_snapshot(&tenant, &alias) {
        Some(snapshot) => snapshot.record.id.clone(),
        None if tagged(&tenant, &alias).is_ok() => alias,
        None => split(&resolve_template(&tenant, &alias)?).0.into(),
    };
    Ok(Json(json!({"public": template::is_built_in(&id), "templateID": id})))
}

/// Removes a snapshot, or a template with all its tags.
pub async fn remove(Extension(tenant): Caller, Path(id): Path<String>) -> Outcome<StatusCode> {
    match find_snapshot(&tenant, &id) {
        Some(snapshot) => tenant.remove_snapshot(snapshot).await?,
        None => tenant.remove_templates(tagged(&tenant, without_default_tag(&id))?).await?,
    }
    Ok(StatusCode::NO_CONTENT)
}

pub async fn tags(Extension(tenant): Caller, Path(id): Path<String>) -> Outcome<Json<Vec<Value>>> {
    let to_json = |template: &TemplateRecord| {
        let tag = split(&template.name).1;
        let created = timestamp(template.created_ms);
        json!({"tag": tag, "buildID": build_id(template), "createdAt": created})
    };
    Ok(Json(tagged(&tenant, &id)?.iter().map(to_json).collect()))
}

#[derive(Deserialize)]
struct Tagging {
    #[serde(alias = "name")]
    target: String,
    tags: Vec<String>,
}

pub async fn add_tags(Extension(tenant): Caller, body: Bytes) -> Outcome<(StatusCode, Json<Value>)> {
    let Tagging { target, tags } = parse(&body)?;

    let name = split(&target).0;
    let names = tagged_names(name, &tags)?;
    let wanted = resolve_template(&tenant, &target)?;
    let build = tagged(&tenant, name)?.into_iter().find(|template| template.name == wanted);
    let build = build.ok_or_else(|| Failure::not_found("template", &target))?;
    let reply = json!({"tags": tags, "buildID": build_id(&build)});
    tenant.alias_template(build, names).await?;
    Ok((StatusCode::CREATED, Json(reply)))
}

pub async fn remove_tags(Extension(tenant): Caller, body: Bytes) -> Outcome<StatusCode> {
    let Tagging { target, tags } = parse(&body)?;
    let mut unwanted = tagged(&tenant, &target)?;
    unwanted.retain(|template| tags.iter().any(|tag| tag == split(&template.name).1));
    tenant.remove_templates(unwanted).await?;
    Ok(StatusCode::NO_CONTENT)
}
