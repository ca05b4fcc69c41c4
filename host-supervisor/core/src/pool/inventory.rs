//! Counts the pool's spares, and decides which to make and which to end. No I/O happens here.

use std::cmp::{Ordering, Reverse};
use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use airlock_common::OPERATOR;
use airlock_common::config::{self, Config};
use airlock_vmm::Machine;

use crate::account::{Resource, Usage};

/// An agent thaws its workload by itself after ten minutes, which a spare must not live to see.
const MAX_IDLE: Duration = Duration::from_secs(480);

/// Says what a spare is made from.
pub trait Spec: Clone {
    fn owner(&self) -> &str;
    /// An owner's spares with the same key are counted together.
    fn key(&self) -> &Path;
    fn machine(&self) -> Machine;
    /// This is false once no more such spares can be made.
    fn is_available(&self) -> bool;
    /// This is false once the config has changed how such a spare would be made.
    fn is_interchangeable(&self, other: &Self) -> bool;
}

pub struct Ready<T> {
    pub spare: T,
    pub started: Instant,
    /// The memory that the spare shares with no other VM.
    pub memory: u64,
}

/// One owner's spares of one template and size.
struct Group<S, T> {
    spec: S,
    /// The oldest comes first.
    ready: VecDeque<Ready<T>>,
    /// These were made under an earlier config, and wait to be ended.
    outdated: Vec<T>,
    /// These are being made.
    starting: usize,
    target: usize,
    /// The config keeps this many, and any owner may take them.
    minimum: usize,
    last_wanted: Instant,
    /// The last spare's memory is the estimate for the next.
    expected_memory: u64,
    /// Of the owners who are short, the one with the earliest turn is refilled.
    next_turn: Option<Instant>,
}

impl<S, T> Group<S, T> {
    fn memory(&self) -> u64 {
        self.ready.iter().map(|ready| ready.memory).sum()
    }

    /// This includes what those that are being made will hold.
    fn promised_memory(&self) -> u64 {
        self.memory() + self.starting as u64 * self.expected_memory
    }

    fn count(&self) -> usize {
        self.ready.len() + self.starting
    }

    fn wanted(&self) -> usize {
        self.target.max(self.minimum)
    }

    fn is_short(&self) -> bool {
        self.count() < self.wanted()
    }

    /// No more are made until the next miss, or until the config's wish is renewed.
    fn stop_growing(&mut self) {
        self.target = self.target.min(self.count());
        self.minimum = self.minimum.min(self.count());
    }
}

/// What an owner has of the pool.
#[derive(Default)]
struct Share {
    memory: u64,
    starting: usize,
    next_turn: Option<Instant>,
}

fn group_key(spec: &impl Spec) -> (String, PathBuf) {
    (spec.owner().into(), spec.key().into())
}

pub struct Inventory<S, T>(HashMap<(String, PathBuf), Group<S, T>>);

impl<S, T> Default for Inventory<S, T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<S: Spec, T> Inventory<S, T> {
    /// Notes that such spares are wanted now.
    fn group(&mut self, spec: S, now: Instant) -> &mut Group<S, T> {
        let group = self.0.entry(group_key(&spec)).or_insert_with(|| Group {
            spec: spec.clone(),
            ready: VecDeque::new(),
            outdated: Vec::new(),
            starting: 0,
            target: 0,
            minimum: 0,
            last_wanted: now,
            expected_memory: 0,
            next_turn: None,
        });
        if !group.spec.is_interchangeable(&spec) {
            group.outdated.extend(group.ready.drain(..).map(|ready| ready.spare));
        }
        group.spec = spec;
        group.last_wanted = now;
        group
    }

    /// Takes the newest spare, so that those which demand doesn't reach grow old.
    pub fn take(&mut self, spec: S, now: Instant) -> Option<T> {
        let taken = self.group(spec.clone(), now).ready.pop_back().or_else(|| {
            let warm = self.0.get_mut(&(OPERATOR.into(), spec.key().into()))?;
            (warm.minimum > 0 && warm.spec.is_interchangeable(&spec)).then(|| warm.ready.pop_back())?
        });
        if taken.is_none() {
            let group = self.group(spec, now);
            group.target = group.wanted() + 1;
        }
        taken.map(|ready| ready.spare)
    }

