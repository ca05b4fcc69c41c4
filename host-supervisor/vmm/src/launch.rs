//! Describes how to start a VM, on either back end.

use std::path::PathBuf;

use crate::machine::Machine;

pub struct Launch {
    pub machine: Machine,
    /// The root image, which many VMs share.
    pub image: PathBuf,
    /// This VM's own writable disk.
    pub disk: PathBuf,
    pub source: Source,
    pub mode: StartMode,
}

#[derive(Clone, Copy, PartialEq)]
pub enum StartMode {
    Running,
    /// A restored VM leaves its disk alone until [`crate::Vm::resume`].
    Stopped,
    /// The VM yields the CPUs to other VMs until [`crate::Vm::raise_priority`].
    Background,
}

#[derive(Clone)]
pub enum Source {
    Boot {
        kernel: PathBuf,
        initramfs: PathBuf,
        is_build_step: bool,
    },
    /// A folder that holds a memory file and a state file.
    Snapshot(PathBuf),
}

/// Each of these stops a timer that would wake an idle guest, at the host's cost.
const IDLE_ARGUMENTS: &str =
    "tsc=nowatchdog nowatchdog psi=0 sysctl.vm.compaction_proactiveness=0 sysctl.vm.stat_interval=10";

pub fn kernel_arguments(transport: &str, is_build_step: bool, extra: &str) -> String {
    let step = match is_build_step {
        // Each step makes and removes namespaces and mounts, which would wait out RCU's grace periods.
        true => format!("{}=1 rcupdate.rcu_expedited=1", airlock_protocol::STEP_PARAMETER),
        false => String::new(),
    };
    let parameter = airlock_protocol::TRANSPORT_PARAMETER;
    format!(
        "console=ttyS0 loglevel=4 panic=-1 pci=off cryptomgr.notests audit=0 {IDLE_ARGUMENTS} {parameter}={transport} {step} {extra}"
    )
}
