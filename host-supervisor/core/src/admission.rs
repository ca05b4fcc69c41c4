//! Decides whether the host, and an owner's quota, have room for one more VM.

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use airlock_common::config::{Config, Limits, Quota};
use airlock_common::error::{Error, Result, error};
use airlock_common::home::Home;
use airlock_common::locks::lock;
use airlock_common::units::size;
use airlock_common::{OPERATOR, procfs};
use airlock_vmm::Machine;

pub const RETRY_AFTER: Duration = Duration::from_secs(5);
/// A guest's memory costs the host nothing until it is written, and most of it never is.
const OVERCOMMIT: u64 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    pub sandboxes: u64,
    pub disk: u64,
    pub cpus: u64,
    pub memory: u64,
}

impl Usage {
    /// A sandbox holds CPUs and memory only while it runs.
    pub fn of(machine: Machine, is_running: bool) -> Self {
        let (cpus, memory) = if is_running { (machine.cpus.into(), machine.memory_bytes) } else { (0, 0) };
        Self { sandboxes: 1, disk: machine.disk_bytes, cpus, memory }
    }

    fn replacing(self, old: Self, new: Self) -> Self {
        Self {
            sandboxes: self.sandboxes - old.sandboxes + new.sandboxes,
            disk: self.disk - old.disk + new.disk,
            cpus: self.cpus - old.cpus + new.cpus,
            memory: self.memory - old.memory + new.memory,
        }
    }
}

/// The most that the sizes of all running guests may come to.
pub fn memory_limit(limits: &Limits) -> u64 {
    limits.memory.map_or_else(|| procfs::total_memory().saturating_mul(OVERCOMMIT), |limit| limit.0)
}

#[derive(Default)]
struct Accounts {
    host: Usage,
    by_owner: HashMap<String, Usage>,
    refusals: u64,
}

#[derive(Clone, Default)]
pub struct Ledger(Arc<Mutex<Accounts>>);

impl Ledger {
    /// The allocation starts empty.
    pub fn allocation(&self, owner: &str) -> Allocation {
        Allocation { ledger: self.clone(), owner: owner.into(), usage: Usage::default() }
    }

    /// Returns what is in use, and how many requests have been refused.
    pub fn totals(&self) -> (Usage, u64) {
        let accounts = lock(&self.0);
        (accounts.host, accounts.refusals)
    }
}

/// What one sandbox or build holds, until this is dropped.
pub struct Allocation {
    ledger: Ledger,
    owner: String,
    usage: Usage,
}

impl Allocation {
    /// Takes what a running `machine` needs, if there is room.
    pub fn claim(&mut self, home: &Home, config: &Config, machine: Machine) -> Result<()> {
        let wanted = Usage::of(machine, true);
        let ledger = self.ledger.clone();
        let measured = check_free(home, &config.limits, self.usage.sandboxes == 0);
        let max_memory = memory_limit(&config.limits);
        let accounts = &mut *lock(&ledger.0);
        let own =
            accounts.by_owner.get(&self.owner).copied().unwrap_or_default().replacing(self.usage, wanted);
        let all = accounts.host.replacing(self.usage, wanted).memory;
        let check_totals = |own, all| {
            check_quota(quota_of(config, &self.owner), own, wanted)?;
            check("this host's limit", "memory", Some(max_memory), all, wanted.memory, size)
        };
        // A request that could never fit must not be told to wait for another limit.
        check_totals(wanted, wanted.memory)
            .and_then(|()| check_totals(own, all))
            .and(measured)
            .inspect_err(|_| accounts.refusals += 1)?;
        self.record(accounts, wanted);
        Ok(())
    }

    /// Records what is in use, whatever the limits are.
    pub fn set(&mut self, usage: Usage) {
        let ledger = self.ledger.clone();
        self.record(&mut lock(&ledger.0), usage);
    }

