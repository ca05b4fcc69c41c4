//! Lists and describes templates with their builds.
//!
//! A build is known while the supervisor remembers it, or while a tag points at it. Only the latter outlasts a
//! restart.

use std::collections::BTreeMap;

use airlock_common::units::MIB;
use airlock_core::template::is_built_in_record;
use airlock_core::tenant::{BuildPhase, Tenant};
use airlock_vmm::Size;
use axum::extract::Path;
use axum::response::Response;
use axum::{Extension, Json};
use serde_json::{Value, json};

use super::builds::status_word;
use super::extract::Caller;
use super::names::{self, DEFAULT_TAG};
use super::page::{self, Query};
use super::times::timestamp;
use crate::failure::{Failure, Outcome};
use crate::wire::ENVD_VERSION;

const NO_BUILD: &str = "00000000-0000-0000-0000-000000000000";

struct Build {
    id: String,
    phase: BuildPhase,
    size: Size,
    created_ms: u64,
    updated_ms: u64,
    /// The tags that point at it now.
    tags: Vec<String>,
    /// It was requested for the default tag, or has it.
    is_for_default: bool,
}

#[derive(Default)]
struct Template {
    name: String,
    is_built_in: bool,
    has_public_tag: bool,
    has_private_tag: bool,
    /// The oldest comes first.
    builds: Vec<Build>,
}

/// Returns the owner's templates and the built-in ones, by name.
fn templates(tenant: &Tenant) -> Outcome<BTreeMap<String, Template>> {
    let mut all = BTreeMap::<String, Template>::new();
    for job in tenant.builds() {
        let (phase, updated_ms) = job.with_status(|status| (status.phase.clone(), status.updated_ms));
        all.entry(job.name.clone()).or_default().builds.push(Build {
            id: names::uuid(&job.id),
            phase,
            size: job.size,
            created_ms: job.created_ms,
            updated_ms,
            tags: Vec::new(),
            is_for_default: job.aliases.contains(&job.name),
        });
    }
    for record in tenant.templates()? {
        let (name, tag) = names::split(&record.name);
        let is_built_in = is_built_in_record(&record);
        // A record of the owner's that names no build is the temporary one of a build that is ending.
        let is_hidden = if is_built_in { all.contains_key(name) } else { record.build.is_empty() };
        if is_hidden {
            continue;
        }
        let template = all.entry(name.into()).or_default();
        template.is_built_in = is_built_in;
        template.has_public_tag |= record.is_public;
        template.has_private_tag |= !record.is_public;
        let id = names::build_id(&record);
        let at = template.builds.iter().position(|build| build.id == id).unwrap_or_else(|| {
            template.builds.push(Build {
                id,
                phase: BuildPhase::Ready,
                size: record.size,
                created_ms: record.created_ms,
                updated_ms: record.created_ms,
                tags: Vec::new(),
                is_for_default: false,
            });
            template.builds.len() - 1
        });
        let build = &mut template.builds[at];
        build.size = record.size;
        build.created_ms = build.created_ms.min(record.created_ms);
        build.tags.push(tag.into());
        build.is_for_default |= tag == DEFAULT_TAG;
    }
    for (name, template) in &mut all {
        template.name.clone_from(name);
        template.builds.sort_by_key(|build| build.created_ms);
    }
    Ok(all)
}

fn own(tenant: &Tenant) -> Outcome<impl Iterator<Item = Template>> {
    Ok(templates(tenant)?.into_values().filter(|template| !template.is_built_in))
}

fn find(tenant: &Tenant, wanted: &str) -> Outcome<Template> {
    let name = names::without_default_tag(names::without_own_prefix(tenant, wanted));
    templates(tenant)?.remove(name).ok_or_else(|| Failure::not_found("template", wanted))
}

