//! The back ends, behind one small interface. No other module knows which hypervisor runs.

mod capture;
mod cgroup;
mod confine;
mod console;
mod firecracker;
mod kvm;
mod machine;
mod process;
mod qemu;
mod select;
mod vm;

use std::fmt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

pub use self::capture::{Capture, MEMORY_FILE, STATE_FILE};
pub use self::firecracker::install::unused_binaries;
pub use self::machine::{Machine, Size};
pub use self::process::KillSwitch;
pub use self::select::{Backends, Choice, Finding, examine};
#[cfg(test)]
pub use self::vm::Facts;
pub use self::vm::{Dialer, Io, Vm};
use crate::config::{Config, Limits, Uids};
use crate::error::{Context, Result, error};

/// Raised whenever a back end's devices or kernel arguments change, since snapshots bake them in.
const DEVICE_SET: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    Firecracker,
    Qemu,
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Firecracker => "firecracker",
            Self::Qemu => "qemu",
        })
    }
}

/// A hypervisor that is ready to run VMs.
#[derive(Clone, Debug)]
pub struct Vmm {
    pub build: Build,
    binary: PathBuf,
    jailer: Option<PathBuf>,
    uids: Uids,
    limits: Limits,
    cgroups: cgroup::Parents,
}

impl Vmm {
    fn new(build: Build, binary: PathBuf, jailer: Option<PathBuf>, config: &Config) -> Self {
        let cgroups = cgroup::Parents::find(&config.limits);
        Self { build, binary, jailer, uids: config.vm_uids, limits: config.limits.clone(), cgroups }
    }
}

/// All that must be the same for one VMM to load what another saved.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Build {
    pub backend: Backend,
    pub version: String,
    /// The CPU's model, and a hash of its features.
    pub cpu: String,
    devices: u32,
}

impl Build {
    fn new(backend: Backend, version: String) -> Self {
        Self { backend, version, cpu: kvm::cpu(), devices: DEVICE_SET }
    }
}

/// What a VM starts from.
pub struct Launch {
    pub machine: Machine,
    /// The root image, which many VMs share.
    pub image: PathBuf,
    /// This VM's own writable disk.
    pub disk: PathBuf,
    pub source: Source,
    pub pace: Pace,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Pace {
    Running,
    /// If restored, it leaves its disk alone until [`Vm::proceed`].
    Stopped,
    /// It yields the CPUs to other VMs until [`Vm::bring_forward`].
    Background,
}

#[derive(Clone)]
pub enum Source {
    Boot {
        kernel: PathBuf,
        initramfs: PathBuf,
    },
    /// A folder that holds a memory file and a state file.
    Snapshot(PathBuf),
}

/// Each of these stops a timer that would wake an idle guest, at the host's cost.
const QUIET_WHEN_IDLE: &str =
    "tsc=nowatchdog nowatchdog psi=0 sysctl.vm.compaction_proactiveness=0 sysctl.vm.stat_interval=10";

fn kernel_arguments(transport: &str, more: &str) -> String {
    let parameter = airlock_protocol::TRANSPORT_PARAMETER;
    format!(
        "console=ttyS0 loglevel=4 panic=-1 pci=off cryptomgr.notests audit=0 {QUIET_WHEN_IDLE} {parameter}={transport} {more}"
    )
}

/// The first word of `--version` that begins with a digit, or with `v` and a digit.
fn version_of(binary: &Path) -> Result<String> {
    let output = std::process::Command::new(binary).arg("--version").output();
    let output = output.context(format_args!("running {}", binary.display()))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let mut words = text.split_whitespace().map(|word| word.trim_start_matches('v'));
    let version = words.find(|word| word.starts_with(|c: char| c.is_ascii_digit()));
    version.map(String::from).ok_or_else(|| {
        error!(Refused, "{} --version gave no version; is it the right program?", binary.display())
    })
}

fn is_before(version: &str, other: &str) -> bool {
    let numbers =
        |version: &str| version.split(['.', '-']).map_while(|part| part.parse().ok()).collect::<Vec<u32>>();
    numbers(version) < numbers(other)
}
