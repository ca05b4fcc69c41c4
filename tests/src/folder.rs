use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::{Cmd, work_folder};

/// A folder on the host that is removed when dropped.
pub struct Folder(TempDir);

impl Folder {
    /// A new folder, filled by a shell script.
    #[track_caller]
    pub fn with(script: &str) -> Self {
        let folder = Self(TempDir::new_in(work_folder()).unwrap());
        folder.sh(script);
        folder
    }

    pub fn join(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    /// Makes this the command's working directory.
    pub fn inside(&self, mut cmd: Cmd) -> Cmd {
        cmd.command.current_dir(self.0.path());
        cmd
    }

    /// Asserts that the script succeeds, and returns its stdout.
    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        self.inside(Cmd::new("sh").arg("-c").arg(script)).ok()
    }
}
