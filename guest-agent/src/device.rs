//! Finds virtio devices, which the kernel probes asynchronously, and adds to /dev.

use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

const PROBE_TIMEOUT: Duration = Duration::from_secs(20);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Waits for the device in a sysfs directory whose `attribute` has `value`, and returns its node.
pub fn find_device(dir: &str, attribute: &str, value: &str) -> Result<PathBuf> {
    let start = Instant::now();
    while start.elapsed() < PROBE_TIMEOUT {
        for device in fs::read_dir(dir).into_iter().flatten().flatten() {
            let node = Path::new("/dev").join(device.file_name());
            let matches = fs::read_to_string(device.path().join(attribute)).is_ok_and(|v| v.trim() == value);
            if matches && node.exists() {
                return Ok(node);
            }
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    bail!("no device in {dir} has {attribute} = {value}; does the kernel have the virtio drivers?")
}

/// The kernel has only one /dev, so a link of an earlier build step may be there still.
pub fn add_link(link: &str, target: &str) -> io::Result<()> {
    match symlink(target, link) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        outcome => outcome,
    }
}
