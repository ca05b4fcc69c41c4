//! Gives the caches of a resting guest back to the host.

use std::fs;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use crate::heap;

/// The kernel reports free blocks of this order to the VMM, and by default only those of 2 MiB.
const ORDER_FILE: &str = "/sys/module/page_reporting/parameters/page_reporting_order";
/// Each block can cost Firecracker a mapping of its own, so single pages would be too many.
const RESTING_ORDER: &str = "4";
/// The kernel reports a sixteenth of its free blocks every two seconds.
const REPORTING_TIME: Duration = Duration::from_secs(40);

/// Returns at once. A busy guest would fault on every small block that it had freed, so the low order doesn't stay.
pub fn start(disk: OwnedFd) {
    static IS_RUNNING: AtomicBool = AtomicBool::new(false);
    if IS_RUNNING.swap(true, Relaxed) {
        return;
    }
    tokio::task::spawn_blocking(move || {
        let _ = nix::unistd::syncfs(disk);
        // A user's own kernel may lack either file.
        let order = fs::read(ORDER_FILE);
        let _ = fs::write(ORDER_FILE, RESTING_ORDER);
        heap::trim();
        let _ = fs::write("/proc/sys/vm/drop_caches", "3");
        std::thread::sleep(REPORTING_TIME);
        let _ = order.map(|order| fs::write(ORDER_FILE, order));
        IS_RUNNING.store(false, Relaxed);
    });
}
