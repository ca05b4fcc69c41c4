//! An installed VMM, with the settings that all its VMs share.

use std::path::PathBuf;

use airlock_common::config::{Config, Limits, Uids};

use crate::cgroup;
use crate::version::VmmVersion;

/// A hypervisor that is ready to run VMs.
#[derive(Clone, Debug)]
pub struct Vmm {
    pub build: VmmVersion,
    pub(crate) binary: PathBuf,
    pub(crate) jailer: Option<PathBuf>,
    pub(crate) uids: Uids,
    pub(crate) limits: Limits,
    pub(crate) cgroups: cgroup::Parents,
}

impl Vmm {
    pub(crate) fn new(build: VmmVersion, binary: PathBuf, jailer: Option<PathBuf>, config: &Config) -> Self {
        let cgroups = cgroup::Parents::find(&config.limits);
        Self { build, binary, jailer, uids: config.vm_uids, limits: config.limits.clone(), cgroups }
    }

    /// Says why the cgroup that the config names is not used.
    pub fn cgroup_warning(&self) -> Option<&str> {
        self.cgroups.warning()
    }
}
