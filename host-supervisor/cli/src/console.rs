//! `console`: keeps the operator's page open, and does its work on workspaces.

use std::sync::Arc;

use airlock_client::Client;
use airlock_client::internal::reply_of;
use airlock_common::error::{Context, Result, error, unexpected};
use airlock_common::task::blocking;
use airlock_protocol::host::workspace_reply::Outcome as Reply;
use airlock_protocol::host::{
    ConsoleOptions, FromConsole, ToConsole, WorkspaceReply, WorkspaceRequest, from_console, to_console,
};
use airlock_workspace::{Excerpt, FileStat, Globs, Outcome, Remark, Summary, Workspaces};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Mutex, Semaphore, mpsc};
use tokio_stream::wrappers::UnboundedReceiverStream;

use crate::client::connect;
use crate::print;
use crate::workspace::read_quietly;

/// These keep a reply well under gRPC's limit, even once it is JSON.
const MAX_FILES: usize = 500;
const MAX_PATCH_BYTES: usize = 1 << 20;
const MAX_NAME_BYTES: usize = 128 << 10;
const MAX_REMARKS: usize = 20;
/// Each may bring a whole workspace's changes to the host's disk.
const MAX_READS: usize = 4;

struct Turns {
    reading: Semaphore,
    applying: Mutex<()>,
}

pub async fn serve(port: u16, backend: String) -> Result<()> {
    let watch = |kind| signal(kind).context("watching for signals");
    let mut interrupt = watch(SignalKind::interrupt())?;
    let mut terminate = watch(SignalKind::terminate())?;
    let client = connect().await?;
    let (sender, messages) = mpsc::unbounded_channel();
    let send = move |message| drop(sender.send(ToConsole { message: Some(message) }));
    send(to_console::Message::Open(ConsoleOptions { port: port.into(), backend }));
    let mut incoming = reply_of(client.api().console(UnboundedReceiverStream::new(messages)).await)?;
    let turns = Arc::new(Turns { reading: Semaphore::new(MAX_READS), applying: Mutex::new(()) });
    let outcome = loop {
        let next = tokio::select! {
            _ = interrupt.recv() => break Ok(()),
            _ = terminate.recv() => break Ok(()),
            next = incoming.message() => next,
        };
        match next {
            Ok(Some(FromConsole { message: Some(from_console::Message::Link(link)) })) => {
                print::note("open this link, which works once. The console stays up until Ctrl-C");
                print::line(link);
            }
            Ok(Some(FromConsole { message: Some(from_console::Message::Request(request)) })) => {
                let client = client.clone();
                let turns = turns.clone();
                let send = send.clone();
                tokio::spawn(async move {
                    let id = request.id;
                    let outcome = match answer(&client, request, &turns).await {
                        Ok(value) => Reply::Json(value.to_string()),
                        Err(error) => Reply::Error(error.to_string()),
                    };
                    send(to_console::Message::Reply(WorkspaceReply { id, outcome: Some(outcome) }));
                });
            }
            Ok(Some(_)) => {}
            _ => break Err(error!(Unavailable, "the supervisor has stopped; run `airlock console` again")),
        }
    };
    // An exit must not cut an apply short.
    let _idle = turns.applying.lock().await;
    outcome
}

async fn answer(client: &Client, request: WorkspaceRequest, turns: &Turns) -> Result<Value> {
    let WorkspaceRequest { sandbox, apply: seen, branch, .. } = request;
    let _turn = turns.reading.acquire().await.context("waiting for a turn")?;
    if seen.is_empty() {
        let outcome = read_quietly(client, &sandbox, Workspaces::look).await?;
        return blocking(move || describe(&outcome)).await;
    }
    let outcome = read_quietly(client, &sandbox, Workspaces::keep).await?;
    if outcome.result() != seen {
        return Err(error!(
            Refused,
            "the workspace has changed since this diff was read; refresh it, then apply"
        ));
    }
    let _alone = turns.applying.lock().await;
    blocking(move || apply(&outcome, &branch)).await.map(Value::from)
}

fn describe(outcome: &Outcome) -> Result<Value> {
    let changes = outcome.changes();
    let stats = changes.stat()?;
    let patches = changes.excerpts(MAX_PATCH_BYTES)?;
    if patches.len() != stats.len() {
        return Err(unexpected());
    }
    let mut room = MAX_NAME_BYTES;
    let mut files = Vec::new();
    for (FileStat { path, status, lines }, Excerpt { text, is_cut }) in
        stats.iter().zip(patches).take(MAX_FILES)
    {
        let Some(left) = room.checked_sub(path.len()) else { break };
        room = left;
        files.push(json!({"name": path, "status": status, "lines": lines, "patch": text, "is_cut": is_cut}));
    }
    let remarks = |all: &[Remark]| json!({"first": all[..all.len().min(MAX_REMARKS)], "count": all.len()});
    let workspace = json!({
        "result": outcome.result(),
        "dir": outcome.dir().to_string_lossy(),
        "summary": Summary::of(&stats).to_string(),
        "autorun": remarks(&changes.autorun()?),
        "left_out": remarks(&outcome.left_out),
    });
    outcome.mark_reviewed()?;
    Ok(json!({"is_cut": files.len() < stats.len(), "files": files, "workspace": workspace}))
}

/// Returns what to tell the user.
fn apply(outcome: &Outcome, branch: &str) -> Result<String> {
    let nothing = Globs::new([""; 0])?;
    if !branch.is_empty() {
        let commit = outcome.commit_to_branch(branch, &nothing)?;
        return Ok(format!("committed {commit:.12} to the new branch {branch}"));
    }
    let applied = outcome.apply(&nothing)?;
    let mut said = format!("{} changed in {}", Summary::count(applied.files), outcome.dir().display());
    if !applied.stale.is_empty() {
        said += &format!("; left as they are:{}", Remark::list(&applied.stale));
    }
    Ok(said)
}
