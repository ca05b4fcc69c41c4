//! Takes a WebSocket, and finds the process that it is for.

use axum::Extension;
use axum::extract::ws::{Message, WebSocket, WebSocketUpgrade};
use axum::extract::{Path, Query};
use axum::response::Response;
use serde::Deserialize;
use serde_json::json;

use super::emulator::Size;
use super::session::{Session, send};
use super::shell::{self, Keyboard};
use crate::access::SOCKET_PROTOCOL;
use crate::failure::{Failure, Outcome};
use crate::guest;
use crate::limits::MAX_TERMINALS;
use crate::visitor::Visitor;

const MAX_MESSAGE_BYTES: usize = 64 << 10;

#[derive(Deserialize)]
pub struct Options {
    rows: u16,
    columns: u16,
    /// With this, the page only watches that process.
    process: Option<String>,
}

/// A browser hides why a handshake failed, so all that can go wrong with the guest is told on the socket.
pub async fn open(
    Extension(visitor): Extension<Visitor>,
    Path(id): Path<String>,
    Query(options): Query<Options>,
    upgrade: WebSocketUpgrade,
) -> Outcome<Response> {
    visitor.principal.sandbox(&id)?;
    let upgrade = upgrade.protocols([SOCKET_PROTOCOL]).max_message_size(MAX_MESSAGE_BYTES);
    Ok(upgrade.max_frame_size(MAX_MESSAGE_BYTES).on_upgrade(async move |mut socket| {
        let reason = match serve(&visitor, &id, options, &mut socket).await {
            Ok(()) => "the process has ended".into(),
            Err(failure) => failure.for_viewer(visitor.is_operator()),
        };
        let _ = send(&mut socket, Message::text(json!({"ended": reason}).to_string())).await;
        let _ = send(&mut socket, Message::Close(None)).await;
    }))
}

async fn serve(visitor: &Visitor, id: &str, options: Options, socket: &mut WebSocket) -> Outcome<()> {
    let too_many =
        |_| Failure::invalid(format_args!("{MAX_TERMINALS} terminals are open already; close one"));
    let _permit = visitor.share.terminals.try_acquire().map_err(too_many)?;
    let sandbox = visitor.principal.sandbox(id)?;
    let size = Size { rows: options.rows, columns: options.columns };
    let guest = guest::reach(&sandbox).await?;
    if let Some(process) = options.process {
        return Session::new(visitor, shell::join(&guest, process).await?, size, None).run(socket).await;
    }
    let (shell, job) = shell::join_or_start(&sandbox, &guest, size).await?;
    let (job, input) = job.with_input()?;
    let keyboard = Keyboard::new(size);
    tokio::select! {
        outcome = Session::new(visitor, job, size, Some(&keyboard)).run(socket) => outcome,
        never = keyboard.pass_on(&guest, &shell, input) => match never {},
    }
}
