//! The tar archives that a build's COPY steps read. They wait in the owner's build cache.

use std::io::Write;
use std::path::PathBuf;

use airlock_common::error::{Context, Result, error};
use airlock_common::space;
use airlock_common::units::{self, GIB};
use airlock_core::keys::constant_time_eq;
use airlock_core::tenant::Tenant;
use axum::extract::{Path, Request, State};
use axum::http::StatusCode;
use axum::{Extension, Json};
use serde_json::{Value, json};
use tokio::task::block_in_place;
use tokio_stream::StreamExt;

use super::extract::{App, Caller};
use super::page::{self, Query};
use crate::failure::{Failure, Outcome};
use crate::server::Server;
use crate::wire::authority;

const MAX_UPLOAD: u64 = 16 * GIB;
const LINK_TTL_S: u64 = 3600;

pub fn path(tenant: &Tenant, hash: &str) -> Result<PathBuf> {
    if !(1..=128).contains(&hash.len()) || !hash.bytes().all(|c| c.is_ascii_alphanumeric()) {
        return Err(error!(Invalid, "the files' hash must be up to 128 letters and digits"));
    }
    Ok(tenant.cache_folder().join(format!("upload-{hash}")))
}

fn signature(server: &Server, owner: &str, hash: &str, expires: u64) -> String {
    server.token("upload", &json!([owner, hash, expires]).to_string())
}

pub async fn link(
    State(server): App,
    Extension(tenant): Caller,
    Path(parts): Path<Vec<String>>,
    request: Request,
) -> Outcome<(StatusCode, Json<Value>)> {
    let hash = parts.last().map_or("", String::as_str);
    let expires = units::since_epoch().as_secs() + LINK_TTL_S;
    let owner = tenant.owner();
    let present = path(&tenant, hash)?.exists();
    let signature = signature(&server, owner, hash, expires);
    let scheme = server.scheme;
    let host = authority(&request);
    let route = request.uri().path();
    let url = format!("{scheme}://{host}{route}?owner={owner}&expires={expires}&signature={signature}");
    Ok((StatusCode::CREATED, Json(json!({"present": present, "url": url}))))
}

pub async fn receive(
    State(server): App,
    Path((_, hash)): Path<(String, String)>,
    query: Query,
    request: Request,
) -> Outcome<()> {
    let given = |name| page::parameter(&query, name).unwrap_or_default();
    let owner = given("owner");
    let expires = given("expires").parse().unwrap_or(0);
    let is_signed = constant_time_eq(given("signature"), &signature(&server, owner, &hash, expires));
    let is_current = expires >= units::since_epoch().as_secs();
    let tenant = server.tenants.by_token(owner).filter(|_| is_signed && is_current);
    let tenant = tenant
        .ok_or_else(|| Failure::unauthorized("the URL's signature is wrong or too old; ask for another"))?;
    let destination = path(&tenant, &hash)?;
    let scratch = server.supervisor.home().scratch()?;
    let saving = "saving the upload";
    let unfinished = scratch.path().join("upload");
    let mut file = std::fs::File::create(&unfinished).context(saving)?;
    let mut body = request.into_body().into_data_stream();
    let mut total = 0;
    while let Some(data) = body.next().await {
        let data = data.map_err(Failure::invalid)?;
        total += data.len() as u64;
        if total > MAX_UPLOAD {
            return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "an upload holds up to 16 GiB"));
        }
        block_in_place(|| space::ensure_room(&file, data.len() as u64).and_then(|()| file.write_all(&data)))
            .context(saving)?;
    }
    let keep = || {
        file.sync_all()?;
        std::fs::create_dir_all(destination.with_file_name(""))?;
        std::fs::rename(&unfinished, &destination)
    };
    Ok(block_in_place(keep).context(saving)?)
}
