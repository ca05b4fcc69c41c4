//! The record in each VM's folder, by which a later supervisor adopts the VM.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::cgroup::Cgroup;
use crate::machine::Machine;
use crate::version::{Backend, VmmVersion};

/// This hard link names the memory file that the VMM tells its changes from.
const BASE_FILE: &str = "base";
/// QEMU's base never changes, so this one names the memory file of its last snapshot.
const LAST_FILE: &str = "last";
/// Firecracker's base does change, so this one names the file that it was restored from.
const MAPPED_FILE: &str = "mapped";

/// This is a stored format, so its field names must not change.
#[derive(Clone, Serialize, Deserialize)]
pub struct VmMetadata {
    pub id: String,
    pub build: VmmVersion,
    pub machine: Machine,
    pub(crate) uid: Option<u32>,
    #[serde(default)]
    pub(crate) cgroup: Cgroup,
    #[serde(skip)]
    pub(crate) folder: PathBuf,
}

impl VmMetadata {
    pub(crate) fn base(&self) -> PathBuf {
        self.folder.join(BASE_FILE)
    }

    /// Returns the file that the VMM has mapped as the guest's memory.
    pub(crate) fn mapped(&self) -> PathBuf {
        self.folder.join(if self.build.backend == Backend::Qemu { BASE_FILE } else { MAPPED_FILE })
    }

    pub(crate) fn last(&self) -> PathBuf {
        self.folder.join(LAST_FILE)
    }
}