    fn record(&mut self, accounts: &mut Accounts, usage: Usage) {
        let old = std::mem::replace(&mut self.usage, usage);
        accounts.host = accounts.host.replacing(old, usage);
        let own = accounts.by_owner.remove(&self.owner).unwrap_or_default().replacing(old, usage);
        if own != Usage::default() {
            accounts.by_owner.insert(self.owner.clone(), own);
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.set(Usage::default());
    }
}

pub(crate) fn check_free(home: &Home, limits: &Limits, needs_disk: bool) -> Result<()> {
    if needs_disk && home.free_space().is_ok_and(|free| free < limits.free_disk.0) {
        return Err(disk_is_full());
    }
    if procfs::available_memory() < limits.free_memory.0 {
        return Err(at_capacity("the host's memory is full; pause or remove a sandbox"));
    }
    Ok(())
}

/// Refuses what can be had once other sandboxes end. Harbor waits for that only if it finds the words "maximum
/// number of concurrent".
fn at_capacity(cause: impl Display) -> Error {
    error!(Exhausted, "the maximum number of concurrent sandboxes has been reached: {cause}")
        .with_retry_after(RETRY_AFTER)
}

pub(crate) fn disk_is_full() -> Error {
    error!(Exhausted, "the host's disk is full; free some space").with_retry_after(RETRY_AFTER)
}

/// Refuses a disk that no sandbox of this owner could have.
pub(crate) fn check_disk_size(config: &Config, owner: &str, disk: u64) -> Result<()> {
    let wanted = Usage { disk, ..Usage::default() };
    check_quota(quota_of(config, owner), wanted, wanted)
}

/// Refuses more forks than this owner's quota could ever hold.
pub(crate) fn check_fork_count(config: &Config, owner: &str, machine: Machine, count: u32) -> Result<()> {
    let one = Usage::of(machine, true);
    let count = u64::from(count);
    let wanted = Usage {
        sandboxes: count,
        disk: one.disk.saturating_mul(count),
        cpus: one.cpus.saturating_mul(count),
        memory: one.memory.saturating_mul(count),
    };
    check_quota(quota_of(config, owner), wanted, wanted)
}

fn quota_of(config: &Config, owner: &str) -> Quota {
    if owner == OPERATOR { Quota::default() } else { config.quota_of(owner) }
}

fn check_quota(quota: Quota, total: Usage, wanted: Usage) -> Result<()> {
    let whose = "this key's quota";
    let count = |count: u64| count.to_string();
    check(whose, "sandboxes", quota.sandboxes, total.sandboxes, wanted.sandboxes, count)?;
    check(whose, "CPUs", quota.cpus, total.cpus, wanted.cpus, count)?;
    check(whose, "memory", quota.memory.map(|max| max.0), total.memory, wanted.memory, size)?;
    check(whose, "disk", quota.disk.map(|max| max.0), total.disk, wanted.disk, size)
}

/// Waiting can't help a request that is too large by itself, so that gets no hint to retry.
fn check(
    whose: &str,
    what: &str,
    max: Option<u64>,
    total: u64,
    wanted: u64,
    show: fn(u64) -> String,
) -> Result<()> {
    let Some(max) = max.filter(|&max| total > max) else { return Ok(()) };
    let limit = format!("{whose} for {what} is {}", show(max));
    if wanted > max {
        return Err(error!(Invalid, "{limit}, and this needs {}; ask for less", show(wanted)));
    }
    let used = show(total - wanted);
    Err(at_capacity(format_args!("{limit}, with {used} in use; remove a sandbox")))
}

#[cfg(test)]
mod tests {
    use airlock_common::units::GIB;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9), ..Default::default() })]

        #[test]
        fn no_history_passes_a_limit_or_leaks(steps in prop::collection::vec((0..6usize, 0..3u8, 1..4u64), 0..60)) {
            let config = "limits = { memory = '6G', free_memory = 0, free_disk = 0 }\nquota.default.memory = '4G'";
            let config = toml::from_str(config).unwrap();
            let home = Home::at("/".as_ref()).unwrap();
            let ledger = Ledger::default();
            let mut allocations: Vec<Allocation> = (0..6).map(|at| ledger.allocation(["a", "b"][at % 2])).collect();
            for (at, action, gib) in steps {
                let machine = Machine::new(1, gib * GIB, 0).unwrap();
                match action {
                    0 => allocations[at] = ledger.allocation(["a", "b"][at % 2]),
                    1 => allocations[at].set(Usage::of(machine, false)),
                    _ => prop_assert!(allocations[at].claim(&home, &config, machine).err().is_none_or(|error| error.retry_after().is_some())),
                }
                let held = |first| allocations.iter().skip(first).step_by(2).map(|allocation| allocation.usage.memory).sum::<u64>();
                prop_assert!(held(0) <= 4 * GIB && held(1) <= 4 * GIB && held(0) + held(1) <= 6 * GIB);
                prop_assert_eq!(ledger.totals().0.memory, held(0) + held(1));
            }
            drop(allocations);
            prop_assert!(ledger.totals().0 == Usage::default() && lock(&ledger.0).by_owner.is_empty());
        }
    }
}
