//! The warm pool: VMs that are restored ahead of the creates that will want them.
//!
//! A *spare* is a VM that was restored from a template's boot snapshot, has run a trivial command so that its
//! pages are mapped, and has its links open. A create that finds one only has to give it an identity. A VM that
//! has been a sandbox never comes back.
//!
//! The pool sizes itself, for each owner, template and size:
//!
//! - Each create that finds no spare raises the target by one, up to `[pool] spares`.
//! - Each spare that goes unused for `[pool] idle` is ended, and lowers the target by one.
//! - All spares together hold at most `[pool] memory`, and none is made while the host is short of room.
//! - A key's spares are at most its quota of `spares`, and no more than the rest of its quota could run. They are not
//!   taken from that rest, so they never cost it a create.
//! - Owners take turns at refills. When the pool is full, the owner who holds most of it gives way.
//!
//! One background task, [`Pool::maintain`], makes and ends spares one at a time. Spares have no records, so the
//! next supervisor removes any that it finds. `inventory` has the counting, and `spare` has the VMs.

mod inventory;
mod spare;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use airlock_common::OPERATOR;
use airlock_common::config::Config;
use airlock_common::home::Home;
use airlock_common::locks::lock;
use airlock_common::procfs;
use airlock_egress::Gateway;
use tokio::sync::{MutexGuard, Notify, watch};
use tokio::time::{sleep, timeout};

use self::inventory::{Inventory, Ready};
pub use self::spare::{Spare, SpareSpec};
use crate::account::{Meter, Resource};
use crate::monitor::Monitor;

const MIN_REFILL_DELAY: Duration = Duration::from_millis(20);
const MAX_REFILL_DELAY: Duration = Duration::from_millis(500);
const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// After this, a key's refill is given up as soon as another owner wants one.
const MAX_CONTESTED_REFILL: Duration = Duration::from_secs(20);

pub struct Pool {
    home: Home,
    gateway: Arc<Gateway>,
    monitor: Arc<Monitor>,
    inventory: Mutex<Inventory<SpareSpec, Spare>>,
    demand: Notify,
    /// How many callers want the pool to be empty.
    closers: watch::Sender<usize>,
    /// Whoever holds this may make spares and remove groups.
    maintaining: tokio::sync::Mutex<()>,
    last_refill_cpu_time: Mutex<Duration>,
}

/// While this is held, the pool stays empty.
pub struct Closed<'a> {
    pool: &'a Pool,
    _maintaining: Option<MutexGuard<'a, ()>>,
}

impl Drop for Closed<'_> {
    fn drop(&mut self) {
        self.pool.closers.send_modify(|count| *count -= 1);
    }
}

impl Pool {
    pub fn new(home: Home, gateway: Arc<Gateway>, monitor: Arc<Monitor>) -> Self {
        Self {
            home,
            gateway,
            monitor,
            inventory: Mutex::default(),
            demand: Notify::new(),
            closers: watch::Sender::default(),
            maintaining: Default::default(),
            last_refill_cpu_time: Mutex::default(),
        }
    }

    pub fn take(&self, spec: SpareSpec) -> Option<Spare> {
        let spare = lock(&self.inventory).take(spec, Instant::now());
        self.demand.notify_one();
        spare
    }

    /// Returns how many spares are ready, and the memory that they hold.
    pub fn size(&self) -> (usize, u64) {
        lock(&self.inventory).size()
    }

    pub fn templates_in_demand(&self) -> BTreeSet<String> {
        lock(&self.inventory).in_demand().map(|spec| spec.template.clone()).collect()
    }

    /// Ends every spare.
    pub async fn close(&self) -> Closed<'_> {
        self.closers.send_modify(|count| *count += 1);
        let mut closed = Closed { pool: self, _maintaining: None };
        closed._maintaining = Some(self.maintaining.lock().await);
        let spares = lock(&self.inventory).take_all();
        for spare in spares {
            spare.end().await;
        }
        closed
    }

    /// Refills and shrinks the pool, for as long as the supervisor runs.
    pub async fn maintain(self: Arc<Self>) {
        loop {
            if lock(&self.inventory).is_empty() {
                self.demand.notified().await;
            } else {
                let _ = timeout(CHECK_INTERVAL, self.demand.notified()).await;
            }
            sleep(self.refill_delay()).await;
            while self.maintain_once().await {}
        }
    }

    /// A create's first command comes at once, and a refill would slow it. The refill's cost tells how slow
    /// this host is.
    fn refill_delay(&self) -> Duration {
        (*lock(&self.last_refill_cpu_time) / 2).clamp(MIN_REFILL_DELAY, MAX_REFILL_DELAY)
    }

    /// Returns whether it made a spare.
    async fn maintain_once(&self) -> bool {
        let _maintaining = self.maintaining.lock().await;
        let config = Config::load(&self.home).unwrap_or_default();
        // No create may come in between and raise a target past a limit.
        let (surplus, wanted) = {
            let mut inventory = lock(&self.inventory);
            (inventory.take_surplus(&config, Instant::now()), inventory.next_to_make(config.pool))
        };
        for spare in surplus {
            spare.end().await;
        }
        let Some(spec) = wanted.filter(|_| self.host_has_room(&config)) else { return false };
        let began = Instant::now();
        let made = self.make_spare(&spec).await;
        let has_made_one = made.is_some();
        // An owner whose spares are slow to start lets the others go first for as long again.
        lock(&self.inventory).finish(&spec, made, Instant::now() + began.elapsed());
        has_made_one
    }

    async fn make_spare(&self, spec: &SpareSpec) -> Option<Ready<Spare>> {
        let started = Instant::now();
        let mut closers = self.closers.subscribe();
        let closing = async move { drop(closers.wait_for(|&count| count > 0).await) };
        let cancelled = async {
            tokio::select! {
                () = closing => {}
                () = self.holds_others_up(&spec.owner, started), if spec.owner != OPERATOR => {}
            }
        };
        let spare = Spare::start(&self.home, &self.gateway, spec, cancelled)
            .await
            .inspect_err(|error| tracing::info!(template = spec.template, "no spare was made: {error}"))
            .ok()?;
        let cpu_time = spare.cpu_time();
        *lock(&self.last_refill_cpu_time) = cpu_time;
        self.monitor.count_refill(cpu_time);
        Some(Ready { memory: spare.private_memory().unwrap_or(spec.machine.memory_bytes), spare, started })
    }

    /// A key's template can make its guest as slow to answer as it likes.
    async fn holds_others_up(&self, owner: &str, started: Instant) {
        sleep(MAX_CONTESTED_REFILL.saturating_sub(started.elapsed())).await;
        while !lock(&self.inventory).is_another_short(owner) {
            sleep(CHECK_INTERVAL).await;
        }
    }

    /// A spare never takes what would have admitted a sandbox.
    fn host_has_room(&self, config: &Config) -> bool {
        procfs::available_memory() / 2 > config.limits.free_memory.0
            && self.home.free_space().is_ok_and(|free| free / 2 > config.limits.free_disk.0)
    }
}

impl Meter for Pool {
    fn measure(&self, owner: &str, resource: Resource) -> u64 {
        if resource == Resource::Spares { lock(&self.inventory).count_of(owner) as u64 } else { 0 }
    }
}
