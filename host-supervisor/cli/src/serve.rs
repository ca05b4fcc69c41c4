//! `serve` and `key`: the HTTP API, and who may use it.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use airlock_client::internal::reply_of;
use airlock_common::error::{Context, Result, error, unexpected};
use airlock_common::units;
use airlock_protocol::guest::Empty;
use airlock_protocol::host::{self, CreateKeyRequest, KeyRef, ServeRequest, step};
use clap::{Args, Subcommand};
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};

use crate::client::{connect, for_each};
use crate::flags::Format;
use crate::print;

#[derive(Args)]
pub struct ServeFlags {
    /// Port 0 picks a free one [default: 127.0.0.1:8787]
    #[arg(long, value_name = "ADDR")]
    listen: Option<String>,
    /// Sandboxes' ports are reached as PORT-ID.DOMAIN [default: sbx.localhost]
    #[arg(long)]
    domain: Option<String>,
    /// A PEM chain that covers *.DOMAIN
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its key, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Serve beyond loopback on QEMU, which promises no isolation
    #[arg(long)]
    allow_emulation: bool,
}

#[derive(Subcommand)]
pub enum KeyAction {
    /// Make a key, and print it. It can't be shown again
    Create {
        /// Keys with one owner share all that they create [default: the key's own id]
        #[arg(long, value_name = "NAME")]
        owner: Option<String>,
    },
    /// List keys by their ids, with what their owners use
    #[command(visible_alias = "list")]
    Ls {
        #[command(flatten)]
        format: Format,
    },
    /// Remove keys. With an owner's last key, its sandboxes' tokens stop working too
    Rm {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<String>,
    },
}

pub async fn serve(flags: ServeFlags, backend: String) -> Result<()> {
    let bytes = |path: Option<PathBuf>| {
        let absolute = path.map(std::path::absolute).transpose().context("finding the TLS files")?;
        Result::Ok(absolute.unwrap_or_default().into_os_string().into_vec())
    };
    let has_tls = flags.tls_cert.is_some();
    let request = ServeRequest {
        listen: flags.listen.unwrap_or_default(),
        domain: flags.domain.unwrap_or_default(),
        tls_certificate: bytes(flags.tls_cert)?,
        tls_key: bytes(flags.tls_key)?,
        allow_emulation: flags.allow_emulation,
        backend,
    };
    let watch = |kind| signal(kind).context("watching for signals");
    let mut interrupt = watch(SignalKind::interrupt())?;
    let mut terminate = watch(SignalKind::terminate())?;
    let client = connect().await?;
    let mut steps = reply_of(client.api().serve(request).await)?;
    let Some(step::Kind::Serving(serving)) = client.next_result(&mut steps).await? else {
        return Err(unexpected());
    };
    print::note(format_args!(
        "serving E2B's API on {}; for a key, export E2B_API_KEY=$(airlock key create)",
        serving.address
    ));
    let scheme = if has_tls { "https" } else { "http" };
    print::note(format_args!("a key also signs in to the console, at {scheme}://console.{}", serving.domain));
    if !has_tls {
        let mut address: SocketAddr = serving.address.parse().map_err(|_| unexpected())?;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        for name in ["E2B_API_URL", "E2B_SANDBOX_URL", "E2B_VOLUME_API_URL"] {
            print::line(format_args!("export {name}=http://{address}"));
        }
    }
    print::line(format_args!("export E2B_DOMAIN={}", serving.domain));
    tokio::select! {
        _ = interrupt.recv() => Ok(()),
        _ = terminate.recv() => Ok(()),
        _ = steps.message() => Err(error!(Unavailable, "the supervisor has stopped; run `airlock serve` again")),
    }
}

pub async fn manage_keys(action: KeyAction) -> Result<u8> {
    match action {
        KeyAction::Create { owner } => {
            let request = CreateKeyRequest { owner: owner.unwrap_or_default() };
            print::line(reply_of(connect().await?.api().create_key(request).await)?.key);
        }
        KeyAction::Ls { format } => {
            let keys = reply_of(connect().await?.api().list_keys(Empty {}).await)?.keys;
            let to_json = |key: &host::Key| {
                let created = print::timestamp(key.created_unix_ms);
                let usage = key.usage.iter();
                let usage =
                    usage.map(|line| (&line.resource, json!({"used": line.used, "limit": line.limit})));
                json!({"id": key.id, "owner": key.owner, "created": created, "usage": Value::from_iter(usage)})
            };
            match format.json {
                true => print::json(keys.iter().map(to_json).collect::<Value>()),
                false => print::table(
                    ["ID", "OWNER", "CREATED", "USE"],
                    keys.into_iter().map(|key| {
                        [key.id, key.owner, print::age(key.created_unix_ms), summarize(&key.usage)]
                    }),
                ),
            }
        }
        KeyAction::Rm { ids } => {
            return for_each(ids, async |client, id| reply_of(client.api().remove_key(KeyRef { id }).await))
                .await;
        }
    }
    Ok(0)
}

/// Gives each resource that is in use, as in `sandboxes 2/100`.
fn summarize(usage: &[host::ResourceUse]) -> String {
    let describe = |line: &host::ResourceUse| {
        let show = |amount: u64| if line.is_bytes { units::size(amount) } else { amount.to_string() };
        let limit = line.limit.map(|limit| format!("/{}", show(limit))).unwrap_or_default();
        format!("{} {}{limit}", line.resource, show(line.used))
    };
    let parts: Vec<_> = usage.iter().filter(|line| line.used > 0).map(describe).collect();
    if parts.is_empty() { "-".into() } else { parts.join(", ") }
}
