//! Serves a guest's mounts, over one job after another.

use std::sync::Arc;
use std::time::Duration;

use airlock_common::config::Config;
use airlock_common::error::{Context, Error};
use airlock_common::fence::Fence;
use airlock_common::home::Home;
use airlock_common::job::open_request;
use airlock_protocol::MAX_WINDOW;
use airlock_protocol::guest::{Empty, Open, work};
use airlock_volume::{Rates, Server};
use tokio::task::JoinSet;

use crate::guest::Guest;
use crate::layout::journal_path;
use crate::records::SandboxRecord;

const RETRY_INTERVAL: Duration = Duration::from_secs(1);

/// To drop this stops the serving. The guest's requests then wait for the next.
#[derive(Default)]
pub struct VolumeLink {
    _task: JoinSet<()>,
}

impl VolumeLink {
    pub fn start(guest: &Arc<Guest>, home: &Home, record: &SandboxRecord, fence: Option<&Fence>) -> Self {
        let mut task = JoinSet::new();
        if !record.setup.mounts.is_empty() {
            task.spawn(serve(
                guest.clone(),
                home.clone(),
                record.clone(),
                fence.cloned().unwrap_or_default(),
            ));
        }
        Self { _task: task }
    }
}

async fn serve(guest: Arc<Guest>, home: Home, record: SandboxRecord, fence: Fence) {
    let start = || {
        let config = Config::load(&home)?;
        let exports = record.setup.mounts.iter().map(|mount| mount.export(&home, &config)).collect();
        let rates =
            Rates { bytes: config.limits.disk_rate.0, requests: config.limits.disk_operations.into() };
        Server::start(exports, journal_path(&home, &record), rates, fence.clone())
            .context("starting a thread")
    };
    let mut has_warned = false;
    let mut wait_after = |error: Error| {
        let is_first = !std::mem::replace(&mut has_warned, true);
        let sandbox = record.id.clone();
        async move {
            // A sandbox that is being removed or paused ends this task meanwhile, and so logs nothing.
            tokio::time::sleep(RETRY_INTERVAL).await;
            if is_first {
                tracing::warn!(sandbox, "its volumes wait: {error}");
            }
        }
    };
    let mut server = loop {
        match start() {
            Ok(server) => break server,
            Err(error) => wait_after(error).await,
        }
    };
    loop {
        // The agent acknowledges replies by this window, so a narrower one would stall.
        let open = Open { window: MAX_WINDOW as u32, ..open_request(work::Kind::Volumes(Empty {})) };
        let serving = async { server.serve(guest.open(open).await?).await };
        wait_after(serving.await.err().unwrap_or_else(airlock_common::error::unexpected)).await;
    }
}
