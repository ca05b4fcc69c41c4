//! Watches on folders: as a stream, or as a watcher that the client polls.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use airlock_common::ids::{self, Named};
use airlock_common::job::{Input, Records};
use airlock_common::locks::lock;
use airlock_core::account::{OpenRequest, RequestKind};
use airlock_protocol::guest::change::Kind;
use airlock_protocol::guest::{Change, file_work};
use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use bytes::Bytes;
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{self, Unary};
use super::session::Session;
use crate::failure::{Failure, Outcome, parse};

const MAX_WATCHERS: usize = 128;
/// The rest waits in the guest for the next poll.
const MAX_BATCH_BYTES: u64 = 1 << 20;
const MAX_BATCH_EVENTS: usize = 10_000;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Params {
    path: String,
    recursive: bool,
    #[serde(alias = "include_entry")]
    include_entry: bool,
    #[serde(alias = "watcher_id")]
    watcher_id: String,
}

struct Watcher {
    params: Params,
    changes: Records,
    input: Input,
    /// A poll has asked the guest to catch up, and has not yet read that far.
    is_behind: bool,
}

/// A watcher counts among what its owner has open.
type Polled = (Arc<tokio::sync::Mutex<Watcher>>, OpenRequest);

/// The polled watchers, by their sandbox's id and then their own.
#[derive(Default)]
pub struct Watchers(Mutex<HashMap<String, HashMap<String, Polled>>>);

impl Watcher {
    async fn start(session: &Session, params: Params) -> Outcome<Self> {
        let kind = file_work::Kind::Watch(file_work::Watch { recursive: params.recursive });
        let (job, input) = session
            .file_job(session.user_path(&params.path), kind)
            .await?
            .with_input()
            .map_err(Failure::from_guest)?;
        Ok(Self { params, changes: Records::new(job), input, is_behind: false })
    }

    /// Returns the next event, or nothing where the guest has caught up.
    async fn next(&mut self, session: &Session) -> Outcome<Option<Value>> {
        let change: Option<Change> = self.changes.next().await.map_err(Failure::from_guest)?;
        let change =
            change.ok_or_else(|| Failure::new(StatusCode::NOT_FOUND, "the watched folder was removed"))?;
        let (kind, exists) = match change.kind() {
            Kind::Created => ("EVENT_TYPE_CREATE", true),
            Kind::Written => ("EVENT_TYPE_WRITE", true),
            Kind::Attributes => ("EVENT_TYPE_CHMOD", true),
            Kind::Removed => ("EVENT_TYPE_REMOVE", false),
            Kind::Renamed => ("EVENT_TYPE_RENAME", false),
            Kind::CaughtUp => return Ok(None),
        };
        let name = String::from_utf8_lossy(&change.path);
        let mut event = json!({"name": name, "type": kind});
        if exists
            && self.params.include_entry
            && let Ok(entry) =
                session.entry(&format!("{}/{name}", super::session::from_home(&self.params.path))).await
        {
            event["entry"] = entry;
        }
        Ok(Some(event))
    }
}

pub async fn stream(session: Session, headers: HeaderMap, body: Bytes) -> Response {
    connect::stream(&headers, async move |sink| {
        let mut watcher = Watcher::start(&session, connect::only_message(body)?).await?;
        sink.send(json!({"start": {}})).await;
        loop {
            if let Some(event) = sink.awaiting(json!({"keepalive": {}}), watcher.next(&session)).await? {
                sink.send(json!({"filesystem": event})).await;
            }
        }
    })
}

pub async fn create(State(watchers): State<Arc<Watchers>>, session: Session, body: Bytes) -> Unary {
    let watcher = Watcher::start(&session, parse(&body)?).await?;
    let id = ids::new();
    let mut all = lock(&watchers.0);
    // Those whose VM has ended can only fail.
    all.retain(|_, own| {
        own.retain(|_, (watcher, _)| watcher.try_lock().map_or(true, |watcher| watcher.input.is_open()));
        !own.is_empty()
    });
    let own = all.entry(session.sandbox.id().into()).or_default();
    if own.len() >= MAX_WATCHERS {
        return Err(Failure::invalid(format_args!(
            "the sandbox has {MAX_WATCHERS} watchers already; stop one"
        ))
        .into());
    }
    let open = session.open.owner().open(RequestKind::Watcher).map_err(Failure::from)?;
    own.insert(id.clone(), (Arc::new(watcher.into()), open));
    Ok(Json(json!({"watcherId": id})))
}

/// Gives every change that came before this request.
pub async fn events(State(watchers): State<Arc<Watchers>>, session: Session, body: Bytes) -> Unary {
    let Params { watcher_id, .. } = parse(&body)?;
    let found =
        lock(&watchers.0).get(session.sandbox.id()).and_then(|own| Some(own.get(&watcher_id)?.0.clone()));
    let watcher = found.ok_or_else(|| Failure::not_found("watcher", &watcher_id))?;
    let mut watcher = watcher.lock().await;
    let mut events = Vec::new();
    if !std::mem::replace(&mut watcher.is_behind, true) {
        // If the watch has ended, reading says why.
        let _ = watcher.input.write([0]).await;
    }
    let limit = watcher.changes.bytes_read() + MAX_BATCH_BYTES;
    let mut bytes = 0;
    while watcher.is_behind
        && watcher.changes.bytes_read() < limit
        && events.len() < MAX_BATCH_EVENTS
        && session.open.buffer(bytes).is_ok()
    {
        match watcher.next(&session).await {
            Ok(Some(event)) => {
                bytes += event.to_string().len();
                events.push(event);
            }
            Ok(None) => watcher.is_behind = false,
            Err(_) if !events.is_empty() => break,
            Err(ended) => {
                return Err(Failure::new(
                    StatusCode::NOT_FOUND,
                    format_args!("the watch has ended: {}", ended.message),
                )
                .into());
            }
        }
    }
    Ok(Json(json!({"events": events})))
}

pub async fn remove(State(watchers): State<Arc<Watchers>>, session: Session, body: Bytes) -> Unary {
    let Params { watcher_id, .. } = parse(&body)?;
    let removed = lock(&watchers.0).get_mut(session.sandbox.id()).and_then(|own| own.remove(&watcher_id));
    removed.ok_or_else(|| Failure::not_found("watcher", &watcher_id))?;
    connect::empty()
}
