//! The warm pool: VMs that are restored ahead of the creates that will want them.
//!
//! Each miss adds one to the spares that are kept of that template and size. Each spare that goes unused
//! takes one away.

mod spare;

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::sync::{MutexGuard, Notify, watch};
use tokio::time::{Instant, sleep, timeout};

pub use self::spare::{Recipe, Spare};
use crate::config::{self, Config};
use crate::locks::lock;
use crate::supervisor::Host;
use crate::{files, procfs};

const SHORTEST_HEAD_START: Duration = Duration::from_millis(20);
const LONGEST_HEAD_START: Duration = Duration::from_millis(500);
/// An agent thaws its workload by itself after ten minutes, which a spare must not live to see.
const LONGEST_IDLE: Duration = Duration::from_secs(480);
const BETWEEN_CHECKS: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Pool {
    /// By their snapshots' folders.
    shelves: Mutex<HashMap<PathBuf, Shelf>>,
    demand: Notify,
    /// How many want the pool to be empty.
    closures: watch::Sender<usize>,
    tending: tokio::sync::Mutex<()>,
    /// The CPU time of the last refill.
    refill: Mutex<Duration>,
}

struct Shelf {
    recipe: Recipe,
    /// Oldest first.
    ready: VecDeque<Spare>,
    /// Made under an earlier config.
    outdated: Vec<Spare>,
    target: usize,
    last_wanted: Instant,
    /// The memory of the last one made.
    cost: u64,
}

/// While this is held, the pool stays empty.
pub struct Closed<'a> {
    pool: &'a Pool,
    _tending: Option<MutexGuard<'a, ()>>,
}

impl Drop for Closed<'_> {
    fn drop(&mut self) {
        self.pool.closures.send_modify(|count| *count -= 1);
    }
}

impl Pool {
    /// The newest spare, so that those which demand doesn't reach grow old.
    pub fn take(&self, recipe: Recipe) -> Option<Spare> {
        let mut shelves = lock(&self.shelves);
        let shelf = shelves.entry(recipe.snapshot.clone()).or_insert_with(|| Shelf {
            recipe: recipe.clone(),
            ready: VecDeque::new(),
            outdated: Vec::new(),
            target: 0,
            last_wanted: Instant::now(),
            cost: 0,
        });
        if !Arc::ptr_eq(&shelf.recipe.vmm, &recipe.vmm) {
            shelf.outdated.extend(shelf.ready.drain(..));
        }
        let spare = shelf.ready.pop_back();
        (shelf.recipe, shelf.last_wanted) = (recipe, Instant::now());
        shelf.target += usize::from(spare.is_none());
        self.demand.notify_one();
        spare
    }

    /// How many spares are ready, and the memory that they hold.
    pub fn size(&self) -> (usize, u64) {
        let shelves = lock(&self.shelves);
        shelves
            .values()
            .flat_map(|shelf| &shelf.ready)
            .fold((0, 0), |(count, memory), spare| (count + 1, memory + spare.memory))
    }

    /// Those that are in demand.
    pub fn templates(&self) -> BTreeSet<String> {
        lock(&self.shelves)
            .values()
            .filter(|shelf| shelf.target > 0)
            .map(|shelf| shelf.recipe.template.clone())
            .collect()
    }

    /// Ends every spare.
    pub async fn close(&self) -> Closed<'_> {
        self.closures.send_modify(|count| *count += 1);
        let mut closed = Closed { pool: self, _tending: None };
        closed._tending = Some(self.tending.lock().await);
        let shelves = std::mem::take(&mut *lock(&self.shelves));
        for spare in shelves.into_values().flat_map(|shelf| shelf.ready.into_iter().chain(shelf.outdated)) {
            spare.end().await;
        }
        closed
    }

    /// Refills and shrinks the pool, one VM at a time.
    pub async fn tend(host: Arc<Host>) {
        let pool = &host.pool;
        loop {
            if lock(&pool.shelves).is_empty() {
                pool.demand.notified().await;
            } else {
                let _ = timeout(BETWEEN_CHECKS, pool.demand.notified()).await;
            }
            sleep(pool.head_start()).await;
            while pool.tend_once(&host).await {}
        }
    }

    /// A create's first command comes at once, and a refill would slow it. The refill's cost tells how slow
    /// this host is.
    fn head_start(&self) -> Duration {
        (*lock(&self.refill) / 2).clamp(SHORTEST_HEAD_START, LONGEST_HEAD_START)
    }

    /// Returns whether it made a spare.
    async fn tend_once(&self, host: &Host) -> bool {
        let _tending = self.tending.lock().await;
        let config = Config::load(&host.home).unwrap_or_default();
        for spare in self.take_surplus(config.pool) {
            spare.end().await;
        }
        let Some(recipe) = self.most_needed(config.pool).filter(|_| host_has_room(host, &config)) else {
            return false;
        };
        let mut closures = self.closures.subscribe();
        let unwanted = async move { drop(closures.wait_for(|&count| count > 0).await) };
        let made = Spare::make(host, &recipe, unwanted).await;
        let mut shelves = lock(&self.shelves);
        let shelf = shelves.get_mut(&recipe.snapshot).expect("only whoever is tending removes a shelf");
        match made {
            Ok(spare) => {
                let refill = spare.cpu_time();
                *lock(&self.refill) = refill;
                host.monitor.count_refill(refill);
                shelf.cost = spare.memory;
                if Arc::ptr_eq(&shelf.recipe.vmm, &recipe.vmm) {
                    shelf.ready.push_back(spare);
                } else {
                    shelf.outdated.push(spare);
                }
                true
            }
            Err(error) => {
                tracing::info!(template = recipe.template, "no spare was made: {error}");
                shelf.target = shelf.ready.len();
                false
            }
        }
    }

    fn take_surplus(&self, limits: config::Pool) -> Vec<Spare> {
        let (idle, mut held) = (limits.idle.0.min(LONGEST_IDLE), self.size().1);
        let mut surplus = Vec::new();
        lock(&self.shelves).retain(|_, shelf| {
            surplus.append(&mut shelf.outdated);
            let is_wanted = shelf.last_wanted.elapsed() < idle;
            shelf.target = if is_wanted { shelf.target.min(limits.spares) } else { 0 };
            while let Some(oldest) = shelf.ready.front() {
                if oldest.made.elapsed() < idle
                    && held <= limits.memory.0
                    && shelf.ready.len() <= shelf.target
                {
                    break;
                }
                shelf.target = shelf.target.min(shelf.ready.len() - 1);
                held = held.saturating_sub(oldest.memory);
                surplus.extend(shelf.ready.pop_front());
            }
            is_wanted
        });
        surplus
    }

    /// Of the shelves that are short and whose next spare would fit, the emptiest.
    fn most_needed(&self, limits: config::Pool) -> Option<Recipe> {
        let held = self.size().1;
        let shelves = lock(&self.shelves);
        let short = shelves
            .values()
            .filter(|shelf| shelf.ready.len() < shelf.target && held + shelf.cost < limits.memory.0);
        short.min_by_key(|shelf| shelf.ready.len()).map(|shelf| shelf.recipe.clone())
    }
}

/// A spare never takes what would have admitted a sandbox.
fn host_has_room(host: &Host, config: &Config) -> bool {
    procfs::available_memory() / 2 > config.limits.free_memory.0
        && files::free_space(host.home.path()).is_ok_and(|free| free / 2 > config.limits.free_disk.0)
}
