//! An owner's volumes. Their contents have routes of their own.

use airlock_core::mounts::VolumeRecord;
use airlock_core::tenant::Tenant;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};

use super::extract::{App, Caller};
use crate::failure::{Failure, Outcome, UnknownFields, parse};
use crate::server::Server;
use crate::wire::VOLUME_TOKEN;

#[derive(Deserialize)]
struct Params {
    name: String,
    #[serde(flatten)]
    unknown: UnknownFields,
}

fn summary(volume: &VolumeRecord) -> Value {
    json!({"volumeID": volume.id, "name": volume.name})
}

fn with_token(server: &Server, volume: &VolumeRecord) -> Json<Value> {
    let mut info = summary(volume);
    info["token"] = server.token(VOLUME_TOKEN, &volume.id).into();
    info["domain"] = server.domain_and_port.clone().into();
    Json(info)
}

fn find(tenant: &Tenant, id: &str) -> Outcome<VolumeRecord> {
    tenant.volume(id).ok_or_else(|| Failure::not_found("volume", id))
}

pub async fn create(
    State(server): App,
    Extension(tenant): Caller,
    body: Bytes,
) -> Outcome<(StatusCode, Json<Value>)> {
    let Params { name, unknown } = parse(&body)?;
    unknown.refuse()?;
    Ok((StatusCode::CREATED, with_token(&server, &tenant.create_volume(name).await?)))
}

pub async fn list(Extension(tenant): Caller) -> Json<Vec<Value>> {
    Json(tenant.volumes().iter().map(summary).collect())
}

pub async fn info(
    State(server): App,
    Extension(tenant): Caller,
    Path(id): Path<String>,
) -> Outcome<Json<Value>> {
    Ok(with_token(&server, &find(&tenant, &id)?))
}

pub async fn remove(Extension(tenant): Caller, Path(id): Path<String>) -> Outcome<StatusCode> {
    tenant.remove_volume(find(&tenant, &id)?).await?;
    Ok(StatusCode::NO_CONTENT)
}
