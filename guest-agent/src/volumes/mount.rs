//! Mounts and unmounts one volume.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use airlock_protocol::guest::VolumeMount;
use airlock_protocol::volume::MAX_READ;
use fuser::{Config, Session, SessionACL};
use nix::mount::{MntFlags, MsFlags, mount, umount2};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use super::client::Client;
use super::filesystem::Filesystem;
use super::queue::Queue;

/// Several reads are then on their way at once.
const READ_AHEAD_KIB: usize = 4 * MAX_READ / 1024;

/// It asks the host nothing, since the host serves the mount only after the wake.
pub fn add(wanted: &VolumeMount, queue: Arc<Queue>, scratch: PathBuf) -> io::Result<()> {
    let VolumeMount { id, path, name, read_only, has_owners } = wanted;
    fs::create_dir_all(path).map_err(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => {
            io::Error::new(io::ErrorKind::NotADirectory, "a file is there; choose another path")
        }
        _ => error,
    })?;
    let device = File::options().read(true).write(true).open("/dev/fuse");
    let device = device
        .map_err(|_| io::Error::other("the template's kernel lacks FUSE; build it with CONFIG_FUSE_FS=y"))?;
    let checks = if *has_owners { ",default_permissions" } else { "" };
    let fd = device.as_raw_fd();
    let options =
        format!("fd={fd},rootmode=40000,user_id=0,group_id=0,allow_other,max_read={MAX_READ}{checks}");
    let mut flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOATIME;
    flags.set(MsFlags::MS_RDONLY, *read_only);
    mount(Some(&**name), &**path, Some("fuse.airlock"), flags, Some(&*options))?;

    let notifier = Arc::<OnceLock<_>>::default();
    let filesystem = Filesystem::new(Client::new(*id, queue, scratch), notifier.clone());
    let serve = || {
        let session = Session::from_fd(filesystem, device.into(), SessionACL::All, Config::default())?;
        notifier.get_or_init(|| session.notifier());
        std::thread::Builder::new().spawn(|| session.run())
    };
    serve().inspect_err(|_| drop(remove(wanted)))?;
    // FUSE's own handshake can only lower this.
    let root = statx(CWD, path, AtFlags::STATX_DONT_SYNC, StatxFlags::empty())?;
    let _ = fs::write(
        format!("/sys/class/bdi/0:{}/read_ahead_kb", root.stx_dev_minor),
        READ_AHEAD_KIB.to_string(),
    );
    Ok(())
}

/// Files that are still open there fail from now on.
pub fn remove(old: &VolumeMount) -> io::Result<()> {
    Ok(umount2(&*old.path, MntFlags::MNT_FORCE | MntFlags::MNT_DETACH)?)
}
