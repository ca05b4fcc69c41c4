//! Runs VMs on Firecracker or QEMU, behind one interface. No other crate knows which of them runs.
//!
//! [`Backends`] finds a [`Vmm`], and [`Vm::start`] runs a [`Launch`] on it.

mod capture;
mod cgroup;
mod confine;
mod console;
mod cpu;
mod doctor;
mod finding;
mod firecracker;
mod hardening;
mod hypervisor;
mod kvm;
mod launch;
mod machine;
mod mappings;
mod metadata;
mod prefetch;
mod process;
mod qemu;
mod select;
mod spawn;
mod stall;
mod trial;
mod version;
mod vm;
mod working_set;

pub use self::capture::{Capture, MEMORY_FILE, STATE_FILE};
pub use self::cgroup::Parents as CgroupParents;
pub use self::doctor::examine;
pub use self::finding::{Finding, to_message};
pub use self::firecracker::install::{kept_releases, unused_binaries};
pub use self::hypervisor::Vmm;
pub use self::launch::{Launch, Source, StartMode};
pub use self::machine::{Machine, Size};
pub use self::metadata::VmMetadata;
pub use self::process::KillSwitch;
pub use self::select::Backends;
pub use self::stall::set_stalled;
pub use self::version::{Backend, VmmVersion};
pub use self::vm::Vm;
pub use self::working_set::FILE as WORKING_SET_FILE;
