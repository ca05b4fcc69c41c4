//! Counts the pool's spares, and decides which to make and which to end. No I/O happens here.

use std::collections::{HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use airlock_common::config;

/// An agent thaws its workload by itself after ten minutes, which a spare must not live to see.
const MAX_IDLE: Duration = Duration::from_secs(480);

/// Says what a spare is made from.
pub trait Spec: Clone {
    /// Spares with the same key are counted together.
    fn key(&self) -> &Path;
    /// This is false once the config has changed how such a spare would be made.
    fn is_interchangeable(&self, other: &Self) -> bool;
}

pub struct Ready<T> {
    pub spare: T,
    pub started: Instant,
    /// The memory that the spare shares with no other VM.
    pub memory: u64,
}

/// The spares of one template and size.
struct Group<S, T> {
    spec: S,
    /// The oldest comes first.
    ready: VecDeque<Ready<T>>,
    /// These were made under an earlier config, and wait to be ended.
    outdated: Vec<T>,
    target: usize,
    last_wanted: Instant,
    /// The last spare's memory is the estimate for the next.
    expected_memory: u64,
}

pub struct Inventory<S, T>(HashMap<PathBuf, Group<S, T>>);

impl<S, T> Default for Inventory<S, T> {
    fn default() -> Self {
        Self(HashMap::new())
    }
}

impl<S: Spec, T> Inventory<S, T> {
    /// Takes the newest spare, so that those which demand doesn't reach grow old.
    pub fn take(&mut self, spec: S, now: Instant) -> Option<T> {
        let group = self.0.entry(spec.key().into()).or_insert_with(|| Group {
            spec: spec.clone(),
            ready: VecDeque::new(),
            outdated: Vec::new(),
            target: 0,
            last_wanted: now,
            expected_memory: 0,
        });
        if !group.spec.is_interchangeable(&spec) {
            group.outdated.extend(group.ready.drain(..).map(|ready| ready.spare));
        }
        let taken = group.ready.pop_back();
        group.spec = spec;
        group.last_wanted = now;
        group.target += usize::from(taken.is_none());
        taken.map(|ready| ready.spare)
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
        self.0.values().filter(|group| group.target > 0).map(|group| &group.spec)
    }

    /// Picks the emptiest of the groups that are short, and whose next spare would fit.
    pub fn next_to_make(&self, limits: config::Pool) -> Option<S> {
        let held = self.size().1;
        let is_short = |group: &&Group<S, T>| {
            group.ready.len() < group.target && held + group.expected_memory < limits.memory.0
        };
        self.0.values().filter(is_short).min_by_key(|group| group.ready.len()).map(|group| group.spec.clone())
    }

    /// Takes in what became of a spec from [`Self::next_to_make`]. A failure stops refills until the next miss.
    pub fn finish(&mut self, spec: &S, made: Option<Ready<T>>) {
        let group = self.0.get_mut(spec.key()).expect("no group is removed during a refill");
        let Some(ready) = made else {
            group.target = group.ready.len();
            return;
        };
        group.expected_memory = ready.memory;
        if group.spec.is_interchangeable(spec) {
            group.ready.push_back(ready);
        } else {
            group.outdated.push(ready.spare);
        }
    }

    /// Removes the spares that are outdated, too old, or over a limit.
    pub fn take_surplus(&mut self, limits: config::Pool, now: Instant) -> Vec<T> {
        let max_idle = limits.idle.0.min(MAX_IDLE);
        let mut held = self.size().1;
        let mut surplus = Vec::new();
        self.0.retain(|_, group| {
            surplus.append(&mut group.outdated);
            let is_wanted = now - group.last_wanted < max_idle;
            group.target = if is_wanted { group.target.min(limits.spares) } else { 0 };
            while let Some(oldest) = group.ready.front() {
                let is_fresh = now - oldest.started < max_idle;
                if is_fresh && held <= limits.memory.0 && group.ready.len() <= group.target {
                    break;
                }
                group.target = group.target.min(group.ready.len() - 1);
                held = held.saturating_sub(oldest.memory);
                surplus.extend(group.ready.pop_front().map(|ready| ready.spare));
            }
            is_wanted
        });
        surplus
    }

    pub fn take_all(&mut self) -> Vec<T> {
        let spares =
            |group: Group<S, T>| group.ready.into_iter().map(|ready| ready.spare).chain(group.outdated);
        self.0.drain().flat_map(|(_, group)| spares(group)).collect()
    }
}

#[cfg(test)]
mod tests {
    use airlock_common::config::{Bytes, Time};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A template, and the revision of the config.
    type TestSpec = (&'static str, u8);

    impl Spec for TestSpec {
        fn key(&self) -> &Path {
            Path::new(self.0)
        }

        fn is_interchangeable(&self, other: &Self) -> bool {
            self == other
        }
    }

    const SECOND: Duration = Duration::from_secs(1);
    const LIMITS: config::Pool =
        config::Pool { memory: Bytes(45), spares: 3, idle: Time(Duration::from_secs(60)) };

    /// Each spare is a serial number, and holds 10 bytes.
    struct TestPool {
        inventory: Inventory<TestSpec, u32>,
        now: Instant,
        made: u32,
        ended: Vec<u32>,
    }

    impl TestPool {
        fn new() -> Self {
            Self { inventory: Inventory::default(), now: Instant::now(), made: 0, ended: Vec::new() }
        }

        fn take(&mut self, spec: TestSpec) -> Option<u32> {
            self.inventory.take(spec, self.now)
        }

        fn refill(&mut self) {
            loop {
                self.ended.extend(self.inventory.take_surplus(LIMITS, self.now));
                let Some(spec) = self.inventory.next_to_make(LIMITS) else { return };
                self.made += 1;
                self.inventory.finish(&spec, Some(Ready { spare: self.made, started: self.now, memory: 10 }));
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
        pool.refill();
        assert_eq!(pool.take(("a", 1)), None);
        pool.inventory.finish(&("a", 0), Some(Ready { spare: 99, started: pool.now, memory: 10 }));
        pool.refill();
        assert_eq!(pool.ended, [1, 99]);
    }

    #[test]
    fn a_failed_refill_is_not_repeated_until_the_next_miss() {
        let mut pool = TestPool::new();
        pool.take(("a", 0));
        pool.inventory.finish(&("a", 0), None);
        assert_eq!(pool.inventory.next_to_make(LIMITS), None);
        pool.take(("a", 0));
        assert_eq!(pool.inventory.next_to_make(LIMITS), Some(("a", 0)));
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
                let taken = pool.take((["a", "b", "c"][template], revision));
                pool.ended.extend(taken);
                if refills {
                    pool.refill();
                    prop_assert!(pool.inventory.size().1 <= LIMITS.memory.0);
                    prop_assert!(pool.inventory.0.values().all(|group| group.ready.len() <= LIMITS.spares));
                }
            }
            pool.ended.extend(pool.inventory.take_all());
            pool.ended.sort();
            prop_assert_eq!(pool.ended, Vec::from_iter(1..=pool.made));
        }
    }
}
