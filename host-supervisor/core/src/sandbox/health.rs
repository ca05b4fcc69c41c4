//! Notices a guest that has stopped answering, one that has begun again, a wrong clock, and a stall.

use std::future::pending;
use std::time::Duration;

use airlock_common::config::Config;
use airlock_common::home::Home;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until};

use crate::live_vm::LiveVm;

pub const PING_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_WRITES_INTERVAL: Duration = Duration::from_secs(2);

pub enum Health {
    Answering,
    WrongClock,
    Hung,
    /// The console says why the guest will never answer again.
    Halted(String),
    /// The host's disk has filled, or has room again.
    Stalled(bool),
}

/// Waits for something to act on. `next_ping` outlasts this call, so that frequent requests can't put pings off.
pub async fn next_change(
    home: &Home,
    live: Option<&LiveVm>,
    mut is_disk_full: watch::Receiver<bool>,
    is_stalled: bool,
    next_ping: &mut Instant,
) -> Health {
    let Some(live) = live else { return pending().await };
    if is_stalled {
        *next_ping = Instant::now();
    }
    tokio::select! {
        biased;
        true = async { is_disk_full.wait_for(|&is_full| is_full != is_stalled).await.is_ok() } => {
            Health::Stalled(!is_stalled)
        }
        health = ping_until_change(home, live, next_ping), if !is_stalled => health,
        else => pending().await,
    }
}

async fn ping_until_change(
    home: &Home,
    LiveVm { guest, vm, .. }: &LiveVm,
    next_ping: &mut Instant,
) -> Health {
    loop {
        if !guest.is_hung() {
            sleep_until(*next_ping).await;
        }
        let deadline = Config::load(home).unwrap_or_default().limits.hang_after.0;
        let deadline = if vm.has_halted().is_some() { deadline.min(PING_INTERVAL) } else { deadline };
        // The disk may have been full for too short a time for the guard to see it.
        let retry_writes = async {
            loop {
                sleep(RETRY_WRITES_INTERVAL).await;
                vm.retry_writes().await;
            }
        };
        let has_wrong_clock = tokio::select! {
            answer = guest.ping(deadline) => answer,
            never = retry_writes => never,
        };
        *next_ping = Instant::now() + PING_INTERVAL;
        match (has_wrong_clock, guest.is_hung()) {
            (Ok(_), true) => return Health::Answering,
            (Ok(true), false) => return Health::WrongClock,
            (Err(_), false) => return vm.has_halted().map_or(Health::Hung, Health::Halted),
            _ => {}
        }
    }
}
