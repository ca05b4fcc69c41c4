//! Turns a bare kernel into a system that programs can run on.

mod mounts;

use std::fs::{self, File};
use std::path::Path;

use anyhow::{Context, Result, bail};
use rustix::process::{Resource, Rlimit, getpid, setpriority_process, setrlimit};

pub use self::mounts::System;
use crate::link::Transport;

const HIGHEST_PRIORITY: i32 = -20;
const TMPFS_MAGIC: i64 = 0x0102_1994;
const RAMFS_MAGIC: i64 = 0x8584_58f6;

/// Proof that this process is a guest's init. All that mounts, freezes or sets a clock stems from it.
pub struct Guest(Transport);

impl Guest {
    /// A container's init is PID 1 too, so this also wants our kernel parameter and a bare initramfs.
    pub fn detect() -> Option<Self> {
        let transport = match std::env::var(airlock_protocol::TRANSPORT_PARAMETER).ok()?.as_str() {
            "vsock" => Transport::Vsock,
            "serial" => Transport::Serial,
            _ => return None,
        };
        let in_initramfs = matches!(rustix::fs::statfs("/").ok()?.f_type, TMPFS_MAGIC | RAMFS_MAGIC)
            && Path::new("/init").is_file()
            && !Path::new("/proc/self").exists();
        (getpid().is_init() && in_initramfs).then_some(Self(transport))
    }

    pub fn transport(&self) -> Transport {
        self.0
    }
}

pub fn boot(_: &Guest) -> Result<System> {
    mounts::early()?;
    load_modules()?;
    let system = mounts::switch_root()?;
    crate::ioctl::bring_up("lo").context("starting the loopback interface")?;
    setrlimit(Resource::Nofile, Rlimit { current: Some(1 << 16), maximum: Some(1 << 20) })?;
    // A reader that preempted the agent at every packet would cost a download a third of its rate.
    setpriority_process(None, HIGHEST_PRIORITY)?;
    Ok(system)
}

/// Loads the initramfs's modules, whose names sort in dependency order, and frees their memory.
fn load_modules() -> Result<()> {
    let Ok(entries) = fs::read_dir("/modules") else { return Ok(()) };
    let mut modules = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    modules.sort();
    for module in modules {
        match rustix::system::finit_module(File::open(&module)?, c"", 0) {
            // A driver for a CPU feature that this CPU lacks refuses with ENODEV.
            Ok(()) | Err(rustix::io::Errno::EXIST | rustix::io::Errno::NODEV) => {}
            Err(error) => bail!("loading {}: {error}", module.display()),
        }
        fs::remove_file(module)?;
    }
    Ok(())
}