fn with_size(mut object: Value, size: Size) -> Value {
    let size = size.or(Size::DEFAULT);
    object["cpuCount"] = size.cpus.into();
    object["memoryMB"] = (size.memory_bytes / MIB).into();
    object["diskSizeMB"] = (size.disk_bytes / MIB).into();
    object["envdVersion"] = ENVD_VERSION.into();
    object
}

impl Build {
    fn to_json(&self) -> Value {
        let mut build = json!({
            "buildID": self.id, "status": status_word(&self.phase), "tags": self.tags,
            "createdAt": timestamp(self.created_ms), "updatedAt": timestamp(self.updated_ms),
        });
        if matches!(self.phase, BuildPhase::Ready | BuildPhase::Failed(_)) {
            build["finishedAt"] = timestamp(self.updated_ms).into();
        }
        with_size(build, self.size)
    }

    fn to_page_item(&self) -> (u64, String, Value) {
        (self.created_ms, self.id.clone(), self.to_json())
    }
}

impl Template {
    fn created_ms(&self) -> u64 {
        self.builds.first().map_or(0, |build| build.created_ms)
    }

    fn default_build(&self) -> Option<&Build> {
        self.builds.iter().find(|build| build.tags.iter().any(|tag| tag == DEFAULT_TAG))
    }

    fn to_json(&self) -> Value {
        let usable = self.default_build().or(self.builds.iter().rfind(|build| !build.tags.is_empty()));
        let latest = self.builds.iter().rfind(|build| build.is_for_default).or(self.builds.last());
        let updated_ms = self.builds.iter().map(|build| build.updated_ms).max().unwrap_or(0);
        let template = json!({
            "templateID": self.name, "names": [self.name], "aliases": [self.name],
            "public": self.is_built_in || self.has_public_tag && !self.has_private_tag,
            "isDefault": self.is_built_in,
            "buildID": usable.map_or(NO_BUILD, |build| &build.id),
            "buildStatus": latest.map(|build| status_word(&build.phase)),
            "buildCount": self.builds.len(),
            "createdAt": timestamp(self.created_ms()), "updatedAt": timestamp(updated_ms),
            // SDKs need these three, which are not recorded.
            "createdBy": null, "lastSpawnedAt": null, "spawnCount": 0,
        });
        with_size(template, usable.or(latest).map(|build| build.size).unwrap_or_default())
    }
}

pub async fn list(Extension(tenant): Caller) -> Outcome<Json<Vec<Value>>> {
    Ok(Json(own(&tenant)?.map(|template| template.to_json()).collect()))
}

pub async fn page(Extension(tenant): Caller, query: Query) -> Outcome<Response> {
    let to_item = |template: Template| (template.created_ms(), template.name.clone(), template.to_json());
    page::page(&query, own(&tenant)?.map(to_item))
}

pub async fn info(Extension(tenant): Caller, Path(id): Path<String>, query: Query) -> Outcome<Response> {
    let template = find(&tenant, &id)?;
    page::page_within(&query, template.builds.iter().map(Build::to_page_item), |builds| {
        let mut info = template.to_json();
        info["builds"] = builds.into();
        info
    })
}

pub async fn info_v2(Extension(tenant): Caller, Path(id): Path<String>) -> Outcome<Json<Value>> {
    let template = find(&tenant, &id)?;
    let mut info = template.to_json();
    if let Some(build) = template.default_build() {
        info["defaultBuild"] = build.to_json();
    }
    Ok(Json(info))
}

pub async fn builds(Extension(tenant): Caller, Path(id): Path<String>, query: Query) -> Outcome<Response> {
    let template = find(&tenant, &id)?;
    let statuses = page::list(&query, "statuses");
    let tags = page::list(&query, "tags");
    let matching = template.builds.iter().filter(|build| {
        (statuses.is_empty() || statuses.contains(&status_word(&build.phase)))
            && (tags.is_empty() || build.tags.iter().any(|tag| tags.contains(&tag.as_str())))
    });
    page::page(&query, matching.map(Build::to_page_item))
}
