//! An owner's secrets. They name no host: each sandbox's network rules say where they go.

use std::collections::BTreeMap;
use std::sync::Arc;

use airlock_common::ids;
use airlock_core::tenant::Tenant;
use airlock_egress::secrets::Secret;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::Caller;
use super::page::{self, Query};
use super::times::timestamp;
use crate::failure::{Failure, Outcome, UnknownFields, parse};

const ID_PREFIX: &str = "sec_";
const MAX_METADATA: usize = 8 << 10;

#[derive(Deserialize)]
struct Params {
    #[serde(default)]
    name: String,
    value: String,
    metadata: Option<BTreeMap<String, String>>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

fn to_json(secret: &Secret) -> Value {
    let record = &secret.record;
    json!({
        "secretID": format!("{ID_PREFIX}{}", record.name),
        "name": record.name,
        "currentVersion": record.version,
        "metadata": record.labels,
        "createdAt": timestamp(record.created_ms),
        "updatedAt": timestamp(record.updated_ms),
        "placeholder": format!("${{e2b.secrets.{}}}", record.name),
    })
}

/// Finds a secret by its id or its name.
fn find(tenant: &Tenant, wanted: &str) -> Outcome<Arc<Secret>> {
    let name = wanted.strip_prefix(ID_PREFIX).unwrap_or(wanted).to_ascii_lowercase();
    tenant.secret(&name).ok_or_else(|| Failure::not_found("secret", wanted))
}

async fn set(tenant: &Tenant, params: Params) -> Outcome<Json<Value>> {
    params.unknown.refuse()?;
    let labels = params.metadata.unwrap_or_default();
    if labels.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() > MAX_METADATA {
        return Err(Failure::invalid("a secret's metadata holds up to 8 KiB"));
    }
    Ok(Json(to_json(&*tenant.set_secret(params.name, params.value, labels).await?)))
}

pub async fn create(Extension(tenant): Caller, body: Bytes) -> Outcome<(StatusCode, Json<Value>)> {
    let mut params: Params = parse(&body)?;
    params.name.make_ascii_lowercase();
    ids::check_name(&params.name)?;
    if params.name.starts_with(ID_PREFIX) {
        return Err(Failure::invalid(format_args!("{ID_PREFIX} begins secrets' ids; choose another name")));
    }
    if find(&tenant, &params.name).is_ok() {
        return Err(Failure::new(
            StatusCode::CONFLICT,
            format_args!("a secret is named {:?} already; update it", params.name),
        ));
    }
    Ok((StatusCode::CREATED, set(&tenant, params).await?))
}

pub async fn update(Extension(tenant): Caller, Path(id): Path<String>, body: Bytes) -> Outcome<Json<Value>> {
    let old = find(&tenant, &id)?.record.clone();
    let params = parse::<Params>(&body)?;
    set(&tenant, Params { name: old.name, metadata: params.metadata.or(Some(old.labels)), ..params }).await
}

pub async fn info(Extension(tenant): Caller, Path(id): Path<String>, query: Query) -> Outcome<Json<Value>> {
    let mut info = to_json(&*find(&tenant, &id)?);
    if let (Some("false"), Some(fields)) =
        (page::parameter(&query, "includePlaceholder"), info.as_object_mut())
    {
        fields.remove("placeholder");
    }
    Ok(Json(info))
}

pub async fn list(Extension(tenant): Caller, query: Query) -> Outcome<Response> {
    let own = tenant.secrets().into_iter();
    page::page(
        &query,
        own.map(|secret| (secret.record.created_ms, secret.record.name.clone(), to_json(&secret))),
    )
}

pub async fn remove(Extension(tenant): Caller, Path(id): Path<String>) -> Outcome<StatusCode> {
    let secret = find(&tenant, &id)?;
    tenant.remove_secret(&secret.record.name).await?;
    Ok(StatusCode::NO_CONTENT)
}
