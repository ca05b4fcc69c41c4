//! The record in each VM's folder, by which a later supervisor adopts the VM.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::cgroup::Cgroup;
use crate::machine::Machine;
use crate::version::VmmVersion;

/// This hard link names the memory file that the VM's next diff is taken against.
const BASE_FILE: &str = "base";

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
}
