//! Checkpoints, which E2B calls snapshots and uses as templates.

use airlock_common::ids;
use airlock_core::snapshot::Snapshot;
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{Caller, OwnSandbox};
use super::names::{is_called, resolve_template, without_default_tag};
use super::page::{self, Query};
use crate::failure::{Failure, Outcome, UnknownFields, parse};

#[derive(Deserialize)]
struct Params {
    name: Option<String>,
    memory: Option<bool>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

fn to_json(snapshot: &Snapshot) -> Value {
    let name = Some(&snapshot.record.name).filter(|name| !name.is_empty());
    json!({"snapshotID": snapshot.record.id, "names": Vec::from_iter(name)})
}

pub async fn create(
    Extension(tenant): Caller,
    OwnSandbox(sandbox): OwnSandbox,
    body: Bytes,
) -> Outcome<(StatusCode, Json<Value>)> {
    let Params { name, memory, unknown } = parse(&body)?;
    unknown.refuse()?;
    if memory == Some(false) {
        return Err(Failure::unsupported("snapshots with memory: false"));
    }
    tenant.check_config()?;
    let name = without_default_tag(name.as_deref().unwrap_or_default());
    if !name.is_empty() {
        ids::check_name(name)?;
        if resolve_template(&tenant, name).is_ok() {
            return Err(Failure::new(
                StatusCode::CONFLICT,
                format_args!("a template is named {name:?}; choose another name"),
            ));
        }
    }
    Ok((StatusCode::CREATED, Json(to_json(&*sandbox.snapshot(Some(name.into())).await?))))
}

pub async fn list(Extension(tenant): Caller, query: Query) -> Outcome<Response> {
    let matching = tenant.snapshots().into_iter().filter(|snapshot| {
        page::parameter(&query, "sandboxID").is_none_or(|id| snapshot.record.sandbox == id)
            && page::parameter(&query, "name").is_none_or(|name| is_called(snapshot, name))
    });
    page::page(
        &query,
        matching.map(|snapshot| (snapshot.record.created_ms, snapshot.record.id.clone(), to_json(&snapshot))),
    )
}
