//! The buttons that change a sandbox.

use std::collections::BTreeMap;

use airlock_core::principal::SandboxSpec;
use airlock_core::records::SandboxRecord;
use axum::extract::Path;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::Value;

use super::reply::{Caller, Id, Reply, reply, rows};

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Create {
    template: String,
    name: String,
    labels: BTreeMap<String, String>,
    allow: Vec<String>,
    ask: bool,
}

pub async fn create(Extension(visitor): Caller, Json(form): Json<Create>) -> Reply {
    let Create { template, name, labels, allow, ask } = form;
    reply(visitor.principal.create(SandboxSpec { template, name, labels, allow, ask }).await?.id)
}

pub async fn pause(Extension(visitor): Caller, Path(id): Id) -> Reply {
    reply(visitor.principal.pause(&id).await?)
}

pub async fn resume(Extension(visitor): Caller, Path(id): Id) -> Reply {
    reply(visitor.principal.resume(&id).await?)
}

pub async fn remove(Extension(visitor): Caller, Path(id): Id) -> Reply {
    reply(visitor.principal.remove(&id).await?)
}

#[derive(Deserialize)]
pub struct Checkpoint {
    #[serde(default)]
    name: String,
}

pub async fn checkpoint(Extension(visitor): Caller, Path(id): Id, Json(form): Json<Checkpoint>) -> Reply {
    reply(visitor.principal.take_checkpoint(&id, form.name).await?)
}

#[derive(Deserialize)]
pub struct Rollback {
    checkpoint: String,
}

pub async fn roll_back(Extension(visitor): Caller, Path(id): Id, Json(form): Json<Rollback>) -> Reply {
    reply(visitor.principal.roll_back(&id, &form.checkpoint).await?)
}

#[derive(Deserialize)]
pub struct Fork {
    count: std::num::NonZeroU32,
    #[serde(default)]
    name: String,
}

fn ids(children: Vec<SandboxRecord>) -> Reply {
    rows(children.into_iter().map(|child| Value::from(child.id)))
}

pub async fn fork(Extension(visitor): Caller, Path(id): Id, Json(form): Json<Fork>) -> Reply {
    ids(visitor.principal.fork(&id, form.count.get(), form.name).await?)
}

pub async fn fork_checkpoint(Extension(visitor): Caller, Path(id): Id, Json(form): Json<Fork>) -> Reply {
    ids(visitor.principal.fork_checkpoint(&id, form.count.get(), form.name).await?)
}
