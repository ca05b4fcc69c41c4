//! Notices a guest that has stopped answering, one that has begun again, a wrong clock, and a stall.

use std::future::pending;
use std::time::Duration;

use airlock_common::config::Config;
use airlock_common::error::Result;
use airlock_common::home::Home;
use airlock_common::procfs;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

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

/// The pings of one sandbox. Their times and the one under way outlast each wait, so that frequent requests can
/// neither put a ping off nor start its deadline again.
pub struct Pings {
    next_ping: Instant,
    next_retry: Instant,
    /// This holds one at most.
    under_way: JoinSet<Result<bool>>,
}

impl Pings {
    pub fn new() -> Self {
        Self {
            next_ping: Instant::now() + PING_INTERVAL,
            next_retry: Instant::now(),
            under_way: JoinSet::new(),
        }
    }

    /// This comes before the VM is stopped or replaced, which is not to be held against the agent.
    pub async fn cancel(&mut self) {
        self.under_way.shutdown().await;
    }

    /// Waits for something to act on.
    pub async fn next_change(
        &mut self,
        home: &Home,
        live: Option<&LiveVm>,
        mut is_disk_full: watch::Receiver<bool>,
        is_stalled: bool,
    ) -> Health {
        if live.is_none() || is_stalled {
            self.cancel().await;
        }
        let Some(live) = live else { return pending().await };
        if is_stalled {
            self.next_ping = Instant::now();
        }
        tokio::select! {
            biased;
            true = async { is_disk_full.wait_for(|&is_full| is_full != is_stalled).await.is_ok() } => {
                Health::Stalled(!is_stalled)
            }
            health = self.ping_until_change(home, live), if !is_stalled => health,
            else => pending().await,
        }
    }

    async fn ping_until_change(&mut self, home: &Home, LiveVm { guest, vm, .. }: &LiveVm) -> Health {
        loop {
            if self.under_way.is_empty() {
                if !guest.is_hung() {
                    sleep_until(self.next_ping).await;
                }
                let limits = Config::load(home).unwrap_or_default().limits;
                let deadline = limits.hang_after.0;
                let deadline = if vm.has_halted().is_some() { deadline.min(PING_INTERVAL) } else { deadline };
                let guest = guest.clone();
                let pid = vm.pid();
                self.under_way.spawn(async move {
                    let (has_wrong_clock, cpu_time) = guest.ping(deadline).await?;
                    let held_bytes = procfs::private_memory(pid).unwrap_or(0);
                    guest.reclaim_if_rested(cpu_time, held_bytes, limits.reclaim_after.0).await;
                    Ok(has_wrong_clock)
                });
                self.next_retry = Instant::now() + RETRY_WRITES_INTERVAL;
            }
            // The disk may have been full for too short a time for the guard to see it.
            let retry_writes = async {
                loop {
                    sleep_until(self.next_retry).await;
                    self.next_retry = Instant::now() + RETRY_WRITES_INTERVAL;
                    vm.retry_writes().await;
                }
            };
            let has_wrong_clock = tokio::select! {
                answer = self.under_way.join_next() => answer,
                never = retry_writes => never,
            };
            self.next_ping = Instant::now() + PING_INTERVAL;
            match (has_wrong_clock.and_then(|joined| joined.ok()?.ok()), guest.is_hung()) {
                (Some(_), true) => return Health::Answering,
                (Some(true), false) => return Health::WrongClock,
                (None, false) => return vm.has_halted().map_or(Health::Hung, Health::Halted),
                _ => {}
            }
        }
    }
}
