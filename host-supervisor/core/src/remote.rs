//! What a cluster gives the core for keeping things beyond this host. `airlock-cluster` implements it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use airlock_common::error::Result;
use airlock_common::fence::Fence;
use async_trait::async_trait;

use crate::records::{SandboxRecord, Upload};
use crate::store::RecordStore;

/// What makes a supervisor one node of a cluster.
pub struct Remote {
    pub node: String,
    pub records: Arc<dyn RecordStore>,
    pub storage: Arc<dyn RemoteStorage>,
    pub fence: Fence,
}

/// Keeps uploaded files from being collected. It must be held until a record names them.
pub type UploadGuard = Box<dyn Send + Sync>;

pub struct Uploaded {
    pub guard: UploadGuard,
    pub manifest: String,
    pub bytes_sent: u64,
}

/// Holds images and sandboxes' files, where every node can get them.
#[async_trait]
pub trait RemoteStorage: Send + Sync {
    /// Sends an image, unless it is there already.
    async fn upload_image(&self, image: &str) -> Result<UploadGuard>;

    /// Sends what differs from the sandbox's last upload. Each file comes with its name.
    async fn upload(&self, sandbox: &SandboxRecord, files: Vec<(&'static str, PathBuf)>) -> Result<Uploaded>;

    /// The last upload that the cluster's own record of a sandbox names.
    fn last_upload(&self, sandbox: &str) -> Option<Upload>;

    /// Writes a manifest's files into a folder that exists. Only its owner's key opens it.
    async fn download(&self, owner: &str, manifest: &str, folder: &Path) -> Result<()>;

    /// Adds an image to the home, unless it is there already.
    async fn fetch_image(&self, image: &str) -> Result<()>;

    /// Makes a snapshot's folder, unless it is there already.
    async fn fetch_snapshot(&self, owner: &str, manifest: &str, folder: &Path) -> Result<()>;

    /// Deletes what nothing needs, and returns its size.
    async fn collect_garbage(&self) -> Result<u64>;
}
