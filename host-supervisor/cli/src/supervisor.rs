//! The commands that run, watch, replace and stop the supervisor.

use std::pin::Pin;

use airlock_client::daemon;
use airlock_client::internal::{Connection, reply_of};
use airlock_common::block_store::BlockStore;
use airlock_common::error::{ErrorKind, Result, from_status};
use airlock_common::home::{Folder, Home};
use airlock_protocol::guest::Empty;
use airlock_protocol::host::Event;
use serde_json::json;

use crate::client::{connect, own_binary};
use crate::flags::Format;
use crate::print;

/// The binary passes in the supervisor's entry point, so that this crate needn't depend on it. Its second
/// argument says whether to replace a supervisor that runs.
pub type RunSupervisor = fn(Home, bool) -> Pin<Box<dyn Future<Output = Result<()>>>>;

pub async fn events(format: Format) -> Result<()> {
    let mut events = reply_of(connect().await?.api().events(Empty {}).await)?;
    while let Some(Event { unix_ms, kind, sandbox, owner, detail }) =
        events.message().await.map_err(from_status)?
    {
        let time = print::timestamp(unix_ms);
        let line = if format.json {
            let detail = print::non_empty(&detail);
            json!({"time": time, "kind": kind, "sandbox": sandbox, "owner": owner, "detail": detail})
                .to_string()
        } else {
            format!("{time}  {sandbox}  {kind:12}  {}", detail.lines().next().unwrap_or_default())
        };
        if !print::try_line(line.trim_end()) {
            break;
        }
    }
    Ok(())
}

pub async fn metrics() -> Result<()> {
    print::line(reply_of(connect().await?.api().metrics(Empty {}).await)?.text.trim_end());
    Ok(())
}

pub async fn restart() -> Result<()> {
    let home = Home::from_env()?;
    if !daemon::restart_unit(&home).await? {
        daemon::stop(&home).await?;
    }
    connect().await.map(drop)
}

/// Returns once the supervisor's process has ended.
pub async fn shutdown(home: &Home) -> Result<()> {
    // VMs outlive a supervisor, and only another can pause them. Its unit can't start it, since that would wait for
    // `airlock-pause.service` to stop, which may be what runs this.
    let store = BlockStore(home);
    let is_left_open = !home.ids(Folder::Vms).is_empty() || store.is_in_use() && store.is_mounted();
    if is_left_open && daemon::connect(home).await?.is_none() {
        daemon::start_outside_unit(&own_binary()?, home).await?;
    }
    let Some(stream) = daemon::connect(home).await? else { return Ok(()) };
    let process = daemon::process_of(&stream);
    match reply_of(Connection::over(stream).await?.api().shutdown(Empty {}).await) {
        Err(error) if error.kind() != ErrorKind::Unavailable => return Err(error),
        _ => {}
    }
    if let Some(process) = process {
        let _ = process.readable().await;
    }
    Ok(())
}
