//! The mounts of `RUN --mount`. Each file system is mounted outside the step's root, and bound into it.

use std::ffi::{CStr, CString};
use std::fs::{self, File, Permissions};
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use airlock_protocol::guest::mount::{Cache, Kind, Ownership, Secret};
use airlock_protocol::guest::{Failure, Mount, failure};
use airlock_protocol::{Describe, MOUNT_ENTRY};
use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountFlags, UnmountFlags, mount_bind, mount_remount, unmount};

use super::mount_points::MountPoint;
use super::volumes::Volumes;
use crate::{disk, underlay};

struct Bound {
    /// This finds the mount wherever the step has moved it.
    handle: OwnedFd,
    mount_point: MountPoint,
}

#[derive(Default)]
pub struct Mounts {
    bound: Vec<Bound>,
    caches: Vec<File>,
}

impl Mounts {
    /// `disk` is the root of the step's ext4, which the step can't see.
    pub fn add(mut wanted: Vec<Mount>, volumes: &Volumes, disk: &Path) -> Result<Self, Failure> {
        // A mount comes after the one that it lies in.
        wanted.sort_by(|a, b| Path::new(&a.target).cmp(Path::new(&b.target)));
        let mut mounts = Self::default();
        for (index, Mount { target, kind, .. }) in wanted.iter().enumerate() {
            let stage = disk.join(format!("mount-{index}"));
            let source = match kind.as_ref().ok_or_else(|| Failure::new(failure::Kind::Invalid, "no kind"))? {
                Kind::Bind(volume) => files(&stage, &volumes.device(*volume))
                    .describe(format_args!("opening the files for {target}")),
                Kind::Cache(cache) => mounts
                    .cache(&disk.join(format!("cache-{}", cache.volume)), cache, volumes)
                    .describe(format_args!("opening the cache for {target}, which --no-cache would empty")),
                Kind::Tmpfs(bytes) => {
                    tmpfs(&stage, *bytes).describe(format_args!("making the tmpfs for {target}"))
                }
                Kind::Secret(secret) => {
                    secret_file(&stage, secret).describe(format_args!("writing the secret for {target}"))
                }
            }?;
            mounts.bound.push(bind(&source, target).describe(format_args!("mounting on {target}"))?);
        }
        // This comes last, since a mount point may have to be made inside a read-only mount.
        for (mount, bound) in wanted.iter().zip(&mounts.bound).filter(|(mount, _)| mount.read_only) {
            mount_remount(disk::path(&bound.handle), MountFlags::BIND | MountFlags::RDONLY, "")
                .describe(format_args!("making {} read-only", mount.target))?;
        }
        Ok(mounts)
    }

    /// Takes the mounts out of the root. Their file systems stay mounted as long as the disk does.
    pub fn remove(&mut self) {
        for Bound { handle, mount_point } in self.bound.drain(..).rev() {
            // The step may have unmounted it.
            let _ = unmount(disk::path(&handle), UnmountFlags::DETACH);
            mount_point.remove();
        }
        // ext4 discards freed blocks after a commit, unless that is the unmount's.
        for cache in self.caches.drain(..) {
            let _ = nix::unistd::syncfs(&cache);
        }
    }

    /// A step may mount one cache at several targets, so `stage` may be ready.
    fn cache(&mut self, stage: &Path, cache: &Cache, volumes: &Volumes) -> io::Result<PathBuf> {
        let own = stage.join("own");
        let entry = if cache.seed.is_some() { stage.join("merged") } else { own.clone() }.join(MOUNT_ENTRY);
        if stage.exists() {
            return Ok(entry);
        }
        let device = volumes.device(cache.volume);
        mount(&device, &own, "ext4", MountFlags::NOATIME, disk::STEP_OPTIONS)?;
        disk::limit_prefetch(&device);
        self.caches.push(File::open(&own)?);
        match cache.seed {
            Some(seed) => overlay(stage, &volumes.device(seed), &own)?,
            None if entry.exists() => {}
            None => fs::create_dir(&entry).and_then(|()| set_ownership(&entry, cache.ownership))?,
        }
        Ok(entry)
    }
}

fn mount(source: &Path, target: &Path, fs_type: &str, flags: MountFlags, options: &CStr) -> io::Result<()> {
    fs::create_dir_all(target)?;
    Ok(rustix::mount::mount(source, target, fs_type, flags, options)?)
}

/// Mounts the EROFS on `device` as `stage`/merged, with its changes kept in the folder `changes`.
fn overlay(stage: &Path, device: &Path, changes: &Path) -> io::Result<()> {
    let [lower, upper, work] = [stage.join("lower"), changes.join("upper"), changes.join("work")];
    mount(device, &lower, "erofs", MountFlags::RDONLY, c"")?;
    fs::create_dir_all(&upper).and_then(|()| fs::create_dir_all(&work))?;
    let [lower, upper, work] = [lower.display(), upper.display(), work.display()];
    let options = CString::new(format!("lowerdir={lower},upperdir={upper},workdir={work},redirect_dir=on"))?;
    mount(Path::new("overlay"), &stage.join("merged"), "overlay", MountFlags::NOATIME, &options)
}

fn files(stage: &Path, device: &Path) -> io::Result<PathBuf> {
    overlay(stage, device, stage).map(|()| stage.join("merged").join(MOUNT_ENTRY))
}

fn tmpfs(stage: &Path, bytes: u64) -> io::Result<PathBuf> {
    let options = CString::new(if bytes == 0 { String::new() } else { format!("size={bytes}") })?;
    mount(Path::new("tmpfs"), stage, "tmpfs", MountFlags::NOSUID, &options).map(|()| stage.into())
}

/// The value is only ever in memory.
fn secret_file(stage: &Path, secret: &Secret) -> io::Result<PathBuf> {
    let file = tmpfs(stage, 0)?.join(MOUNT_ENTRY);
    fs::write(&file, &secret.value)?;
    set_ownership(&file, secret.ownership).map(|()| file)
}

fn set_ownership(path: &Path, ownership: Option<Ownership>) -> io::Result<()> {
    let Ownership { mode, uid, gid } = ownership.unwrap_or_default();
    chown(path, Some(uid), Some(gid))?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn bind(source: &Path, target: &str) -> io::Result<Bound> {
    let invalid = |why| io::Error::new(io::ErrorKind::InvalidInput, why);
    let root = Path::new("/");
    let target = underlay::resolve(root, target).filter(|path| !path.as_os_str().is_empty());
    let target = root.join(target.ok_or_else(|| invalid("it leads to /, or through a loop of links"))?);
    let is_dir = source.is_dir();
    let mount_point = MountPoint::create(&target, is_dir)?;
    match (is_dir, target.is_dir()) {
        (true, false) => return Err(invalid("it is a file, and the mount is a folder")),
        (false, true) => return Err(invalid("it is a folder, and the mount is a file")),
        _ => mount_bind(source, &target)?,
    }
    let handle = rustix::fs::open(&target, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    Ok(Bound { handle, mount_point })
}
