//! The commands that set up the block store and show its use, and the advice to set it up.

use std::fs::File;

use airlock_client::internal::reply_of;
use airlock_common::block_store::BlockStore;
use airlock_common::error::{Context, Result, error};
use airlock_common::files;
use airlock_common::home::{Folder, Home};
use airlock_common::units::{self, MIB};
use airlock_protocol::guest::Empty;
use clap::Subcommand;
use serde_json::json;

use crate::client::connect;
use crate::flags::Format;
use crate::{print, supervisor};

pub const ADVICE: &str = "`airlock storage init` makes them share it";
const COSTLY_BYTES: u64 = 256 * MIB;
/// This file in the home says that the advice has been given.
const ADVISED_FILE: &str = "storage-advised";

#[derive(Subcommand)]
pub enum StorageAction {
    /// Move this home into a block store, where copies share their blocks. It first does what shutdown does
    Init,
    /// Show what the home takes of the disk, and what sharing saves
    Status {
        #[command(flatten)]
        format: Format,
    },
}

pub async fn manage(action: StorageAction) -> Result<()> {
    match action {
        StorageAction::Init => init(&Home::from_env()?).await,
        StorageAction::Status { format } => status(format).await,
    }
}

async fn init(home: &Home) -> Result<()> {
    home.prepare()?;
    let store = BlockStore(home);
    if !store.is_in_use() && files::has_reflinks(home.path()).context("examining AIRLOCK_HOME")? {
        print::note("this home's file system shares blocks already, so it needs no store");
        return status(Format { json: false }).await;
    }
    if !store.is_in_use() && !rustix::process::geteuid().is_root() {
        print::note("sudo adds a line to /etc/fstab, which lets you mount the store");
    }
    // All that can be refused comes before any sandbox is disturbed.
    store.create().and_then(|()| store.mount()).inspect_err(|_| store.remove_unused())?;
    if !store.is_in_use() {
        print::note("pausing sandboxes, and moving the home's files into the store");
        supervisor::shutdown(home).await?;
    }
    connect().await?;
    if !store.is_in_use() {
        return Err(error!(
            Refused,
            "the supervisor did not take up the store, and supervisor.log may say why; run this again while no client is active"
        ));
    }
    status(Format { json: false }).await
}

async fn status(format: Format) -> Result<()> {
    let usage = reply_of(connect().await?.api().storage_status(Empty {}).await)?;
    let details = json!({
        "kind": usage.kind,
        "real_bytes": usage.real_bytes,
        "apparent_bytes": usage.apparent_bytes,
        "shared_bytes": usage.shared_bytes,
        "free_bytes": usage.free_bytes,
    });
    print::details(details, format);
    if usage.kind == "copies" && !format.json {
        print::note(format_args!("each checkpoint and fork copies its disk; {ADVICE}"));
    }
    Ok(())
}

/// Names the mend at a home's first large copy.
pub fn advise_after_copy(bytes: u64) {
    let Ok(home) = Home::from_env() else { return };
    if bytes >= COSTLY_BYTES
        && files::has_reflinks(&home.folder(Folder::Scratch)).is_ok_and(|has_them| !has_them)
        && File::create_new(home.path().join(ADVISED_FILE)).is_ok()
    {
        let size = units::size(bytes);
        print::note(format_args!("that copied {size}, as each checkpoint and fork here will; {ADVICE}"));
    }
}
