//! Mounts the root, an overlay of the writable disk on the template's image, and the virtual file systems.

use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::mount::{MntFlags, MsFlags, umount2};
use nix::unistd::{chroot, fchdir};
use rustix::mount::{OpenTreeFlags, open_tree};

use super::{containers, defaults};
use crate::device::find_device;
use crate::environment::EnvironmentFiles;
use crate::files::changes::Layers;
use crate::identity::IdentityFiles;
use crate::process::cgroup;
use crate::trust::TrustFiles;
use crate::underlay::Underlay;
use crate::{disk, helpers};

const LAYERS: &str = "lowerdir=/underlay:/image,upperdir=/disk/upper,workdir=/disk/work,redirect_dir=on";
const NO_SUID_OR_DEV: MsFlags = MsFlags::MS_NOSUID.union(MsFlags::MS_NODEV);
const NO_SUID_DEV_OR_EXEC: MsFlags = NO_SUID_OR_DEV.union(MsFlags::MS_NOEXEC);

pub struct Drives {
    pub image: PathBuf,
    pub disk: PathBuf,
}

impl Drives {
    /// The VMMs number their drives differently, but only the image is read-only.
    pub fn find() -> Result<Self> {
        Ok(Self { image: find_device("/sys/block", "ro", "1")?, disk: find_device("/sys/block", "ro", "0")? })
    }
}

/// The agent keeps these handles from the boot.
pub struct System {
    /// This is the ext4 under the overlay, which can be frozen while the overlay can't.
    pub disk: OwnedFd,
    pub identity: IdentityFiles,
    pub trust: TrustFiles,
    pub environment: EnvironmentFiles,
    pub layers: Layers,
    pub is_build_step: bool,
}

fn mount(
    source: impl AsRef<Path>,
    target: &str,
    fs_type: &str,
    flags: MsFlags,
    options: &CStr,
) -> Result<()> {
    fs::create_dir_all(target).with_context(|| format!("making {target}"))?;
    nix::mount::mount(Some(source.as_ref()), target, Some(fs_type), flags, Some(options))
        .map_err(io::Error::from)
        .with_context(|| format!("mounting {fs_type} on {target}"))
}

/// The disks can't be found until these two are mounted.
pub fn dev_and_sys() -> Result<()> {
    mount("dev", "/dev", "devtmpfs", MsFlags::MS_NOSUID, c"mode=755")?;
    mount("sys", "/sys", "sysfs", NO_SUID_DEV_OR_EXEC, c"")
}

pub fn switch_root(drives: &Drives, is_build_step: bool) -> Result<System> {
    mount(&drives.image, "/image", "erofs", MsFlags::MS_RDONLY, c"")?;
    let options = if is_build_step { disk::STEP_OPTIONS } else { disk::OPTIONS };
    mount(&drives.disk, "/disk", "ext4", MsFlags::MS_NOATIME, options)?;
    if is_build_step {
        disk::limit_prefetch(&drives.disk);
    }
    fs::create_dir_all("/disk/upper")?;
    fs::create_dir_all("/disk/work")?;
    defaults::clear_run(Path::new("/disk/upper"));
    mount("underlay", "/underlay", "tmpfs", NO_SUID_OR_DEV, c"size=16m,mode=755")?;
    let underlay = Underlay { image: Path::new("/image"), layer: Path::new("/underlay") };
    let trust = TrustFiles::create(&underlay);
    // A step may create any of the other files itself, and must find the image as Docker would leave it.
    let mut environment = EnvironmentFiles::default();
    if !is_build_step {
        environment = EnvironmentFiles::create(&underlay);
        defaults::add_files(&underlay);
        containers::add_files(&underlay);
    }
    // A step's layer is read through the overlay, so nothing of it has to be synced.
    let volatile = if is_build_step { ",volatile" } else { "" };
    let layers = CString::new(format!("{LAYERS}{volatile}"))?;
    mount("overlay", "/new-root", "overlay", MsFlags::MS_NOATIME, &layers)?;
    mount("identity", "/identity", "tmpfs", NO_SUID_DEV_OR_EXEC, c"size=4m")?;
    let identity = IdentityFiles::create(Path::new("/identity"), Path::new("/disk"))?;
    let disk = File::open("/disk")?.into();
    let merged = open_tree(
        rustix::fs::CWD,
        "/new-root",
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
    )?;
    let layers =
        Layers { merged, lower: File::open("/image")?.into(), upper: File::open("/disk/upper")?.into() };

    // Without favordynmods, each move into a cgroup waits out an RCU grace period.
    mount("cgroup2", "/cgroup", "cgroup2", NO_SUID_DEV_OR_EXEC, c"favordynmods")?;
    cgroup::enter_namespace(Path::new("/cgroup")).context("making the workload's cgroup")?;

    std::env::set_current_dir("/new-root")?;
    nix::mount::mount(Some("."), "/", None::<&str>, MsFlags::MS_MOVE, None::<&str>)
        .map_err(io::Error::from)
        .context("moving the root")?;
    chroot(".").map_err(io::Error::from)?;
    std::env::set_current_dir("/")?;

    dev_and_sys()?;
    mount("proc", "/proc", "proc", NO_SUID_DEV_OR_EXEC, c"")?;
    let devpts_options = c"gid=5,mode=620,ptmxmode=666";
    mount("devpts", "/dev/pts", "devpts", MsFlags::MS_NOSUID | MsFlags::MS_NOEXEC, devpts_options)?;
    mount("shm", "/dev/shm", "tmpfs", NO_SUID_OR_DEV, c"mode=1777")?;
    mount("cgroup2", cgroup::WORKLOAD, "cgroup2", NO_SUID_DEV_OR_EXEC, c"")?;
    identity.mount_in_etc()?;
    helpers::install().context("installing the agent's helpers")?;
    if !is_build_step {
        containers::mount_storage(&disk::path(&disk)).context("mounting the containers' storage")?;
    }
    Ok(System { disk, identity, trust, environment, layers, is_build_step })
}

/// Undoes [`switch_root`], and goes back to `initramfs`. The workload must have no process left.
pub fn unmount_root(initramfs: &File) -> io::Result<()> {
    umount2("/", MntFlags::MNT_DETACH)?;
    fchdir(initramfs)?;
    chroot(".")?;
    cgroup::remove_workload(Path::new("/cgroup"))?;
    let mounts = ["/cgroup", "/identity", "/underlay", "/image", "/disk"];
    Ok(mounts.into_iter().try_for_each(|path| umount2(path, MntFlags::MNT_DETACH))?)
}
