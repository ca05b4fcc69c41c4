//! Adds up what each owner holds, and admits or refuses more.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use airlock_common::config::{Config, Quota};
use airlock_common::error::Result;
use airlock_common::home::Home;
use airlock_common::locks::lock;
use airlock_vmm::Machine;

use super::host::{check_free, memory_limit};
use super::resource::{Resource, Usage};

/// Measures something that no allocation holds. Each create asks, so it must be quick, and above all for a
/// resource that is not its own, where it gives zero. The ledger holds no lock meanwhile.
pub trait Meter: Send + Sync {
    fn measure(&self, owner: &str, resource: Resource) -> u64;

    /// Returns the part of [`Self::measure`] that a cluster's other nodes can't see, and so must be told.
    fn measure_on_node(&self, _owner: &str, _resource: Resource) -> u64 {
        0
    }

    /// Returns the most that [`Self::evict`] could free now.
    fn evictable(&self, _owner: &str, _resource: Resource) -> u64 {
        0
    }

    /// Frees `amount`, which is no more than that, from a cache. The ledger asks before it refuses a request.
    fn evict(&self, _owner: &str, _resource: Resource, _amount: u64) {}

    /// Asks other nodes to free `amount` from their caches. Returns false if they don't hold that much.
    fn evict_later(&self, _owner: &str, _resource: Resource, _amount: u64) -> bool {
        false
    }
}

/// The sums of the allocations.
#[derive(Default)]
struct Totals {
    host: Usage,
    by_owner: HashMap<String, Usage>,
    /// The part of `by_owner` that other nodes are told of.
    on_node: HashMap<String, Usage>,
    refusals: u64,
}

impl Totals {
    fn of(&self, owner: &str) -> Usage {
        self.by_owner.get(owner).copied().unwrap_or_default()
    }
}

#[derive(Default)]
struct Shared {
    totals: Mutex<Totals>,
    meters: Mutex<Vec<Weak<dyn Meter>>>,
}

#[derive(Clone, Default)]
pub struct Ledger(Arc<Shared>);

impl Ledger {
    /// The meter counts for as long as something else keeps it.
    pub fn add_meter(&self, meter: &Arc<impl Meter + 'static>) {
        lock(&self.0.meters).push(Arc::downgrade(meter) as _);
    }

    /// The allocation starts empty.
    pub fn allocation(&self, owner: &str) -> Allocation {
        self.allocation_in(owner, Scope::Host)
    }

    /// This is for a VM that has no record, such as a build's, so that a cluster's other nodes are told of it.
    pub fn node_allocation(&self, owner: &str) -> Allocation {
        self.allocation_in(owner, Scope::HostAndCluster)
    }

    /// Tells the other nodes of use that another allocation holds, and that will have no record for some time.
    pub(crate) fn announce(&self, owner: &str, usage: Usage) -> Allocation {
        let mut allocation = self.allocation_in(owner, Scope::Cluster);
        allocation.set(usage);
        allocation
    }

    fn allocation_in(&self, owner: &str, scope: Scope) -> Allocation {
        Allocation { ledger: self.clone(), owner: owner.into(), usage: Usage::default(), scope }
    }

    /// Returns the part of an owner's use that no record shows to a cluster's other nodes.
    pub fn used_on_node(&self, owner: &str) -> Usage {
        let mut usage = lock(&self.0.totals).on_node.get(owner).copied().unwrap_or_default();
        for meter in self.meters() {
            for resource in Resource::ALL {
                usage[resource] += meter.measure_on_node(owner, resource);
            }
        }
        usage
    }

    /// Holds room for something that is about to be stored, until a meter sees it.
    pub fn reserve(
        &self,
        config: &Config,
        owner: &str,
        resource: Resource,
        amount: u64,
    ) -> Result<Allocation> {
        let mut allocation = self.allocation(owner);
        allocation.grow(config, resource, amount).map(|()| allocation)
    }

    /// Refuses what an owner's quota has no room for now. It holds nothing.
    pub fn check_room(&self, config: &Config, owner: &str, wanted: Usage) -> Result<()> {
        let quota = config.quota_of(owner);
        Resource::ALL.into_iter().filter(|&resource| wanted[resource] > 0).try_for_each(|resource| {
            resource.check(
                &quota,
                self.used(owner, resource).saturating_add(wanted[resource]),
                wanted[resource],
            )
        })
    }

