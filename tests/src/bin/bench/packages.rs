//! Debian's packages, for the peers that run in a guest.

use std::path::PathBuf;

use airlock_tests::{Cmd, Folder, work_folder};

/// Returns an archive of these packages and all that they need. It is kept from run to run.
pub fn extracted(name: &str, packages: &str) -> PathBuf {
    let archive = work_folder().join(name);
    if !archive.exists() {
        let folder = Folder::with("");
        folder
            .inside(
                Cmd::new("mmdebstrap")
                    .words(&format!("--quiet --variant=extract --include={packages} trixie {name}")),
            )
            .ok();
        std::fs::rename(folder.join(name), &archive).unwrap();
    }
    archive
}
