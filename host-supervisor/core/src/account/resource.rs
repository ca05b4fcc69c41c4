//! What can be used up, and the refusal for each.

use std::fmt::Display;
use std::ops::{Index, IndexMut};
use std::time::Duration;

use airlock_common::config::{Bytes, Config, Quota};
use airlock_common::error::{Error, Result, error};
use airlock_common::refusal::Refusal;
use airlock_common::units::size;
use airlock_vmm::Machine;

pub const RETRY_AFTER: Duration = Duration::from_secs(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Sandboxes,
    Cpus,
    Memory,
    /// The sizes of VMs' disks.
    Disk,
    Spares,
    Snapshots,
    Templates,
    Secrets,
    /// The bytes of all files but VMs' disks.
    Storage,
    /// The bytes of records.
    Records,
}

use Resource::*;

impl Resource {
    pub const ALL: [Self; 10] =
        [Sandboxes, Cpus, Memory, Disk, Spares, Snapshots, Templates, Secrets, Storage, Records];

    /// Returns its key in a `[quota]` table.
    pub fn name(self) -> &'static str {
        match self {
            Sandboxes => "sandboxes",
            Cpus => "cpus",
            Memory => "memory",
            Disk => "disk",
            Spares => "spares",
            Snapshots => "snapshots",
            Templates => "templates",
            Secrets => "secrets",
            Storage => "storage",
            Records => "records",
        }
    }

    pub fn is_bytes(self) -> bool {
        matches!(self, Memory | Disk | Storage | Records)
    }

    pub fn limit(self, quota: &Quota) -> Option<u64> {
        let bytes = |limit: Option<Bytes>| limit.map(|limit| limit.0);
        match self {
            Sandboxes => quota.sandboxes,
            Cpus => quota.cpus,
            Memory => bytes(quota.memory),
            Disk => bytes(quota.disk),
            Spares => quota.spares,
            Snapshots => quota.snapshots,
            Templates => quota.templates,
            Secrets => quota.secrets,
            Storage => bytes(quota.storage),
            Records => bytes(quota.records),
        }
    }

    fn show(self, amount: u64) -> String {
        if self.is_bytes() { size(amount) } else { amount.to_string() }
    }

    /// Checks `total`, of which the request holds `wanted`, against an owner's quota.
    pub fn check(self, quota: &Quota, total: u64, wanted: u64) -> Result<()> {
        self.check_limit("this key's quota", self.limit(quota), total, wanted)
    }

    pub(super) fn being_freed(self) -> Error {
        error!(
            Exhausted,
            "this key's quota for {} is full, and other nodes are emptying its caches",
            self.name()
        )
        .with_retry_after(RETRY_AFTER)
    }

    /// Waiting helps only with what VMs hold, since they end by themselves, and never with a request that is too
    /// large alone.
    pub(super) fn check_limit(self, whose: &str, max: Option<u64>, total: u64, wanted: u64) -> Result<()> {
        let Some(max) = max.filter(|&max| total > max) else { return Ok(()) };
        let name = if self == Cpus { "CPUs" } else { self.name() };
        let limit = format!("{whose} for {name} is {}", self.show(max));
        let full = format!("{limit}, with {} in use", self.show(total - wanted));
        let remedy = match self {
            Snapshots | Templates | Secrets => "remove one",
            _ if wanted > max => {
                return Err(error!(Invalid, "{limit}, and this needs {}; ask for less", self.show(wanted)));
            }
            Storage => "remove snapshots, templates, volumes or paused sandboxes",
            Records => "remove sandboxes, snapshots, templates, secrets or volumes",
            Sandboxes | Cpus | Memory | Disk | Spares => {
                return Err(at_capacity(format_args!("{full}; remove a sandbox")));
            }
        };
        Err(Refusal::QuotaFull(format!("{full}; waiting won't help, so {remedy}")).into_error())
    }
}

/// Refuses what can be had once other sandboxes end. Harbor waits for that only if it finds the words "maximum
/// number of concurrent".
pub(super) fn at_capacity(cause: impl Display) -> Error {
    error!(Exhausted, "the maximum number of concurrent sandboxes has been reached: {cause}")
        .with_retry_after(RETRY_AFTER)
}

/// An amount of each resource.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage([u64; Resource::ALL.len()]);

impl Index<Resource> for Usage {
    type Output = u64;

    fn index(&self, resource: Resource) -> &u64 {
        &self.0[resource as usize]
    }
}

impl IndexMut<Resource> for Usage {
    fn index_mut(&mut self, resource: Resource) -> &mut u64 {
        &mut self.0[resource as usize]
    }
}

impl Usage {
    /// A sandbox holds CPUs and memory only while it runs. Otherwise its memory's size counts as storage, whatever
    /// was saved, since it may resume and fill all of it.
    pub fn of(machine: Machine, is_running: bool) -> Self {
        let at_rest = Self::default().with(Sandboxes, 1).with(Disk, machine.disk_bytes);
        match is_running {
            true => at_rest.with(Cpus, machine.cpus.into()).with(Memory, machine.memory_bytes),
            false => at_rest.with(Storage, machine.memory_bytes),
        }
    }

    /// A VM that is no sandbox, such as a build's, takes no sandbox's place.
    pub(crate) fn of_vm(machine: Machine) -> Self {
        Self::of(machine, true).with(Sandboxes, 0)
    }

    pub fn with(mut self, resource: Resource, amount: u64) -> Self {
        self[resource] = amount;
        self
    }

    pub fn times(self, count: u64) -> Self {
        Self(self.0.map(|amount| amount.saturating_mul(count)))
    }

    pub(crate) fn plus(self, other: Self) -> Self {
        self.replacing(Self::default(), other)
    }

    /// Returns what this needs beyond `held`.
    pub(crate) fn beyond(self, held: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at].saturating_sub(held.0[at])))
    }

    pub(crate) fn fits(self, quota: &Quota) -> bool {
        Resource::ALL
            .into_iter()
            .all(|resource| resource.limit(quota).is_none_or(|max| self[resource] <= max))
    }

    pub fn replacing(self, old: Self, new: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] - old.0[at] + new.0[at]))
    }
}

/// Refuses what this owner's quota could never hold.
pub(crate) fn check_fits(config: &Config, owner: &str, wanted: Usage) -> Result<()> {
    let quota = config.quota_of(owner);
    Resource::ALL
        .into_iter()
        .try_for_each(|resource| resource.check(&quota, wanted[resource], wanted[resource]))
}
