//! What a sandbox has changed: in its workspace if it has one, and otherwise since its template.

use std::collections::HashSet;

use airlock_common::error::Context;
use airlock_common::text;
use airlock_protocol::guest::difference::Kind;
use airlock_protocol::guest::{Difference, Empty, work};
use airlock_protocol::host::WorkspaceRequest;
use axum::extract::Path;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};

use super::files::encode;
use super::reply::{Caller, Id, Reply, reply};
use super::sandboxes::has_workspace;
use crate::failure::Failure;
use crate::guest::first_records;
use crate::visitor::Visitor;

async fn ask_operator(visitor: &Visitor, request: WorkspaceRequest) -> Reply {
    let json = visitor.operator()?.workspace(request).await?;
    reply(serde_json::from_str::<Value>(&json).context("reading the workspace's changes")?)
}

/// The result of a sandbox that is gone may have been kept.
fn may_have_workspace(visitor: &Visitor, id: &str) -> bool {
    visitor.is_operator()
        && visitor.principal.sandbox(id).map_or(true, |sandbox| sandbox.with_record(has_workspace))
}

pub async fn list(Extension(visitor): Caller, Path(id): Id) -> Reply {
    if may_have_workspace(&visitor, &id) {
        return ask_operator(&visitor, WorkspaceRequest { sandbox: id, ..Default::default() }).await;
    }
    let (differences, is_cut) =
        first_records::<Difference>(&visitor, &id, work::Kind::Differences(Empty {})).await?;
    let describe = |difference: &Difference| {
        let status = match difference.kind() {
            Kind::Added => "added",
            Kind::Changed => "modified",
            Kind::Deleted => "deleted",
        };
        json!({"name": text::line(&difference.path), "path": encode(&difference.path), "status": status})
    };
    // A folder is listed for the sake of what is in it.
    let parents: HashSet<&[u8]> = differences
        .iter()
        .filter_map(|one| Some(&one.path[..one.path.iter().rposition(|&byte| byte == b'/')?]))
        .collect();
    let files = differences.iter().filter(|difference| !parents.contains(&difference.path[..]));
    reply(json!({"files": Value::from_iter(files.map(describe)), "is_cut": is_cut}))
}

#[derive(Deserialize)]
pub struct Apply {
    /// This is the result that the page showed.
    result: String,
    #[serde(default)]
    branch: String,
}

pub async fn apply(Extension(visitor): Caller, Path(id): Id, Json(form): Json<Apply>) -> Reply {
    visitor.operator()?;
    if form.result.is_empty() || !may_have_workspace(&visitor, &id) {
        return Err(Failure::invalid("only a workspace whose diff has been read can be applied"));
    }
    ask_operator(&visitor, WorkspaceRequest { id: 0, sandbox: id, apply: form.result, branch: form.branch })
        .await
}
