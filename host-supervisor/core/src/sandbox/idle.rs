//! Notices when a sandbox has been idle for long enough to be paused.

use std::future::pending;
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use super::health::PING_INTERVAL;
use super::view::GuestAccess;

/// Returns once nobody has used the guest for `idle_time`, in which it has used less than `cpu_percent` of a CPU.
/// From then on, a new user queues behind the pause.
pub async fn hide_guest_when_idle(
    access: &watch::Sender<GuestAccess>,
    idle_time: Option<Duration>,
    cpu_percent: Option<u32>,
) {
    let Some(idle_time) = idle_time else { return pending().await };
    let cpu_time = async || {
        let guest = access.borrow().guest.clone().filter(|_| cpu_percent.is_some())?;
        Some(Duration::from_micros(guest.stats(PING_INTERVAL).await.ok()?.cpu_micros))
    };
    let mut changes = access.subscribe();
    loop {
        let _ = changes.wait_for(|access| access.users == 0).await;
        let began = Instant::now();
        let cpu_before = cpu_time().await;
        if timeout(idle_time, changes.changed()).await.is_ok() {
            continue;
        }
        let used = cpu_time().await.zip(cpu_before).map(|(after, before)| after.saturating_sub(before));
        let is_busy =
            used.zip(cpu_percent).is_some_and(|(used, percent)| used >= began.elapsed() * percent / 100);
        let is_unused = |access: &mut GuestAccess| access.users == 0 && access.guest.take().is_some();
        if !is_busy && matches!(changes.has_changed(), Ok(false)) && access.send_if_modified(is_unused) {
            return;
        }
    }
}
