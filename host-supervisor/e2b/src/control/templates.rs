//! Finds, tags, publishes and removes an owner's templates.

use airlock_core::records::TemplateRecord;
use airlock_core::template;
use airlock_core::tenant::Tenant;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::{Extension, Json};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::Caller;
use super::names::{
    self, build_id, find_snapshot, resolve_own_or_public, resolve_template, split, tagged_names,
    without_default_tag, without_own_prefix,
};
use super::times::timestamp;
use crate::failure::{Failure, Outcome, UnknownFields, parse};

/// Returns every tag of the owner's template.
fn tagged(tenant: &Tenant, name: &str) -> Outcome<Vec<TemplateRecord>> {
    let mut all = tenant.templates()?;
    all.retain(|template| template.owner == tenant.owner() && template.name_without_tag() == name);
    if all.is_empty() { Err(Failure::not_found("template", name)) } else { Ok(all) }
}

pub async fn alias(Extension(tenant): Caller, Path(alias): Path<String>) -> Outcome<Json<Value>> {
    let id = match find_snapshot(&tenant, &alias) {
        Some(snapshot) => snapshot.record.id.clone(),
        None if tagged(&tenant, &alias).is_ok() => alias,
        None => split(&resolve_own_or_public(&tenant, &alias)?).0.into(),
    };
    let is_public = template::is_built_in(&id) || id.contains('/') || names::is_public(&tenant, &id)?;
    Ok(Json(json!({"public": is_public, "templateID": id})))
}

#[derive(Deserialize)]
struct Update {
    public: Option<bool>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

pub async fn update(Extension(tenant): Caller, Path(id): Path<String>, body: Bytes) -> Outcome<Json<Value>> {
    let Update { public, unknown } = parse(&body)?;
    unknown.refuse()?;
    let name = split(without_own_prefix(&tenant, &id)).0;
    tagged(&tenant, name)?;
    if let Some(is_public) = public {
        tenant.set_template_public(name.into(), is_public).await?;
    }
    Ok(Json(json!({"names": [names::public_name(&tenant, name)]})))
}

/// Removes a snapshot, or a template with all its tags and its builds that are over. Queued builds stop.
pub async fn remove(Extension(tenant): Caller, Path(id): Path<String>) -> Outcome<StatusCode> {
    if let Some(snapshot) = find_snapshot(&tenant, &id) {
        tenant.remove_snapshot(snapshot).await?;
        return Ok(StatusCode::NO_CONTENT);
    }
    let name = without_default_tag(without_own_prefix(&tenant, &id));
    match tagged(&tenant, name) {
        Ok(tags) => {
            tenant.remove_templates(tags).await?;
            tenant.forget_builds(name);
        }
        // Builds that failed leave no record, and are listed all the same.
        Err(failure) if failure.status == StatusCode::NOT_FOUND && tenant.forget_builds(name) => {}
        Err(failure) => return Err(failure),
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
