//! Notices when a step changes what no namespace or unmount undoes, after which the VM can't serve another.

use std::fs;
use std::io;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};

/// The kernel has only one /dev.
const DEVICE_DIRS: [&str; 4] = ["/dev", "/dev/.airlock", "/dev/mapper", "/dev/net"];
const SETTING_DIRS: [&str; 13] = [
    "/proc/sys/fs",
    "/proc/sys/fs/epoll",
    "/proc/sys/fs/fanotify",
    "/proc/sys/fs/inotify",
    "/proc/sys/kernel",
    "/proc/sys/kernel/keys",
    "/proc/sys/kernel/pty",
    "/proc/sys/kernel/random",
    "/proc/sys/kernel/yama",
    "/proc/sys/net/core",
    "/proc/sys/user",
    "/proc/sys/vm",
    "/sys/kernel/mm/transparent_hugepage",
];

/// One serves every step, since closing an inotify instance waits out a grace period.
pub struct Watcher(Inotify);

/// The state at a step's start.
pub struct Baseline {
    modules: usize,
}

impl Watcher {
    pub fn new() -> io::Result<Self> {
        Ok(Self(Inotify::init(InitFlags::IN_CLOEXEC | InitFlags::IN_NONBLOCK)?))
    }

    /// Call this once the step's system is set up.
    pub fn start(&self) -> Baseline {
        let devices = DEVICE_DIRS.map(|dir| (dir, device_events()));
        let settings = SETTING_DIRS.map(|dir| (dir, AddWatchFlags::IN_MODIFY));
        for (dir, events) in devices.into_iter().chain(settings) {
            // A user's own kernel may lack any of these.
            let _ = self.0.add_watch(dir, events);
        }
        while self.0.read_events().is_ok() {}
        Baseline { modules: count_modules() }
    }

    /// Call this before the step's system is unmounted, which is an event too.
    pub fn has_changed_since(&self, baseline: &Baseline) -> bool {
        self.0.read_events().is_ok() || count_modules() != baseline.modules
    }
}

fn device_events() -> AddWatchFlags {
    AddWatchFlags::IN_CREATE | AddWatchFlags::IN_DELETE | AddWatchFlags::IN_MOVE | AddWatchFlags::IN_ATTRIB
}

fn count_modules() -> usize {
    fs::read_to_string("/proc/modules").map_or(0, |modules| modules.lines().count())
}
