//! `history`: one timeline of what sandboxes have done.

use airlock_client::internal::reply_of;
use airlock_common::error::{Result, from_status};
use airlock_protocol::host::HistoryRequest;

use crate::client::connect;
use crate::print;

#[derive(clap::Args)]
pub struct HistoryFlags {
    /// Go on until Ctrl-C
    #[arg(short, long)]
    follow: bool,
    /// [default: all of them]
    sandbox: Option<String>,
}

pub async fn show(flags: HistoryFlags) -> Result<()> {
    let request = HistoryRequest { sandbox: flags.sandbox.unwrap_or_default(), follow: flags.follow };
    let mut entries = reply_of(connect().await?.api().history(request).await)?;
    while let Some(entry) = entries.message().await.map_err(from_status)? {
        print::line(format_args!("{}  {}  {}", print::timestamp(entry.unix_ms), entry.kind, entry.detail));
    }
    Ok(())
}
