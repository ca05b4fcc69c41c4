//! What the flags of a `RUN` ask of the host.

use std::path::Path;
use std::sync::Arc;

use tempfile::{NamedTempFile, TempPath};

use crate::Error;
use crate::budget::Budget;
use crate::error::At;
use crate::root::Root;
use crate::tree::{Files, NodeId};

/// The flags of one `RUN`, with their variables expanded and their defaults filled in.
#[derive(Default)]
pub struct RunOptions {
    pub mounts: Vec<Mount>,
    pub secrets: Vec<SecretMount>,
    pub no_network: bool,
}

impl RunOptions {
    pub fn is_empty(&self) -> bool {
        self.mounts.is_empty() && self.secrets.is_empty() && !self.no_network
    }
}

pub struct Mount {
    /// The path is absolute, and is not `/`.
    pub target: String,
    pub read_only: bool,
    pub kind: MountKind,
}

pub enum MountKind {
    /// What the step writes here is discarded.
    Bind(MountFiles),
    Cache(CacheMount),
    /// Zero leaves the size to the kernel.
    Tmpfs {
        bytes: u64,
    },
}

/// Mounts are of the same cache if they agree in all but `locked`.
pub struct CacheMount {
    pub id: String,
    /// The step waits for other steps that have locked this cache. Each step works on a copy of its own, so
    /// `shared` and `private` are the same.
    pub locked: bool,
    /// These three are the folder's, unless it has a seed.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    /// A new cache starts with these files. The text must change whenever they do.
    pub seed: Option<(String, MountFiles)>,
}

/// The host has the value, so the builder never sees it.
pub struct SecretMount {
    pub id: String,
    pub required: bool,
    /// The absolute path of the file, if it is to be one.
    pub target: Option<String>,
    /// The name of the variable, if it is to be one.
    pub env: Option<String>,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
}

/// A temporary EROFS image that holds one file or folder, as [`airlock_protocol::MOUNT_ENTRY`].
pub struct MountFiles(TempPath);

impl MountFiles {
    /// Packs the node `source` of `files`, with all that is under it.
    pub(crate) fn pack(
        files: &dyn Files,
        source: NodeId,
        scratch: &Path,
        budget: Option<Arc<dyn Budget>>,
    ) -> Result<Self, Error> {
        let path = NamedTempFile::new_in(scratch).at(scratch)?.into_temp_path();
        let mut root = Root::create(&path)?.within(budget);
        root.graft(airlock_protocol::MOUNT_ENTRY.as_bytes(), files, source)?;
        root.seal()?;
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }
}
