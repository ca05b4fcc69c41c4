//! Sets up what programs expect of a booted Linux or of a container, and otherwise get from systemd, udev or Docker.
//!
//! A user's own kernel may lack any device, sysctl or file system here, so those are set up where they can be.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nix::mount::{MsFlags, mount};
use nix::sys::resource::{RLIM_INFINITY, Resource, setrlimit};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};

use crate::device;
use crate::underlay::Underlay;

const OPEN_FILES_SOFT_LIMIT: u64 = 1 << 16;
const OPEN_FILES_HARD_LIMIT: u64 = 1 << 20;
const MISC_MAJOR: u64 = 10;

/// Opening one of these loads its module. Each has its minor number and its mode.
const DEVICES: [(&str, u64, u32); 9] = [
    ("/dev/autofs", 235, 0o644),
    ("/dev/btrfs-control", 234, 0o660),
    ("/dev/cuse", 203, 0o600),
    ("/dev/fuse", 229, 0o666),
    ("/dev/loop-control", 237, 0o660),
    ("/dev/mapper/control", 236, 0o600),
    ("/dev/net/tun", 200, 0o666),
    ("/dev/uhid", 239, 0o600),
    ("/dev/vhost-net", 238, 0o660),
];

const DEVICE_LINKS: [(&str, &str); 6] = [
    ("/dev/core", "/proc/kcore"),
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/rtc", "rtc0"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];

/// securityfs is left out, since Docker and Podman take it as a promise of AppArmor's tools.
const FILE_SYSTEMS: [(&str, &str); 6] = [
    ("mqueue", "/dev/mqueue"),
    ("hugetlbfs", "/dev/hugepages"),
    ("bpf", "/sys/fs/bpf"),
    ("fusectl", "/sys/fs/fuse/connections"),
    ("debugfs", "/sys/kernel/debug"),
    ("tracefs", "/sys/kernel/tracing"),
];

const SYSCTLS: [(&str, &str); 11] = [
    ("fs/file-max", "9223372036854775807"),
    ("fs/inotify/max_user_instances", "8192"),
    ("fs/inotify/max_user_watches", "1048576"),
    ("kernel/core_uses_pid", "1"),
    ("kernel/modprobe", crate::helpers::MODPROBE),
    ("kernel/pid_max", "4194304"),
    ("net/ipv4/conf/default/promote_secondaries", "1"),
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
    ("net/unix/max_dgram_qlen", "512"),
    ("vm/max_map_count", "1048576"),
];

pub fn add_files(underlay: &Underlay) {
    for (path, mode) in [("/run", 0o755), ("/run/lock", 0o1777), ("/tmp", 0o1777), ("/var/tmp", 0o1777)] {
        underlay.add_missing_dir(path, mode);
    }
    underlay.add_missing_link("/etc/mtab", "/proc/self/mounts");
    underlay.add_missing_link("/var/run", "/run");
}

/// Leaves /run as the image has it. A tmpfs would hide the folders that a Dockerfile has made there.
pub fn clear_run(upper: &Path) {
    let is_dir = |path: &&Path| {
        path.ancestors().all(|part| upper.join(part).symlink_metadata().is_ok_and(|part| part.is_dir()))
    };
    for path in ["run", "var/run"].map(Path::new).into_iter().filter(is_dir) {
        // An immutable file there must not keep the guest from booting.
        let _ = fs::remove_dir_all(upper.join(path));
    }
}

pub fn apply() -> io::Result<()> {
    setrlimit(Resource::RLIMIT_NOFILE, OPEN_FILES_SOFT_LIMIT, OPEN_FILES_HARD_LIMIT)?;
    // The workload's cgroup bounds its processes.
    setrlimit(Resource::RLIMIT_NPROC, RLIM_INFINITY, RLIM_INFINITY)?;
    DEVICE_LINKS.into_iter().try_for_each(|(link, target)| device::add_link(link, target))?;
    for (path, minor, mode) in DEVICES {
        let _ = fs::create_dir_all(Path::new(path).with_file_name(""));
        let _ = mknod(path, SFlag::S_IFCHR, Mode::empty(), makedev(MISC_MAJOR, minor));
        let _ = fs::set_permissions(path, Permissions::from_mode(mode));
    }
    for (name, value) in SYSCTLS {
        let _ = fs::write(format!("/proc/sys/{name}"), value);
    }
    for (fs_type, target) in FILE_SYSTEMS {
        let _ = fs::create_dir_all(target);
        let _ =
            mount(Some(fs_type), target, Some(fs_type), MsFlags::MS_NOSUID | MsFlags::MS_NODEV, None::<&str>);
    }
    // Containers can then share mounts, and the agent sees those of an image's own init.
    Ok(mount(None::<&str>, "/", None::<&str>, MsFlags::MS_REC | MsFlags::MS_SHARED, None::<&str>)?)
}
