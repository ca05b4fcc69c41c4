//! Pauses, resumes, timeouts and kills. Each is one request to the task that owns the sandbox.

use airlock_core::launcher::RestoreOptions;
use airlock_core::sandbox::{Request, Sandbox};
use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use bytes::Bytes;
use serde::Deserialize;
use serde_json::Value;

use super::describe::with_tokens;
use super::extract::{App, Caller, OwnSandbox};
use super::sizes::size;
use super::times::{DEFAULT_TIMEOUT_S, millis};
use crate::failure::{Failure, Outcome, UnknownFields, parse};

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Params {
    #[serde(alias = "duration")]
    timeout: Option<u32>,
    memory: Option<bool>,
    cpu_count: Option<u32>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<u32>,
    paused_retention_seconds: Option<u32>,
    require_healthy_guest: Option<bool>,
    #[serde(flatten)]
    unknown: UnknownFields,
}

impl Params {
    fn parse(body: &[u8]) -> Outcome<Self> {
        let params: Self = parse(body)?;
        params.unknown.refuse().map(|()| params)
    }
}

pub async fn kill(OwnSandbox(sandbox): OwnSandbox) -> Outcome<StatusCode> {
    sandbox.request(Request::Remove).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn connect(
    State(server): App,
    Extension(tenant): Caller,
    OwnSandbox(sandbox): OwnSandbox,
    body: Bytes,
) -> Outcome<(StatusCode, Json<Value>)> {
    let params = Params::parse(&body)?;
    let size = size(params.cpu_count, params.memory_mb);
    let options = RestoreOptions { cold: params.memory == Some(false), backend: Some(server.backend), size };
    let was_started =
        tenant.connect(&sandbox, options, millis(params.timeout.unwrap_or(DEFAULT_TIMEOUT_S))).await?;
    let status = if was_started { StatusCode::CREATED } else { StatusCode::OK };
    Ok((status, Json(with_tokens(&server, &sandbox.view().record))))
}

pub async fn resume(
    server: App,
    tenant: Caller,
    sandbox: OwnSandbox,
    body: Bytes,
) -> Outcome<(StatusCode, Json<Value>)> {
    if sandbox.0.with_record(|record| record.is_running()) {
        return Err(Failure::new(StatusCode::CONFLICT, "the sandbox is running already"));
    }
    connect(server, tenant, sandbox, body).await
}

pub async fn pause(
    Extension(tenant): Caller,
    OwnSandbox(sandbox): OwnSandbox,
    body: Bytes,
) -> Outcome<StatusCode> {
    let params = Params::parse(&body)?;
    if sandbox.with_record(|record| record.is_suspended()) {
        return Err(Failure::new(StatusCode::CONFLICT, "the sandbox is paused already"));
    }
    if params.require_healthy_guest == Some(true) && !sandbox.is_answering().await {
        return Err(Failure::new(
            StatusCode::SERVICE_UNAVAILABLE,
            "the sandbox's agent does not answer; try again, or pause it without requireHealthyGuest",
        ));
    }
    tenant.check_write_rate()?;
    sandbox.request(Request::Suspend { keep_memory: params.memory.unwrap_or(true) }).await?;
    Ok(StatusCode::NO_CONTENT)
}

fn check_not_suspended(sandbox: &Sandbox) -> Outcome<()> {
    if sandbox.with_record(|record| record.is_suspended()) {
        return Err(Failure::new(StatusCode::NOT_FOUND, "the sandbox is paused; connect to it first"));
    }
    Ok(())
}

pub async fn set_timeout(OwnSandbox(sandbox): OwnSandbox, body: Bytes) -> Outcome<StatusCode> {
    let seconds =
        Params::parse(&body)?.timeout.ok_or_else(|| Failure::invalid("give the timeout, in seconds"))?;
    check_not_suspended(&sandbox)?;
    sandbox.set_timeout(millis(seconds), true).await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn refresh(OwnSandbox(sandbox): OwnSandbox, body: Bytes) -> Outcome<StatusCode> {
    let seconds = Params::parse(&body)?.timeout.unwrap_or(DEFAULT_TIMEOUT_S);
    check_not_suspended(&sandbox)?;
    sandbox.set_timeout(millis(seconds), false).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// For a sandbox that is paused already, it counts from now.
pub async fn set_retention(OwnSandbox(sandbox): OwnSandbox, body: Bytes) -> Outcome<StatusCode> {
    let retention_ms = Params::parse(&body)?.paused_retention_seconds.map(millis);
    sandbox.request(Request::SetRetention { ms: retention_ms }).await?;
    Ok(StatusCode::NO_CONTENT)
}
