//! Readies the guest for Docker and Podman, which may be installed at any time.

use std::fs;
use std::io;
use std::path::Path;

use nix::mount::{MsFlags, mount};

use crate::helpers::{CRUN, RUNC};
use crate::underlay::Underlay;

/// Layers are kept in these folders. They must be on the disk itself, since overlayfs can't write to an overlay.
const STORAGE: [(&str, &str); 3] = [
    ("containerd", "/var/lib/containerd"),
    ("docker", "/var/lib/docker"),
    ("podman", "/var/lib/containers/storage"),
];

/// Docker finds its runtime on PATH, and Podman in its config.
pub fn add_files(underlay: &Underlay) {
    underlay.add_missing_link("/usr/local/sbin/runc", RUNC);
    let runtimes = format!("[engine.runtimes]\ncrun = [\"{CRUN}\"]\nrunc = [\"{RUNC}\"]\n");
    underlay.add_file("/etc/containers/containers.conf.d/00-airlock.conf", 0o644, runtimes.as_bytes());
    for (_, path) in STORAGE {
        underlay.add_missing_dir(path, 0o711);
    }
}

/// A folder that has files of its own is left as it is, and so is one that a full disk has no room for.
pub fn mount_storage(disk: &Path) -> io::Result<()> {
    for (name, target) in STORAGE {
        let source = disk.join(name);
        let is_empty = fs::read_dir(target).is_ok_and(|mut entries| entries.next().is_none());
        if is_empty && fs::create_dir_all(&source).is_ok() {
            mount(Some(&source), target, None::<&str>, MsFlags::MS_BIND, None::<&str>)?;
        }
    }
    Ok(())
}
