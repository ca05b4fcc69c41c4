//! Notices a guest that has stopped answering, one that has begun again, and one whose clock is wrong.

use std::future::pending;
use std::time::Duration;

use airlock_common::config::Config;
use airlock_common::home::Home;
use tokio::time::{Instant, sleep_until};

use crate::live_vm::LiveVm;

pub const PING_INTERVAL: Duration = Duration::from_secs(10);

pub enum Health {
    Answering,
    WrongClock,
    Hung,
    /// The console says why the guest will never answer again.
    Halted(String),
}

/// Waits for something to act on. `next_ping` outlasts this call, so that frequent requests can't put pings off.
pub async fn next_change(home: &Home, live: Option<&LiveVm>, next_ping: &mut Instant) -> Health {
    let Some(LiveVm { guest, vm, .. }) = live else { return pending().await };
    loop {
        if !guest.is_hung() {
            sleep_until(*next_ping).await;
        }
        let deadline = Config::load(home).unwrap_or_default().limits.hang_after.0;
        let deadline = if vm.has_halted().is_some() { deadline.min(PING_INTERVAL) } else { deadline };
        let has_wrong_clock = guest.ping(deadline).await;
        *next_ping = Instant::now() + PING_INTERVAL;
        match (has_wrong_clock, guest.is_hung()) {
            (Ok(_), true) => return Health::Answering,
            (Ok(true), false) => return Health::WrongClock,
            (Err(_), false) => return vm.has_halted().map_or(Health::Hung, Health::Halted),
            _ => {}
        }
    }
}
