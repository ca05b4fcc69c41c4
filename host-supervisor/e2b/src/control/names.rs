//! How SDKs name templates and snapshots, which share one namespace.
//!
//! A tag is a template of its own, named `NAME:TAG`; the tag `default` is the bare name.

use std::collections::BTreeSet;
use std::sync::Arc;

use airlock_common::ids;
use airlock_core::records::TemplateRecord;
use airlock_core::snapshot::Snapshot;
use airlock_core::template;
use airlock_core::tenant::Tenant;

use crate::failure::{Failure, Outcome};

pub const DEFAULT_TAG: &str = "default";
const MAX_TAGS: usize = 64;

pub fn without_default_tag(name: &str) -> &str {
    name.strip_suffix(":default").unwrap_or(name)
}

/// Returns the name, and the tag.
pub fn split(name: &str) -> (&str, &str) {
    name.split_once(':').unwrap_or((name, DEFAULT_TAG))
}

/// Checks tags, and returns the core's name for each.
pub fn tagged_names(name: &str, tags: &[String]) -> Outcome<BTreeSet<String>> {
    if tags.len() > MAX_TAGS {
        return Err(Failure::invalid(format_args!("give up to {MAX_TAGS} tags")));
    }
    tags.iter().try_for_each(|tag| ids::check_name(tag))?;
    Ok(tags.iter().map(|tag| without_default_tag(&format!("{name}:{tag}")).into()).collect())
}

/// SDKs want a build's id as a UUID.
pub fn uuid(id: &str) -> String {
    let id = format!("{id:0<32}");
    [&id[..8], &id[8..12], &id[12..16], &id[16..20], &id[20..]].join("-")
}

pub fn build_id(template: &TemplateRecord) -> String {
    uuid(if template.build.is_empty() { &template.id } else { &template.build })
}

/// Returns the core's name for a template that exists. The core would take another for an image, and fetch that.
pub fn resolve_template(tenant: &Tenant, wanted: &str) -> Outcome<String> {
    let name = without_default_tag(wanted);
    if template::is_built_in(name) {
        return Ok(name.into());
    }
    pick(tenant.templates()?, wanted)
}

/// As [`resolve_template`], and also takes `OWNER/NAME` for a public template, which serves only for sandboxes.
pub fn resolve_own_or_public(tenant: &Tenant, wanted: &str) -> Outcome<String> {
    match without_own_prefix(tenant, wanted) {
        own if !own.contains('/') => resolve_template(tenant, own),
        _ => pick(tenant.published_templates(wanted)?, wanted),
    }
}

/// A build's id may stand for the tag.
fn pick(templates: Vec<TemplateRecord>, wanted: &str) -> Outcome<String> {
    let name = without_default_tag(wanted);
    let is_it = |template: &TemplateRecord| {
        template.name == name || split(name) == (template.name_without_tag(), &build_id(template))
    };
    let found = templates.into_iter().find(is_it);
    found.map(|template| template.name).ok_or_else(|| Failure::not_found("template", wanted))
}

/// Returns the name by which other owners know a template.
pub fn public_name(tenant: &Tenant, name: &str) -> String {
    format!("{}/{name}", tenant.owner())
}

pub fn without_own_prefix<'a>(tenant: &Tenant, name: &'a str) -> &'a str {
    name.strip_prefix(&public_name(tenant, "")).unwrap_or(name)
}

pub fn is_public(tenant: &Tenant, name: &str) -> Outcome<bool> {
    Ok(!tenant.published_templates(&public_name(tenant, name))?.is_empty())
}

pub fn is_called(snapshot: &Snapshot, wanted: &str) -> bool {
    let wanted = without_default_tag(wanted);
    !wanted.is_empty() && [&*snapshot.record.id, &*snapshot.record.name].contains(&wanted)
}

/// A name may be used again, and then means the newest.
pub fn find_snapshot(tenant: &Tenant, wanted: &str) -> Option<Arc<Snapshot>> {
    tenant.snapshots().into_iter().rfind(|snapshot| is_called(snapshot, wanted))
}
