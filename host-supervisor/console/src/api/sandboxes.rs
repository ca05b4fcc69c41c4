//! Sandboxes, as a list and one by one. No variable is sent, since one may hold a credential.

use std::cmp::Reverse;

use airlock_common::OPERATOR;
use airlock_core::records::{SandboxRecord, State};
use axum::Extension;
use axum::extract::{Path, Query};
use serde::Deserialize;
use serde_json::{Value, json};

use super::reply::{Caller, Id, Reply, reply, shown};

/// A page costs the same however many sandboxes there are.
const PAGE_ROWS: usize = 50;
const MAX_LABELS: usize = 32;

/// Only the sandbox's node knows whether one that runs is hung or stalled.
fn state(record: &SandboxRecord) -> &'static str {
    match record.state {
        State::Running { .. } => "running",
        State::Paused { .. } => "paused",
        State::Lost { .. } => "lost",
    }
}

/// An owner can set any label, but only the operator's sandboxes are sent workspaces.
pub fn has_workspace(record: &SandboxRecord) -> bool {
    record.owner == OPERATOR && record.setup.labels.contains_key(airlock_workspace::LABEL)
}

fn labels(record: &SandboxRecord) -> impl Iterator<Item = String> {
    let own = record.setup.labels.iter().filter(|(key, _)| *key != airlock_workspace::LABEL);
    own.map(|(key, value)| if value.is_empty() { key.clone() } else { format!("{key}={value}") })
}

pub fn summary(record: &SandboxRecord) -> Value {
    json!({
        "id": record.id,
        "name": record.name,
        "owner": record.owner,
        "state": state(record),
        "template": shown(&record.setup.template),
        "labels": Value::from_iter(labels(record).take(MAX_LABELS).map(|label| shown(&label))),
        "created_ms": record.created_ms,
        "parent": record.parent,
    })
}

pub fn describe(record: &SandboxRecord, is_operator: bool) -> Value {
    let setup = &record.setup;
    let mut described = summary(record);
    described["backend"] = setup.backend.to_string().into();
    described["cpus"] = setup.machine.cpus.into();
    described["memory_bytes"] = setup.machine.memory_bytes.into();
    described["disk_bytes"] = setup.machine.disk_bytes.into();
    described["node"] = record.node().into();
    described["expires_ms"] = record.expires_ms.into();
    described["pauses"] =
        record.timeout_policy.is_some_and(|policy| policy.pauses && !policy.is_suspended).into();
    described["is_held"] = record.is_held.into();
    described["wakes"] = matches!(record.state, State::Paused { wakes: true, .. }).into();
    described["has_workspace"] = (is_operator && has_workspace(record)).into();
    described
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Search {
    text: String,
    offset: usize,
}

/// Each word must be somewhere in the row.
fn matches(record: &SandboxRecord, words: &[&str]) -> bool {
    let fields = [&*record.id, &record.name, &record.owner, &record.setup.template, state(record)];
    let text = fields
        .map(String::from)
        .into_iter()
        .chain(labels(record))
        .collect::<Vec<_>>()
        .join(" ")
        .to_lowercase();
    words.iter().all(|word| text.contains(word))
}

pub async fn list(Extension(visitor): Caller, Query(search): Query<Search>) -> Reply {
    let all = visitor.principal.sandboxes();
    let text = search.text.to_lowercase();
    let words: Vec<_> = text.split_whitespace().take(16).collect();
    let mut matching: Vec<_> =
        all.iter().filter(|record| words.is_empty() || matches(record, &words)).collect();
    matching.sort_unstable_by_key(|record| {
        Reverse((record.created_ms, record.name.len(), &record.name, &record.id))
    });
    // Removals may have emptied the page that was asked for.
    let offset = search.offset.min(matching.len().saturating_sub(1) / PAGE_ROWS * PAGE_ROWS);
    reply(json!({
        "total": all.len(),
        "matching": matching.len(),
        "offset": offset,
        "page_rows": PAGE_ROWS,
        "sandboxes": Value::from_iter(matching.into_iter().skip(offset).take(PAGE_ROWS).map(summary)),
    }))
}

pub async fn inspect(Extension(visitor): Caller, Path(id): Id) -> Reply {
    let view = visitor.principal.sandbox(&id)?.view();
    let (state, cause) = view.state();
    let mut described = describe(&view.record, visitor.is_operator());
    described["state"] = state.into();
    // Why a sandbox was lost may name the host's files.
    described["cause"] = (visitor.is_operator() || state != "lost").then_some(cause).into();
    reply(described)
}
