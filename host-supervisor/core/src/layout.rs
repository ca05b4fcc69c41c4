//! The files in a sandbox's folder, and in a snapshot's.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use airlock_common::files;
use airlock_common::home::{Folder, Home};
use airlock_egress::audit::LOG_FILES;

use crate::records::{SandboxRecord, State};

pub(crate) const DISK_FILE: &str = "disk";
/// The table of the synthetic IPs that the guest was given.
pub(crate) const NAMES_FILE: &str = "names";
pub(crate) const JOURNAL_FILE: &str = "journal";

pub fn disk_path(home: &Home, record: &SandboxRecord) -> PathBuf {
    home.entry(Folder::Sandboxes, &record.id).join(&record.disk)
}

pub(crate) fn set_disk_size(disk: &Path, bytes: u64) -> io::Result<()> {
    let disk = File::options().write(true).open(disk)?;
    disk.set_len(bytes)?;
    disk.sync_all()
}

/// A rollback switches to another table of names, as it does to another disk.
pub(crate) fn names_path(home: &Home, record: &SandboxRecord) -> PathBuf {
    disk_path(home, record).with_extension(NAMES_FILE)
}

/// The journal of the guest's changes to its volumes. After a rollback, the guest numbers other changes the same.
pub(crate) fn journal_path(home: &Home, record: &SandboxRecord) -> PathBuf {
    disk_path(home, record).with_extension(JOURNAL_FILE)
}

/// Removes whatever the record does not name from a sandbox's folder.
pub(crate) fn remove_stale_files(home: &Home, record: &SandboxRecord) {
    let memory = match &record.state {
        State::Paused { folder, .. } => folder.as_deref().unwrap_or_default(),
        _ => "",
    };
    for entry in fs::read_dir(home.entry(Folder::Sandboxes, &record.id)).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let is_needed = name == *record.disk
            || name == memory
            || [names_path(home, record), journal_path(home, record)].contains(&entry.path())
            || LOG_FILES.iter().any(|log| name == *log);
        if !is_needed && fs::remove_file(entry.path()).is_err() {
            files::discard(&entry.path());
        }
    }
}
