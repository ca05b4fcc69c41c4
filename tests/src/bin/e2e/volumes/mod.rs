//! Volumes, and folders of the host.

mod files;
mod host_folders;
mod lifecycle;
mod snapshots;

use std::path::PathBuf;

use airlock_tests::{Home, Sandbox};

use crate::Test;

pub fn tests() -> Vec<Test> {
    [lifecycle::tests(), files::tests(), host_folders::tests(), snapshots::tests()]
        .into_iter()
        .flatten()
        .collect()
}

/// Makes a sandbox in a new home, with the volume `data` at /data.
fn with_volume(flags: &str) -> Sandbox {
    let home = Home::fresh();
    home.airlock("volume create data").words(flags).ok();
    Sandbox::create_in(&home, "-v data:/data")
}

/// Returns the folder of a home's only volume.
fn volume_folder(home: &Home) -> PathBuf {
    home.path().join("volumes").join(&home.entries("volumes")[0])
}
