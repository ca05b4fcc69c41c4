//! Makes, mounts and unmounts the store.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use rustix::fs::statvfs;
use rustix::process::{getegid, geteuid};

use super::fstab;
use super::migrate::{self, NAME};
use super::tools::{run, tool};
use crate::config::Config;
use crate::error::{Context, Result, error};
use crate::home::{Folder, Home};
use crate::units::{self, GIB, MIB};
use crate::{crash, files, space};

/// A copy of a home has the same UUID, which XFS would refuse to mount twice.
const MOUNT_OPTIONS: &str = "loop,discard,noatime,nosuid,nouuid";
/// The reverse map, which newer versions add by default, would slow each clone.
const MKFS_ARGUMENTS: &str = "-q -m reflink=1,rmapbt=0 -l size=64m -s size=4096";
/// The journal and a little more. The files' own room is checked apart.
const ROOM_TO_CREATE: u64 = 128 * MIB;
const MIN_BYTES: u64 = GIB;
/// A file on ext4 must be under 16 TiB.
const MAX_BYTES: u64 = 16_000 * GIB;

pub struct BlockStore<'a>(pub &'a Home);

impl BlockStore<'_> {
    pub fn image(&self) -> PathBuf {
        self.0.path().join(NAME).with_extension("img")
    }

    pub fn root(&self) -> PathBuf {
        self.0.path().join(NAME)
    }

    pub fn is_in_use(&self) -> bool {
        migrate::is_linked(self.0, Folder::Scratch)
    }

    pub fn is_mounted(&self) -> bool {
        let device = |path: PathBuf| fs::metadata(path).map(|folder| folder.dev()).ok();
        device(self.root()) != device(self.root().join("..")) && self.root().exists()
    }

    /// Readies the store for a supervisor that holds the home's lock, if the home has one or should get one.
    pub fn open(&self, has_running_vms: impl FnOnce() -> bool) -> Result<()> {
        if self.is_in_use() {
            self.mount()?;
        } else if !self.start_using(has_running_vms) {
            return Ok(());
        }
        space::register_store(&self.root(), &self.image()).context("opening the block store")?;
        migrate::move_in(self.0, &self.root()).context("moving the home's files into the block store")
    }

    /// Mounts a store that is not yet in use, and first makes it if it is wanted. Returns whether it is mounted.
    fn start_using(&self, has_running_vms: impl FnOnce() -> bool) -> bool {
        let is_new = !self.image().exists();
        if is_new && !self.is_wanted() || has_running_vms() {
            return false;
        }
        let created = if is_new { self.create() } else { Ok(()) };
        let Err(error) = created.and_then(|()| self.mount()) else { return true };
        tracing::warn!("going on without a block store: {error}");
        // An image that is not this supervisor's may be waiting for a password to `sudo`.
        if is_new {
            self.remove_unused();
        }
        false
    }

    /// Says whether the home is new, and gets a store unasked.
    pub fn is_wanted(&self) -> bool {
        geteuid().is_root()
            && !self.0.database().exists()
            && self.0.ids(Folder::Images).is_empty()
            && Config::load(self.0).is_ok_and(|config| config.storage.auto_init)
            && files::has_reflinks(self.0.path()).is_ok_and(|has_them| !has_them)
    }

    /// Makes the image and its mount point, unless they are there. For a user who isn't root, it runs `sudo`.
    pub fn create(&self) -> Result<()> {
        if !self.image().exists() && !self.is_in_use() {
            migrate::check(self.0, ROOM_TO_CREATE)?;
            self.format().context("making the block store")?;
            crash::point("storage.created");
        }
        if geteuid().is_root() {
            fs::create_dir_all(self.root()).context("making the block store's mount point")
        } else {
            fstab::allow_mount(&self.image(), &self.root(), MOUNT_OPTIONS)
        }
    }

    fn format(&self) -> io::Result<()> {
        let scratch = self.0.scratch().map_err(io::Error::other)?;
        let image = scratch.path().join("image");
        let prototype = scratch.path().join("prototype");
        File::create_new(&image)?.set_len(self.wanted_len()?)?;
        // This gives the root folder to the user, who can't change its owner later.
        fs::write(
            &prototype,
            format!("none\n0 0\nd--700 {} {}\n$\n", geteuid().as_raw(), getegid().as_raw()),
        )?;
        let mut mkfs = tool("mkfs.xfs");
        run(mkfs.current_dir(scratch.path()).args(MKFS_ARGUMENTS.split(' ')).args([
            "-p",
            "prototype",
            "image",
        ]))?;
        files::sync(&image)?;
        // Unlike a rename, a link can't replace an image that another process has made meanwhile.
        fs::hard_link(image, self.image())?;
        files::sync(self.0.path())
    }

    /// The image is sparse, so it can be as large as the file system that holds it.
    fn wanted_len(&self) -> io::Result<u64> {
        let outer = statvfs(self.0.path())?;
        Ok(outer.f_blocks.saturating_mul(outer.f_frsize).clamp(MIN_BYTES, MAX_BYTES) / MIB * MIB)
    }

    pub fn mount(&self) -> Result<()> {
        let image = self.image();
        if self.is_mounted() {
            return Ok(());
        }
        if !image.exists() {
            let path = image.display();
            return Err(error!(Refused, "{path} is missing, and holds this home's sandboxes; put it back"));
        }
        let mounted = if geteuid().is_root() { self.mount_as_root() } else { self.mount_as_user() };
        match mounted {
            Err(cause) if !self.is_mounted() => Err(error!(
                Refused,
                "{} can't be mounted: {cause}; it needs loop devices and XFS, and if the home has moved, `airlock storage init`",
                image.display()
            )),
            _ => Ok(()),
        }
    }

    fn mount_as_user(&self) -> io::Result<()> {
        self.lengthen()?;
        run(tool("mount").arg(fs::canonicalize(self.root())?)).map(drop)
    }

    fn mount_as_root(&self) -> io::Result<()> {
        let len = self.lengthen()?;
        fs::create_dir_all(self.root())?;
        run(tool("mount").args(["-t", "xfs", "-o", MOUNT_OPTIONS]).arg(self.image()).arg(self.root()))?;
        // The store works without either of these. Direct I/O keeps its pages from being cached twice.
        let find_device = || run(tool("losetup").args(["-nO", "NAME", "-j"]).arg(self.image()));
        log_failure(find_device().and_then(|device| run(tool("losetup").args(["--direct-io=on", &device]))));
        let inner = statvfs(self.root())?;
        if inner.f_blocks * inner.f_frsize + 256 * MIB < len {
            log_failure(run(tool("xfs_growfs").arg(self.root())));
        }
        Ok(())
    }

    /// Follows a file system that has grown, or a move to a larger one. Returns the image's length.
    fn lengthen(&self) -> io::Result<u64> {
        let image = File::options().write(true).open(self.image())?;
        let len = image.metadata()?.len();
        let wanted = self.wanted_len()?;
        if wanted < len + GIB {
            return Ok(len);
        }
        tracing::info!("the block store grows to {}", units::size(wanted));
        image.set_len(wanted).map(|()| wanted)
    }

    /// Unmounts the store unless VMs use it. The loop device goes with the last open file.
    pub fn close(&self) {
        if self.image().exists() && (!self.is_in_use() || self.0.ids(Folder::Vms).is_empty()) {
            self.unmount();
        }
    }

    fn unmount(&self) {
        if self.is_mounted() {
            log_failure(
                fs::canonicalize(self.root()).and_then(|root| run(tool("umount").arg("-l").arg(root))),
            );
        }
        // A mount namespace that was made meanwhile has a copy of the mount, which goes only with its mount point.
        let _ = fs::remove_dir(self.root());
    }

    /// Undoes [`Self::create`], unless files have begun to move in.
    pub fn remove_unused(&self) {
        if !self.is_in_use() {
            self.unmount();
            let _ = fs::remove_file(self.image());
            let _ = fs::remove_file(self.root());
        }
    }

    /// Gives freed blocks back to the host now. Otherwise that waits for the journal's next commit.
    pub fn trim(&self) {
        if self.is_in_use() {
            let _ = File::open(self.root()).map(rustix::fs::syncfs);
            if geteuid().is_root() {
                log_failure(run(tool("fstrim").arg(self.root())));
            }
        }
    }
}

fn log_failure(outcome: io::Result<String>) {
    if let Err(error) = outcome {
        tracing::warn!("the block store: {error}");
    }
}
