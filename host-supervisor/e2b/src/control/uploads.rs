//! The tar archives that a build's COPY steps read. They wait in the owner's build cache.

use std::io::Write;
use std::time::Duration;

use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;
use airlock_common::space;
use airlock_common::units::{self, GIB};
use airlock_core::keys::constant_time_eq;
use airlock_core::template::{Budget, UPLOAD_PREFIX};
use airlock_core::tenant::Tenant;
use axum::body::BodyDataStream;
use axum::extract::{Path, Request, State};
use axum::http::{StatusCode, Uri};
use axum::{Extension, Json};
use serde_json::{Value, json};
use tokio::task::block_in_place;
use tokio::time::timeout;
use tokio_stream::StreamExt;

use super::extract::{App, Caller};
use super::page::{self, Query};
use crate::failure::{Failure, Outcome};
use crate::server::Server;
use crate::wire::authority;

const MAX_UPLOAD: u64 = 16 * GIB;
const LINK_TTL_S: u64 = 3600;
/// An upload that stalls for this long is given up, so that it holds no storage.
const MAX_SILENCE: Duration = Duration::from_secs(60);
/// The rest of a refused body is read for this long, since most clients read the reply only after they have sent it.
const MAX_DRAIN: Duration = Duration::from_secs(5);

/// Returns the name of an upload's file in its owner's cache.
pub fn file_name(hash: &str) -> Result<String> {
    if !(1..=128).contains(&hash.len()) || !hash.bytes().all(|c| c.is_ascii_alphanumeric()) {
        return Err(error!(Invalid, "the files' hash must be up to 128 letters and digits"));
    }
    Ok(format!("{UPLOAD_PREFIX}{hash}"))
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
    let present = tenant.is_cached(&file_name(hash)?);
    let signature = signature(&server, owner, hash, expires);
    let scheme = server.scheme;
    let host = authority(&request);
    let route = request.uri().path();
    let url = format!("{scheme}://{host}{route}?owner={owner}&expires={expires}&signature={signature}");
    Ok((StatusCode::CREATED, Json(json!({"present": present, "url": url}))))
}

/// Returns the owner for whom an upload's URL was signed, if it is such a URL and still holds.
pub fn signer(server: &Server, uri: &Uri) -> Option<Tenant> {
    let query = Query::try_from_uri(uri).ok()?;
    let given = |name| page::parameter(&query, name).unwrap_or_default();
    let hash = uri.path().rsplit('/').next()?;
    let owner = given("owner");
    let expires = given("expires").parse().ok()?;
    let is_signed = constant_time_eq(given("signature"), &signature(server, owner, hash, expires));
    let is_current = expires >= units::since_epoch().as_secs();
    server.tenants.by_token(owner).filter(|_| is_signed && is_current)
}

pub async fn receive(
    State(server): App,
    Path((_, hash)): Path<(String, String)>,
    request: Request,
) -> Outcome<()> {
    let tenant = signer(&server, request.uri())
        .ok_or_else(|| Failure::unauthorized("the URL's signature is wrong or too old; ask for another"))?;
    let name = file_name(&hash)?;
    let mut body = request.into_body().into_data_stream();
    let outcome = save(server.supervisor.home(), tenant.budget()?, &name, &mut body).await;
    if outcome.is_err() {
        let _ = timeout(MAX_DRAIN, async { while let Some(Ok(_)) = body.next().await {} }).await;
    }
    outcome
}

async fn save(home: &Home, budget: Budget, name: &str, body: &mut BodyDataStream) -> Outcome<()> {
    // Even a body that never comes takes a folder and a file.
    budget.charge_or_advise_waiting(1)?;
    let scratch = home.scratch()?;
    let saving = "saving the upload";
    let unfinished = scratch.path().join("upload");
    let mut file = std::fs::File::create(&unfinished).context(saving)?;
    let stalled =
        |_| Failure::new(StatusCode::REQUEST_TIMEOUT, "the upload stalled for a minute; send it again");
    let mut total = 0;
    while let Some(data) = timeout(MAX_SILENCE, body.next()).await.map_err(stalled)? {
        let data = data.map_err(Failure::invalid)?;
        let bytes = data.len() as u64;
        total += bytes;
        if total > MAX_UPLOAD {
            return Err(Failure::new(StatusCode::PAYLOAD_TOO_LARGE, "an upload holds up to 16 GiB"));
        }
        budget.charge_or_advise_waiting(bytes)?;
        block_in_place(|| space::ensure_room(&file, bytes).and_then(|()| file.write_all(&data)))
            .context(saving)?;
    }
    let keep = move || {
        file.sync_all()?;
        let destination = budget.pin(name);
        std::fs::create_dir_all(destination.with_file_name(""))?;
        std::fs::rename(&unfinished, &destination)
    };
    Ok(block_in_place(keep).context(saving)?)
}