    /// Replaces the list of what is kept whatever the demand. Each spec is the operator's.
    pub fn keep_warm(&mut self, wanted: Vec<(S, usize)>, now: Instant) {
        self.0.values_mut().for_each(|group| group.minimum = 0);
        for (spec, count) in wanted {
            // Two templates can share a snapshot.
            let group = self.group(spec, now);
            group.minimum = group.minimum.saturating_add(count);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns how many spares are ready, and the memory that they hold.
    pub fn size(&self) -> (usize, u64) {
        let all = self.0.values().flat_map(|group| &group.ready);
        all.fold((0, 0), |(count, memory), ready| (count + 1, memory + ready.memory))
    }

    pub fn in_demand(&self) -> impl Iterator<Item = &S> {
        self.0.values().filter(|group| group.wanted() > 0).map(|group| &group.spec)
    }

    pub fn count_of(&self, owner: &str) -> usize {
        self.0.values().filter(|group| group.spec.owner() == owner).map(|group| group.ready.len()).sum()
    }

    pub fn is_another_short(&self, owner: &str) -> bool {
        self.0.values().any(|group| group.spec.owner() != owner && group.is_short())
    }

    fn shares(&self) -> HashMap<&str, Share> {
        let mut shares: HashMap<&str, Share> = HashMap::new();
        for group in self.0.values() {
            let share = shares.entry(group.spec.owner()).or_default();
            share.memory += group.promised_memory();
            share.starting += group.starting;
            share.next_turn = share.next_turn.max(group.next_turn);
        }
        shares
    }

    /// Picks the emptiest group of the owner whose turn it is, and counts its next spare as being made. That must fit,
    /// or else leave the owner with less than another, who then gives way.
    pub fn begin(&mut self, limits: &config::Pool) -> Option<S> {
        let shares = self.shares();
        let held: u64 = shares.values().map(|share| share.memory).sum();
        let largest = shares.values().map(|share| share.memory).max()?;
        let may_grow = |group: &&Group<S, T>| {
            // Only a group's first spare shows how much memory the others will need.
            group.is_short()
                && (group.starting == 0 || group.expected_memory > 0)
                && (held + group.expected_memory < limits.memory.0
                    || shares[group.spec.owner()].memory + group.expected_memory < largest)
        };
        let order = |group: &&Group<S, T>| {
            let share = &shares[group.spec.owner()];
            (share.starting, share.next_turn, group.count())
        };
        let spec = self.0.values().filter(may_grow).min_by_key(order)?.spec.clone();
        self.0.get_mut(&group_key(&spec))?.starting += 1;
        Some(spec)
    }

    /// Takes in what became of a spec from [`Self::begin`].
    pub fn finish(&mut self, spec: &S, made: Option<Ready<T>>, next_turn: Instant) {
        let group = self.0.get_mut(&group_key(spec)).expect("no group is removed during a refill");
        group.starting -= 1;
        group.next_turn = Some(next_turn);
        let Some(ready) = made else { return group.stop_growing() };
        group.expected_memory = ready.memory;
        if group.spec.is_interchangeable(spec) {
            group.ready.push_back(ready);
        } else {
            group.outdated.push(ready.spare);
        }
    }

    /// Removes the spares that are outdated, too old, or over a limit.
    pub fn take_surplus(&mut self, config: &Config, now: Instant) -> Vec<T> {
        let max_idle = config.pool.idle.0.min(MAX_IDLE);
        let is_wanted = |group: &Group<S, T>| now - group.last_wanted < max_idle && group.spec.is_available();
        let mut surplus = Vec::new();
        let mut granted: HashMap<&str, Usage> = HashMap::new();
        // An owner's quota goes first to what it has wanted last.
        let mut groups: Vec<_> = self.0.iter_mut().collect();
        groups.sort_by_key(|(_, group)| Reverse(group.last_wanted));
        for ((owner, _), group) in groups {
            let quota = config.quota_of(owner);
            let granted = granted.entry(owner).or_default();
            let each = Usage::of(group.spec.machine(), true).with(Resource::Spares, 1);
            let wanted = if is_wanted(group) { group.target.min(config.pool.spares) } else { 0 };
            let fits = |count: &usize| granted.plus(each.times(*count as u64)).fits(&quota);
            group.target = (1..=wanted).take_while(fits).count();
            *granted = granted.plus(each.times(group.target as u64));

            surplus.append(&mut group.outdated);
            while let Some(oldest) = group.ready.front() {
                // Warm spares are replaced one at a time, well before they must all go.
                let max_age = match group.ready.len().cmp(&group.minimum) {
                    Ordering::Greater => max_idle,
                    Ordering::Equal => MAX_IDLE / 2,
                    Ordering::Less => MAX_IDLE,
                };
                if now - oldest.started >= max_age {
                    group.target = group.target.saturating_sub(1);
                } else if group.ready.len() <= group.wanted() {
                    break;
                }
                surplus.extend(group.ready.pop_front().map(|ready| ready.spare));
            }
        }
        self.0.retain(|_, group| is_wanted(group) || group.minimum > 0 || group.starting > 0);
        while self.size().1 > config.pool.memory.0 {
            surplus.extend(self.drop_from_largest_share());
        }
        surplus
    }

    fn drop_from_largest_share(&mut self) -> Option<T> {
        let shares = self.shares();
        let holders = self.0.iter().filter(|(_, group)| !group.ready.is_empty());
        let key =
            holders.max_by_key(|((owner, _), group)| (shares[owner.as_str()].memory, group.memory()))?.0;
        let group = self.0.get_mut(&key.clone())?;
        let oldest = group.ready.pop_front()?;
        group.stop_growing();
        Some(oldest.spare)
    }

    /// No spare may be starting.
    pub fn take_all(&mut self) -> Vec<T> {
        let spares =
            |group: Group<S, T>| group.ready.into_iter().map(|ready| ready.spare).chain(group.outdated);
        self.0.drain().flat_map(|(_, group)| spares(group)).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use airlock_common::config::{Bytes, Time};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A template, and the revision of the config. The template's first letter names its owner, and a
    /// star the operator.
    type TestSpec = (&'static str, u8);

    impl Spec for TestSpec {
        fn key(&self) -> &Path {
            Path::new(if self.0.ends_with("shared") { "shared" } else { self.0 })
        }

        fn owner(&self) -> &str {
            if self.0.starts_with('*') { OPERATOR } else { &self.0[..1] }
        }

        fn machine(&self) -> Machine {
            Machine::new(0, 0, 0).unwrap()
        }

        fn is_available(&self) -> bool {
            true
        }

        fn is_interchangeable(&self, other: &Self) -> bool {
            self.1 == other.1
        }
    }

    const SECOND: Duration = Duration::from_secs(1);
    const LIMITS: config::Pool = config::Pool {
        memory: Bytes(45),
        spares: 3,
        idle: Time(Duration::from_secs(60)),
        warm: BTreeMap::new(),
    };

    /// Each spare is a serial number, and holds 10 bytes.
    struct TestPool {
        inventory: Inventory<TestSpec, u32>,
        config: Config,
        now: Instant,
        made: u32,
        ended: Vec<u32>,
    }

    impl TestPool {
        fn new() -> Self {
            let quotas = "quota.q.spares = 2\nquota.m.memory = '1G'\nquota.s.sandboxes = 1";
            let config = Config { pool: LIMITS, ..toml::from_str(quotas).unwrap() };
            Self { inventory: Inventory::default(), config, now: Instant::now(), made: 0, ended: Vec::new() }
        }

        fn take(&mut self, spec: TestSpec) -> Option<u32> {
            self.inventory.take(spec, self.now)
        }

        fn refill(&mut self) {
            loop {
                self.ended.extend(self.inventory.take_surplus(&self.config, self.now));
                let Some(spec) = self.inventory.begin(&LIMITS) else { return };
                self.made += 1;
                let ready = Ready { spare: self.made, started: self.now, memory: 10 };
                self.inventory.finish(&spec, Some(ready), self.now);
            }
        }
    }

    #[test]
    fn each_miss_adds_a_spare_and_the_newest_is_taken() {
        let mut pool = TestPool::new();
        assert_eq!([pool.take(("a", 0)), pool.take(("a", 0))], [None, None]);
        pool.refill();
        assert_eq!(pool.take(("a", 0)), Some(2));
        pool.refill();
        assert_eq!(pool.inventory.size(), (2, 20));
    }

    #[test]
    fn the_pool_shrinks_to_the_demand_and_then_to_nothing() {
        let mut pool = TestPool::new();
        (0..3).for_each(|_| _ = pool.take(("a", 0)));
        pool.refill();
        for _ in 0..7 {
            pool.now += 10 * SECOND;
            pool.refill();
            assert!(pool.take(("a", 0)).is_some());
            pool.refill();
        }
        assert_eq!((pool.inventory.size().0, &pool.ended[..]), (1, &[1, 2][..]));
        pool.now += 60 * SECOND;
        pool.refill();
        assert!(pool.inventory.is_empty());
    }

    #[test]
    fn no_spare_from_an_earlier_config_is_used() {
        let mut pool = TestPool::new();
        pool.take(("a", 0));
        pool.take(("a", 0));
        pool.inventory.begin(&LIMITS);
        pool.inventory.finish(&("a", 0), Some(Ready { spare: 1, started: pool.now, memory: 10 }), pool.now);
        pool.inventory.begin(&LIMITS);
        assert_eq!(pool.take(("a", 1)), None);
        pool.inventory.finish(&("a", 0), Some(Ready { spare: 99, started: pool.now, memory: 10 }), pool.now);
        pool.refill();
        assert_eq!(pool.ended, [1, 99]);
    }

    #[test]
    fn spares_start_side_by_side_once_their_size_is_known_and_within_the_memory() {
        let mut pool = TestPool::new();
        (0..9).for_each(|_| _ = pool.take(("a", 0)));
        let begin_all = |pool: &mut TestPool| std::iter::from_fn(|| pool.inventory.begin(&LIMITS)).count();
        assert_eq!(begin_all(&mut pool), 1);
        pool.inventory.finish(&("a", 0), Some(Ready { spare: 1, started: pool.now, memory: 10 }), pool.now);
        assert_eq!(begin_all(&mut pool), 3);
    }

    #[test]
    fn warm_spares_need_no_miss_serve_any_owner_and_outlast_the_demand() {
        let mut pool = TestPool::new();
        pool.inventory.keep_warm(vec![(("*shared", 0), 2)], pool.now);
        pool.refill();
        assert_eq!([pool.take(("a-shared", 0)), pool.take(("b-shared", 1))], [Some(2), None]);
        pool.now += 100 * SECOND;
        pool.refill();
        assert_eq!((pool.inventory.count_of(OPERATOR), pool.ended.len()), (2, 0));
        pool.now += MAX_IDLE;
        pool.refill();
        assert_eq!((pool.inventory.count_of(OPERATOR), pool.ended.len()), (2, 2));
        pool.inventory.keep_warm(Vec::new(), pool.now);
        pool.refill();
        assert!(pool.inventory.is_empty());
    }

    #[test]
    fn a_failed_refill_is_not_repeated_until_the_next_miss() {
        let mut pool = TestPool::new();
        pool.take(("a", 0));
        assert!(pool.inventory.is_another_short("b") && !pool.inventory.is_another_short("a"));
        pool.inventory.begin(&LIMITS);
        pool.inventory.finish(&("a", 0), None, pool.now);
        assert_eq!(pool.inventory.begin(&LIMITS), None);
        pool.take(("a", 0));
        assert_eq!(pool.inventory.begin(&LIMITS), Some(("a", 0)));
    }

    #[test]
    fn an_owner_has_no_more_spares_than_its_quota_could_run_and_those_of_its_latest_template() {
        for (first, second, max) in [("q1", "q2", 2), ("m1", "m2", 2), ("s1", "s2", 1)] {
            let mut pool = TestPool::new();
            for template in [first, second] {
                pool.now += SECOND;
                (0..3).for_each(|_| _ = pool.take((template, 0)));
                pool.refill();
                assert_eq!(pool.inventory.size().0, max);
            }
            assert!(pool.take((first, 0)).is_none() && pool.take((second, 0)).is_some());
        }
    }

    #[test]
    fn an_owner_who_has_filled_the_pool_gives_way_and_owners_take_turns() {
        let mut pool = TestPool::new();
        for _ in 0..5 {
            for template in ["a1", "a2", "a3", "a1", "a2", "a3", "b", "b"] {
                pool.take((template, 0));
            }
            pool.refill();
            assert_eq!(["a", "b"].map(|owner| pool.inventory.count_of(owner)), [2, 2]);
        }

        let mut pool = TestPool::new();
        let served = [(); 4].map(|()| {
            for template in ["a1", "a2", "a3", "b"] {
                pool.take((template, 0));
            }
            pool.now += SECOND;
            let spec = pool.inventory.begin(&LIMITS).unwrap();
            pool.inventory.finish(&spec, None, pool.now);
            spec.owner().to_owned()
        });
        assert!(served.windows(2).all(|pair| pair[0] != pair[1]), "{served:?}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(14), ..Default::default() })]

        #[test]
        fn every_spare_is_used_or_ended_once_and_the_limits_hold(
            steps in prop::collection::vec((0..3usize, 0..2u8, 0..40u32, any::<bool>()), 0..80),
        ) {
            let mut pool = TestPool::new();
            for (template, revision, seconds, refills) in steps {
                pool.now += seconds * SECOND;
                let taken = pool.take((["a1", "a2", "q"][template], revision));
                pool.ended.extend(taken);
                if refills {
                    pool.refill();
                    prop_assert!(pool.inventory.size().1 <= LIMITS.memory.0);
                    prop_assert!(pool.inventory.count_of("q") <= 2);
                    prop_assert!(pool.inventory.0.values().all(|group| group.ready.len() <= LIMITS.spares));
                }
            }
            pool.ended.extend(pool.inventory.take_all());
            pool.ended.sort();
            prop_assert_eq!(pool.ended, Vec::from_iter(1..=pool.made));
        }
    }
}
