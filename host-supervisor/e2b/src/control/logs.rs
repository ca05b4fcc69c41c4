//! The logs of sandboxes, which are their history, and of builds.

use airlock_core::history::{Entry, Page, Severity};
use airlock_core::tenant::Tenant;
use axum::extract::Path;
use axum::{Extension, Json};
use serde_json::{Value, json};

use super::builds;
use super::extract::Caller;
use super::page::{self, Query};
use super::times::timestamp;
use crate::failure::{Failure, Outcome};

const MAX_ENTRIES: usize = 1000;
/// No entry is below `info`.
const LEVELS: [(&str, Severity); 4] = [
    ("info", Severity::Info),
    ("warn", Severity::Warning),
    ("error", Severity::Error),
    ("debug", Severity::Info),
];

/// Reads what a query asks for. Its cursor is the first millisecond that is wanted, in either direction.
fn page_of(query: &Query, cursor: &str, is_newest_first: bool, max: usize) -> Outcome<Page> {
    let direction = page::choice(query, "direction", &[("forward", false), ("backward", true)])?;
    let is_newest_first = direction.unwrap_or(is_newest_first);
    let unix_ms = match page::number(query, cursor)? {
        None => 0..=u64::MAX,
        Some(cursor) if is_newest_first => 0..=cursor,
        Some(cursor) => cursor..=u64::MAX,
    };
    Ok(Page {
        unix_ms,
        is_newest_first,
        limit: page::number(query, "limit")?.unwrap_or(max).min(max),
        min_severity: page::choice(query, "level", &LEVELS)?.unwrap_or(Severity::Info),
        text: page::parameter(query, "search").unwrap_or_default().into(),
    })
}

fn level(entry: &Entry) -> &'static str {
    LEVELS.iter().find(|(_, severity)| *severity == entry.severity()).map_or("info", |(level, _)| level)
}

fn reporter(entry: &Entry) -> &'static str {
    if entry.from_guest { "guest" } else { "host" }
}

fn to_json(entry: &Entry) -> Value {
    json!({
        "timestamp": timestamp(entry.unix_ms), "level": level(entry), "message": entry.message(),
        "fields": {"logger": entry.kind, "reportedBy": reporter(entry)},
    })
}

/// E2B's CLI parses each line as JSON.
fn to_line(entry: &Entry) -> Value {
    let line = json!({
        "level": level(entry), "logger": entry.kind, "message": entry.message(), "reportedBy": reporter(entry),
    });
    json!({"timestamp": timestamp(entry.unix_ms), "line": line.to_string()})
}

async fn read(tenant: &Tenant, id: &str, page: Page) -> Outcome<Vec<Entry>> {
    tenant.history(id, page).await?.ok_or_else(|| Failure::not_found("sandbox", id))
}

pub async fn of_sandbox(
    Extension(tenant): Caller,
    Path(id): Path<String>,
    query: Query,
) -> Outcome<Json<Value>> {
    let entries = read(&tenant, &id, page_of(&query, "start", false, MAX_ENTRIES)?).await?;
    let lines: Value = entries.iter().map(to_line).collect();
    Ok(Json(json!({"logs": lines, "logEntries": entries.iter().map(to_json).collect::<Value>()})))
}

pub async fn of_sandbox_v2(
    Extension(tenant): Caller,
    Path(id): Path<String>,
    query: Query,
) -> Outcome<Json<Value>> {
    let entries = read(&tenant, &id, page_of(&query, "cursor", true, MAX_ENTRIES)?).await?;
    Ok(Json(json!({"logs": entries.iter().map(to_json).collect::<Value>()})))
}

pub async fn of_build(
    Extension(tenant): Caller,
    Path(ids): Path<(String, String)>,
    query: Query,
) -> Outcome<Json<Value>> {
    let page = page_of(&query, "cursor", false, builds::MAX_LINES_IN_A_REPLY)?;
    let lines: Value = builds::with_status(&tenant, &ids, |status| {
        let is_wanted = |(ms, line): &&(u64, String)| {
            page.unix_ms.contains(ms) && page.min_severity == Severity::Info && line.contains(&page.text)
        };
        let mut lines: Vec<_> = status.log.iter().filter(is_wanted).collect();
        if page.is_newest_first {
            lines.reverse();
        }
        page.cut(&mut lines, |(ms, _)| *ms);
        lines.into_iter().map(builds::log_entry).collect()
    })?;
    Ok(Json(json!({"logs": lines})))
}