    /// Holds storage that a new sandbox needs. Only a quota that the operator has set refuses it, since an owner may
    /// have held more than the default before there was one.
    pub(crate) fn reserve_to_start(&self, config: &Config, owner: &str, bytes: u64) -> Result<Allocation> {
        let sets_storage = |table: &str| config.quota.get(table).is_some_and(|quota| quota.storage.is_some());
        if sets_storage(owner) || sets_storage("default") {
            return self.reserve(config, owner, Resource::Storage, bytes);
        }
        let mut allocation = self.allocation(owner);
        let wanted = Usage::default().with(Resource::Storage, bytes);
        // The attempt evicts caches, if that makes room.
        if allocation.change(&config.quota_of(owner), None, wanted, Ok(())).is_err() {
            allocation.set(wanted);
        }
        Ok(allocation)
    }

    /// Returns how much of a resource an owner uses.
    pub fn used(&self, owner: &str, resource: Resource) -> u64 {
        let held = lock(&self.0.totals).of(owner)[resource];
        held + self.measure(owner, resource)
    }

    /// Frees `amount` from this node's caches, or what it can of that.
    pub fn evict(&self, owner: &str, resource: Resource, amount: u64) {
        let evictable = self.meters().iter().map(|meter| meter.evictable(owner, resource)).sum();
        let max = self.measure(owner, resource).saturating_sub(amount.min(evictable));
        self.measure_within(owner, resource, max);
    }

    /// Returns what all allocations hold, and how many requests have been refused.
    pub fn totals(&self) -> (Usage, u64) {
        let totals = lock(&self.0.totals);
        (totals.host, totals.refusals)
    }

    fn measure(&self, owner: &str, resource: Resource) -> u64 {
        self.meters().iter().map(|meter| meter.measure(owner, resource)).sum()
    }

    /// Measures, once caches have given up what would take the result over `max`. If all of them together can't,
    /// they keep what they have.
    fn measure_within(&self, owner: &str, resource: Resource, max: u64) -> u64 {
        let mut measured = self.measure(owner, resource);
        if measured <= max {
            return measured;
        }
        let meters = self.meters();
        let evictable: Vec<_> = meters.iter().map(|meter| meter.evictable(owner, resource)).collect();
        for (at, meter) in meters.iter().enumerate() {
            let excess = measured.saturating_sub(max);
            if evictable[at] > 0 && (1..=evictable[at..].iter().sum::<u64>()).contains(&excess) {
                meter.evict(owner, resource, excess.min(evictable[at]));
                measured = self.measure(owner, resource);
            }
        }
        measured
    }

    fn meters(&self) -> Vec<Arc<dyn Meter>> {
        lock(&self.0.meters).iter().filter_map(Weak::upgrade).collect()
    }
}

/// What one VM, or one thing that is being stored, holds until this is dropped.
pub struct Allocation {
    ledger: Ledger,
    owner: String,
    usage: Usage,
    scope: Scope,
}

/// Who counts an allocation: this host's ledger, a cluster's other nodes, or both.
#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Host,
    Cluster,
    HostAndCluster,
}

impl Allocation {
    pub(crate) fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    /// Takes what a running sandbox of this size needs, if there is room.
    pub fn claim(&mut self, home: &Home, config: &Config, machine: Machine) -> Result<()> {
        // A pause is never refused, so it can take storage past the quota. No VM is then added or enlarged.
        if machine.memory_bytes > self.usage[Resource::Memory] + self.usage[Resource::Storage] {
            self.ledger.reserve_to_start(config, &self.owner, 1)?;
        }
        self.claim_usage(home, config, Usage::of(machine, true))
    }

    /// Changes this to `wanted`, if the owner's quota and the host have room for what that adds.
    pub fn claim_usage(&mut self, home: &Home, config: &Config, wanted: Usage) -> Result<()> {
        self.poll_usage(home, config, wanted).inspect_err(|_| self.count_refusal())
    }

    /// Does the same for a caller that waits for room, and so has not been refused.
    pub(crate) fn poll_usage(&mut self, home: &Home, config: &Config, wanted: Usage) -> Result<()> {
        let host_has_room = check_free(home, &config.limits, self.usage[Resource::Disk] == 0);
        self.change(&config.quota_of(&self.owner), Some(memory_limit(&config.limits)), wanted, host_has_room)
    }

    /// Adds to one resource, if the owner's quota has room.
    pub fn grow(&mut self, config: &Config, resource: Resource, amount: u64) -> Result<()> {
        let wanted = self.usage.with(resource, self.usage[resource].saturating_add(amount));
        self.change(&config.quota_of(&self.owner), None, wanted, Ok(())).inspect_err(|_| self.count_refusal())
    }

