//! The commands that were started in a sandbox, which the terminal can watch.

use airlock_common::job::CONSOLE_SHELL;
use airlock_common::text;
use axum::Extension;
use axum::extract::Path;
use serde_json::json;

use super::reply::{Caller, Id, Reply, rows};
use crate::guest;

const MAX_PROCESSES: usize = 200;

/// The newest comes first.
pub async fn list(Extension(visitor): Caller, Path(id): Id) -> Reply {
    let (guest, _turn) = guest::take_turn(&visitor, &id).await?;
    let processes = guest::processes(&guest).await?;
    let others = processes.into_iter().filter(|process| !process.job.starts_with(CONSOLE_SHELL));
    rows(others.rev().take(MAX_PROCESSES).map(|process| {
        let words: Vec<u8> =
            process.command.iter().map(|&byte| if byte == 0 { b' ' } else { byte }).collect();
        json!({
            "id": text::line(process.job.as_bytes()),
            "command": text::line(&words),
            "has_ended": process.done.is_some(),
        })
    }))
}
