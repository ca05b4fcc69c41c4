//! `history`: one timeline of what sandboxes have done.

use airlock_client::internal::reply_of;
use airlock_common::error::{Result, from_status};
use airlock_protocol::host::{HistoryEntry, HistoryRequest};
use serde_json::json;

use crate::client::connect;
use crate::flags::Format;
use crate::print;

#[derive(clap::Args)]
pub struct HistoryFlags {
    /// Go on until Ctrl-C, or until the sandbox is removed
    #[arg(short, long)]
    follow: bool,
    #[command(flatten)]
    format: Format,
    /// It may be gone [default: all of them]
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    sandbox: Option<String>,
}

pub async fn show(HistoryFlags { follow, format, sandbox }: HistoryFlags) -> Result<()> {
    let shows_sandbox = sandbox.is_none();
    let request = HistoryRequest { sandbox: sandbox.unwrap_or_default(), follow };
    let mut entries = reply_of(connect().await?.api().history(request).await)?;
    while let Some(entry) = entries.message().await.map_err(from_status)? {
        let line = if format.json { to_json(&entry) } else { to_line(&entry, shows_sandbox) };
        if !print::try_line(line.trim_end()) {
            break;
        }
    }
    Ok(())
}

fn to_json(entry: &HistoryEntry) -> String {
    let object = json!({
        "time": print::timestamp(entry.unix_ms),
        "sandbox": entry.sandbox,
        "name": print::non_empty(&entry.name),
        "kind": entry.kind,
        "detail": print::non_empty(&entry.detail),
        "from_guest": entry.from_guest,
    });
    object.to_string()
}

fn to_line(entry: &HistoryEntry, shows_sandbox: bool) -> String {
    let sandbox = match print::non_empty(&entry.name).unwrap_or(&entry.sandbox) {
        sandbox if shows_sandbox => format!("{sandbox:16}  "),
        _ => String::new(),
    };
    let kind = if entry.from_guest { format!("guest: {}", entry.kind) } else { entry.kind.clone() };
    format!("{}  {sandbox}{kind:14}  {}", print::timestamp(entry.unix_ms), entry.detail)
}