    /// Records what is in use, whatever the limits are.
    pub fn set(&mut self, usage: Usage) {
        let ledger = self.ledger.clone();
        self.record(&mut lock(&ledger.0.totals), usage);
    }

    fn count_refusal(&self) {
        lock(&self.ledger.0.totals).refusals += 1;
    }

    fn change(
        &mut self,
        quota: &Quota,
        host_memory: Option<u64>,
        wanted: Usage,
        host_has_room: Result<()>,
    ) -> Result<()> {
        let ledger = self.ledger.clone();
        let before = self.usage;
        let growing =
            || Resource::ALL.into_iter().filter(move |&resource| wanted[resource] > before[resource]);
        let check = |own: Usage, all: Usage| {
            growing().try_for_each(|resource| resource.check(quota, own[resource], wanted[resource]))?;
            let memory = Resource::Memory;
            memory.check_limit("this host's limit", host_memory, all[memory], wanted[memory])
        };
        let admit = || {
            // A request that could never fit must not be told to wait for another limit.
            check(wanted, wanted)?;
            let mut totals = lock(&ledger.0.totals);
            let own = totals.of(&self.owner).replacing(before, wanted);
            check(own, totals.host.replacing(before, wanted)).and(host_has_room)?;
            self.record(&mut totals, wanted);
            drop(totals);
            growing().try_for_each(|resource| {
                let Some(limit) = resource.limit(quota) else { return Ok(()) };
                let measured = ledger.measure_within(&self.owner, resource, limit - own[resource]);
                let total = own[resource] + measured;
                let will_free =
                    |meter: &Arc<dyn Meter>| meter.evict_later(&self.owner, resource, total - limit);
                if total > limit && ledger.meters().iter().any(will_free) {
                    return Err(resource.being_freed());
                }
                resource.check(quota, total, wanted[resource])
            })
        };
        admit().inspect_err(|_| self.set(before))
    }

    fn record(&mut self, totals: &mut Totals, usage: Usage) {
        let old = std::mem::replace(&mut self.usage, usage);
        let by_owner = (self.scope != Scope::Cluster).then_some(&mut totals.by_owner);
        let on_node = (self.scope != Scope::Host).then_some(&mut totals.on_node);
        if by_owner.is_some() {
            totals.host = totals.host.replacing(old, usage);
        }
        for sums in by_owner.into_iter().chain(on_node) {
            let own = sums.remove(&self.owner).unwrap_or_default().replacing(old, usage);
            if own != Usage::default() {
                sums.insert(self.owner.clone(), own);
            }
        }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.set(Usage::default());
    }
}

#[cfg(test)]
mod tests {
    use airlock_common::units::GIB;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn only_a_quota_for_storage_that_was_set_stops_a_start() {
        let ledger = Ledger::default();
        let mut held = ledger.allocation("a");
        held.set(Usage::default().with(Resource::Storage, 20_000 * GIB));
        assert!(ledger.reserve_to_start(&Config::default(), "a", GIB).is_ok());
        assert!(ledger.reserve(&Config::default(), "a", Resource::Storage, GIB).is_err());
        assert!(
            ledger.reserve_to_start(&toml::from_str("quota.a.storage = '1024G'").unwrap(), "a", 1).is_err()
        );
    }

    #[test]
    fn what_is_announced_counts_once_here_and_once_elsewhere() {
        let ledger = Ledger::default();
        let usage = Usage::default().with(Resource::Memory, GIB);
        let mut held = ledger.allocation("a");
        held.set(usage);
        let announced = ledger.announce("a", usage);
        assert_eq!((ledger.used("a", Resource::Memory), ledger.totals().0), (GIB, usage));
        assert_eq!(ledger.used_on_node("a"), usage);
        drop(announced);
        assert_eq!((ledger.used_on_node("a"), ledger.totals().0), (Usage::default(), usage));
    }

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
                let held = |first| allocations.iter().skip(first).step_by(2).map(|allocation| allocation.usage[Resource::Memory]).sum::<u64>();
                prop_assert!(held(0) <= 4 * GIB && held(1) <= 4 * GIB && held(0) + held(1) <= 6 * GIB);
                prop_assert_eq!(ledger.totals().0[Resource::Memory], held(0) + held(1));
            }
            drop(allocations);
            prop_assert!(ledger.totals().0 == Usage::default() && lock(&ledger.0.totals).by_owner.is_empty());
        }
    }
}
