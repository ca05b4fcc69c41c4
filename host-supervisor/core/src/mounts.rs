//! A volume's record, and what a sandbox has mounted.

use std::path::{Path, PathBuf};

use airlock_common::config::Config;
use airlock_common::error::{Result, error};
use airlock_common::home::Home;
use airlock_common::ids::Named;
use airlock_protocol::guest::VolumeMount;
use airlock_volume::{Export, Source};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

const MAX_MOUNTS: usize = 16;
const MAX_PATH_BYTES: usize = 1024;
/// The agent needs these.
const KERNEL_FOLDERS: [&str; 3] = ["/dev", "/proc", "/sys"];

/// It never changes, so a mount can hold a copy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct VolumeRecord {
    pub id: String,
    pub owner: String,
    pub name: String,
    pub created_ms: u64,
    /// This is its size, all of which counts as its owner's storage.
    pub bytes: u64,
    pub location: Location,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Location {
    /// The files are in the home, and only that home has the record.
    Home,
    /// The files are in one node's home, and the cluster has the record.
    Node(String),
    /// The files are on the file system that a cluster's nodes share.
    Shared,
}

impl Named for VolumeRecord {
    fn id(&self) -> &str {
        &self.id
    }

    fn name(&self) -> &str {
        &self.name
    }
}

impl VolumeRecord {
    /// The folder does not exist on a node that lacks the files.
    pub fn folder(&self, home: &Home, config: &Config) -> PathBuf {
        let shared = config.shared_volumes().filter(|_| self.location == Location::Shared);
        shared.map_or_else(|| home.volumes(), PathBuf::from).join(&self.id)
    }

    pub fn source(&self, home: &Home, config: &Config) -> Source {
        Source::Volume { folder: self.folder(home, config), size_bytes: self.bytes }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount<S = Mounted> {
    pub source: S,
    pub path: String,
    pub read_only: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mounted {
    Volume(VolumeRecord),
    /// This is a path on the host, with no link in it.
    Folder(String),
}

/// What a request asks to mount.
pub enum Wanted {
    Volume(String),
    Folder(PathBuf),
}

impl Mount {
    pub fn volume(&self) -> Option<&VolumeRecord> {
        match &self.source {
            Mounted::Volume(volume) => Some(volume),
            Mounted::Folder(_) => None,
        }
    }

    /// The same mount always has the same id, so a restored guest keeps it, with its open files.
    fn id(&self) -> u64 {
        let source = match &self.source {
            Mounted::Volume(volume) => &volume.id,
            Mounted::Folder(folder) => folder,
        };
        let hash = Sha256::digest(format!("{source}\0{}\0{}", self.path, self.read_only));
        u64::from_le_bytes(std::array::from_fn(|at| hash[at]))
    }

    /// The guest doesn't learn a host folder's path.
    pub(crate) fn for_guest(&self) -> VolumeMount {
        VolumeMount {
            id: self.id(),
            path: self.path.clone(),
            name: self.volume().map_or("host", |volume| &volume.name).into(),
            read_only: self.read_only,
            has_owners: self.volume().is_some(),
        }
    }

    pub(crate) fn export(&self, home: &Home, config: &Config) -> Export {
        let source = match &self.source {
            Mounted::Volume(volume) => volume.source(home, config),
            Mounted::Folder(folder) => Source::HostFolder(folder.into()),
        };
        Export { id: self.id(), source, is_read_only: self.read_only }
    }
}

/// Checks the paths in the guest.
pub(crate) fn check_paths<S>(mounts: &[Mount<S>]) -> Result<()> {
    if mounts.len() > MAX_MOUNTS {
        return Err(error!(Invalid, "{} mounts are too many; give up to {MAX_MOUNTS}", mounts.len()));
    }
    for (at, Mount { path, .. }) in mounts.iter().enumerate() {
        let is_plain = |part: &str| !["", ".", ".."].contains(&part) && !part.contains(char::is_control);
        if path.len() > MAX_PATH_BYTES
            || !path.strip_prefix('/').is_some_and(|rest| rest.split('/').all(is_plain))
        {
            return Err(error!(
                Invalid,
                "nothing can be mounted at {path:?}; give an absolute path below /, such as /data, with no '..' and no '/' at its end"
            ));
        }
        let overlaps =
            |other: &&str| Path::new(path).starts_with(other) || Path::new(other).starts_with(path);
        if let Some(other) =
            mounts[..at].iter().map(|mount| &*mount.path).chain(KERNEL_FOLDERS).find(overlaps)
        {
            return Err(error!(
                Invalid,
                "the mount at {path} overlaps the one at {other}; choose another path"
            ));
        }
    }
    Ok(())
}

#[test]
fn a_mount_needs_a_plain_path_of_its_own() {
    let is_allowed = |paths: &[&str]| {
        check_paths(&Vec::from_iter(paths.iter().map(|&path| Mount {
            source: (),
            path: path.into(),
            read_only: false,
        })))
        .is_ok()
    };
    assert!(is_allowed(&["/data", "/data2", "/mnt/a b", "/device"]));
    for paths in [
        &["/"][..],
        &["data"],
        &["/data/"],
        &["/a/../b"],
        &["/a\n"],
        &["/dev/shm"],
        &["/a", "/a"],
        &["/a/b", "/a"],
    ] {
        assert!(!is_allowed(paths), "{paths:?}");
    }
}
