//! Notices a guest that has stopped answering, and one that has begun again.

use std::future::pending;
use std::time::Duration;

use airlock_common::config::Config;
use airlock_common::home::Home;

use crate::live_vm::LiveVm;

const PING_INTERVAL: Duration = Duration::from_secs(10);

pub enum Health {
    Answering,
    Hung,
    /// The console says why the guest will never answer again.
    Halted(String),
}

/// Waits until a guest that answered does not, or a hung one does.
pub async fn next_change(home: &Home, live: Option<&LiveVm>) -> Health {
    let Some(LiveVm { guest, vm, .. }) = live else { return pending().await };
    loop {
        if !guest.is_hung() {
            tokio::time::sleep(PING_INTERVAL).await;
        }
        let deadline = Config::load(home).unwrap_or_default().limits.hang_after.0;
        let deadline = if vm.has_halted().is_some() { deadline.min(PING_INTERVAL) } else { deadline };
        match (guest.ping(deadline).await.is_ok(), guest.is_hung()) {
            (true, true) => return Health::Answering,
            (false, false) => return vm.has_halted().map_or(Health::Hung, Health::Halted),
            _ => {}
        }
    }
}
