//! What a sandbox has reached or waits to reach, and its rules.

use axum::extract::Path;
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Value, json};

use super::reply::{Caller, Id, Reply, reply, rows, shown};

const MAX_ENTRIES: usize = 300;
const MAX_RULES: usize = 200;

fn all_shown(rules: &[String]) -> Value {
    rules.iter().take(MAX_RULES).map(|rule| shown(rule)).collect()
}

pub async fn log(Extension(visitor): Caller, Path(id): Id) -> Reply {
    let rules = visitor.principal.sandbox(&id)?.with_record(|record| record.setup.egress.clone());
    let entries = visitor.share.read_log(async move { visitor.principal.egress_log(&id).await }).await?;
    let newest: Vec<_> = entries.iter().rev().take(MAX_ENTRIES).collect();
    reply(json!({
        "allow": all_shown(&rules.allow),
        "deny": all_shown(&rules.deny),
        "secrets": all_shown(&rules.secrets),
        "ask": rules.ask,
        "suggested": all_shown(&airlock_egress::suggest(&entries).allow),
        "total": entries.len(),
        "entries": newest,
    }))
}

pub async fn waiting(Extension(visitor): Caller) -> Reply {
    let here = visitor.principal.waiting().into_iter().map(|waiting| json!(waiting));
    let mut all: Vec<_> = here.chain(visitor.gathered).collect();
    all.sort_by_key(|waiting| waiting["since_ms"].as_u64());
    rows(all.into_iter().take(MAX_ENTRIES))
}

#[derive(Deserialize)]
pub struct Answer {
    rule: String,
    approve: bool,
}

pub async fn answer(Extension(visitor): Caller, Path(id): Id, Json(form): Json<Answer>) -> Reply {
    reply(visitor.principal.answer(&id, &form.rule, form.approve).await?)
}

#[derive(Deserialize)]
pub struct Allow {
    rule: String,
}

pub async fn allow(Extension(visitor): Caller, Path(id): Id, Json(form): Json<Allow>) -> Reply {
    reply(visitor.principal.allow(&id, vec![form.rule]).await?)
}
