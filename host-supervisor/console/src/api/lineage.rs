//! A sandbox's past: its tree, and its history. Both outlive it.

use std::cmp::Reverse;

use airlock_common::error::ErrorKind;
use airlock_core::history::Severity;
use airlock_core::lineage::{self, Node};
use axum::Extension;
use axum::extract::{Path, Query};
use serde::Deserialize;
use serde_json::json;

use super::reply::{Caller, Id, Reply, rows, shown};
use super::sandboxes::summary;

const MAX_ENTRIES: usize = 5000;

pub async fn tree(Extension(visitor): Caller, Path(id): Id) -> Reply {
    let sandboxes = visitor.principal.sandboxes();
    let checkpoints = visitor.principal.checkpoints();
    let records: Vec<_> = checkpoints.iter().map(|checkpoint| &checkpoint.record).collect();
    rows(lineage::tree(&id, &sandboxes, &records).into_iter().map(|(depth, node)| {
        let (kind, mut row) = match node {
            Node::Sandbox(record) => ("sandbox", summary(record)),
            Node::Removed(id) => ("removed", json!({"id": shown(id)})),
            Node::Checkpoint(record) => (
                "checkpoint",
                json!({
                    "id": record.id,
                    "name": record.name,
                    "sandbox": record.sandbox,
                    "parent": record.parent,
                    "trigger": record.trigger.as_deref().map(shown),
                    "created_ms": record.created_ms,
                }),
            ),
        };
        row["kind"] = kind.into();
        row["depth"] = depth.into();
        row
    }))
}

#[derive(Deserialize)]
pub struct Limit {
    limit: usize,
}

pub async fn history(
    Extension(visitor): Caller,
    Path(id): Id,
    Query(Limit { limit }): Query<Limit>,
) -> Reply {
    let limit = limit.min(MAX_ENTRIES);
    let mut all = visitor.gathered;
    let here = match visitor.share.read_log(async move { visitor.principal.history(&id, limit).await }).await
    {
        Err(error) if error.kind() == ErrorKind::NotFound && !all.is_empty() => Vec::new(),
        here => here?,
    };
    all.extend(here.into_iter().map(|entry| {
        json!({
            "unix_ms": entry.unix_ms,
            "is_trouble": entry.severity() > Severity::Info,
            "kind": entry.kind,
            "detail": entry.detail,
            "from_guest": entry.from_guest,
        })
    }));
    all.sort_by_key(|entry| Reverse(entry["unix_ms"].as_u64()));
    rows(all.into_iter().take(limit))
}
