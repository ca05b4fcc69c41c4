//! Where everything lives under `AIRLOCK_HOME`.

use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use tempfile::TempDir;

use crate::error::{Context, Result, error};

const LOCK: &str = "supervisor.lock";
/// The Debian package makes this.
const SYSTEM_HOME: &str = "/var/lib/airlock";

/// The folders of a home. Each entry of one is named by an id.
#[derive(Clone, Copy)]
pub enum Folder {
    /// Kernels and read-only root images.
    Images,
    /// Snapshots of freshly booted templates: a cache.
    Boots,
    /// Each owner's pulled or built layers.
    Cache,
    Sandboxes,
    Snapshots,
    /// The disks of the pool's VMs.
    Spares,
    /// What a running VMM needs.
    Vms,
    /// Firecracker binaries, kept for the snapshots that they made.
    Vmms,
    /// Unfinished work. A rename moves it out, so nothing elsewhere is ever half made.
    Scratch,
}

impl Folder {
    pub const ALL: [Self; 9] = [
        Self::Images,
        Self::Boots,
        Self::Cache,
        Self::Sandboxes,
        Self::Snapshots,
        Self::Spares,
        Self::Vms,
        Self::Vmms,
        Self::Scratch,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Images => "images",
            Self::Boots => "boots",
            Self::Cache => "cache",
            Self::Sandboxes => "sandboxes",
            Self::Snapshots => "snapshots",
            Self::Spares => "spares",
            Self::Vms => "vms",
            Self::Vmms => "vmms",
            Self::Scratch => "scratch",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Home(PathBuf);

impl Home {
    pub fn at(path: &Path) -> Result<Self> {
        std::path::absolute(path).map(Self).context("finding AIRLOCK_HOME")
    }

    pub fn from_env() -> Result<Self> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let data = variable("XDG_DATA_HOME").or_else(|| Some(std::env::home_dir()?.join(".local/share")));
        let own = data.map(|data| data.join("airlock"));
        let has_none = rustix::process::geteuid().is_root() && !own.as_deref().is_some_and(Path::exists);
        let system = Some(PathBuf::from(SYSTEM_HOME)).filter(|system| has_none && system.exists());
        let path = variable("AIRLOCK_HOME").or(system).or(own);
        Self::at(&path.ok_or_else(|| error!(Invalid, "there is no home folder; set AIRLOCK_HOME"))?)
    }

    /// Makes the home if need be, and opens the file that its one supervisor locks.
    pub fn prepare(&self) -> Result<File> {
        let path = self.0.display();
        let making = format!("preparing AIRLOCK_HOME, {path}");
        DirBuilder::new().recursive(true).mode(0o700).create(&self.0).context(&making)?;
        let metadata = fs::metadata(&self.0).context(&making)?;
        if metadata.uid() != rustix::process::geteuid().as_raw() || metadata.mode() & 0o1000 != 0 {
            return Err(error!(
                PermissionDenied,
                "{path} is shared or another user's; set AIRLOCK_HOME to a folder of your own"
            ));
        }
        // The supervisor empties these of what it doesn't know, so they must be its own.
        let taken = Folder::ALL.iter().find(|f| !matches!(f, Folder::Images) && self.folder(**f).exists());
        if let Some(folder) = taken.filter(|_| !self.0.join(LOCK).exists()) {
            let name = folder.name();
            return Err(error!(
                Refused,
                "{path} has a {name} folder that is not Airlock's; set AIRLOCK_HOME to a new folder"
            ));
        }
        fs::set_permissions(&self.0, Permissions::from_mode(0o700)).context(&making)?;
        let lock = File::options().append(true).create(true).open(self.0.join(LOCK)).context(&making)?;
        // A link leads into the block store, which may not be mounted yet.
        for folder in Folder::ALL.map(|folder| self.folder(folder)).iter().filter(|path| !path.is_symlink()) {
            fs::create_dir_all(folder).context(&making)?;
        }
        Ok(lock)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn socket(&self) -> PathBuf {
        self.0.join("airlock.sock")
    }

    pub fn database(&self) -> PathBuf {
        self.0.join("airlock.db")
    }

    /// This is no [`Folder`], since it stays out of the block store, and is made by its first volume.
    pub fn volumes(&self) -> PathBuf {
        self.0.join("volumes")
    }

    /// Returns the bytes that sandboxes and snapshots can still take.
    pub fn free_space(&self) -> std::io::Result<u64> {
        crate::space::available(&File::open(self.folder(Folder::Sandboxes))?)
    }

    pub fn folder(&self, folder: Folder) -> PathBuf {
        self.0.join(folder.name())
    }

    pub fn entry(&self, folder: Folder, id: &str) -> PathBuf {
        self.folder(folder).join(id)
    }

    pub fn ids(&self, folder: Folder) -> Vec<String> {
        let entries = fs::read_dir(self.folder(folder)).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().into_string().ok()).collect()
    }

    /// A folder that is removed when dropped, or at the supervisor's next start.
    pub fn scratch(&self) -> Result<TempDir> {
        TempDir::new_in(self.folder(Folder::Scratch)).context("making a scratch folder")
    }
}
