//! Turns a bare kernel into a system that programs can run on.

mod containers;
mod defaults;
mod mounts;

use std::fs::{self, File};
use std::io;
use std::path::Path;

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::kmod::{ModuleInitFlags, finit_module};
use nix::sys::statfs::{FsType, TMPFS_MAGIC, statfs};
use rustix::process::setpriority_process;

pub use self::mounts::{Drives, System, unmount_root};
use crate::link::Transport;

const HIGHEST_PRIORITY: i32 = -20;
const RAMFS_MAGIC: FsType = FsType(0x8584_58f6);

/// Proves that this process is a guest's init. Mounting, freezing and setting the clock all require it.
#[derive(Clone, Copy)]
pub struct Guest(Transport);

impl Guest {
    /// A container's init is PID 1 too, so this also requires our kernel parameter and a bare initramfs.
    pub fn detect() -> Option<Self> {
        let transport = match std::env::var(airlock_protocol::TRANSPORT_PARAMETER).ok()?.as_str() {
            "vsock" => Transport::Vsock,
            "serial" => Transport::Serial,
            _ => return None,
        };
        let in_initramfs = matches!(statfs("/").ok()?.filesystem_type(), TMPFS_MAGIC | RAMFS_MAGIC)
            && Path::new("/init").is_file()
            && !Path::new("/proc/self").exists();
        (std::process::id() == 1 && in_initramfs).then_some(Self(transport))
    }

    pub fn transport(self) -> Transport {
        self.0
    }
}

pub fn load_drivers(_: Guest) -> Result<()> {
    // A reader that preempted the agent at every packet would cost a download a third of its rate.
    setpriority_process(None, HIGHEST_PRIORITY)?;
    mounts::dev_and_sys()?;
    load_modules()
}

/// Makes the drives the root. A build's VM does so for each step, after [`unmount_root`] has undone the last.
pub fn boot(_: Guest, drives: &Drives, is_build_step: bool) -> Result<System> {
    let system = mounts::switch_root(drives, is_build_step)?;
    crate::ioctl::bring_up("lo").context("starting the loopback interface")?;
    defaults::apply()?;
    Ok(system)
}

/// Loads the initramfs's modules, whose names sort in dependency order, and frees their memory.
fn load_modules() -> Result<()> {
    let Ok(entries) = fs::read_dir("/modules") else { return Ok(()) };
    let mut modules = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    modules.sort();
    for module in modules {
        match finit_module(File::open(&module)?, c"", ModuleInitFlags::empty()) {
            // A driver for a CPU feature that this CPU lacks refuses with ENODEV.
            Ok(()) | Err(Errno::EEXIST | Errno::ENODEV) => {}
            Err(error) => bail!("loading {}: {}", module.display(), io::Error::from(error)),
        }
        fs::remove_file(module)?;
    }
    Ok(())
}
