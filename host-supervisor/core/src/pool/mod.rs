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
//! - The spares of `[pool] warm` are there with no miss. They are the operator's, and any owner may take one.
//!
//! So the target settles at the number of creates that come during one refill. [`Pool::maintain`] starts all that are
//! missing side by side, up to one for each CPU. Spares have no records, so the next supervisor removes any that it
//! finds. `inventory` has the counting, and `spare` has the VMs.

mod inventory;
mod spare;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use airlock_common::config::Config;
use airlock_common::home::Home;
use airlock_common::locks::lock;
use airlock_common::procfs;
use airlock_egress::Gateway;
use tokio::sync::{Notify, Semaphore, SemaphorePermit, watch};
use tokio::time::{sleep, timeout};

use self::inventory::{Inventory, Ready};
pub use self::spare::{Spare, SpareSpec};
use crate::account::{Meter, Resource, has_room_to_spare};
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
    /// Each refill holds one permit, and whoever empties the pool holds all.
    slots: Arc<Semaphore>,
    slot_count: u32,
    last_refill_cpu_time: Mutex<Duration>,
}

/// While this is held, the pool stays empty.
pub struct Closed<'a> {
    pool: &'a Pool,
    _slots: Option<SemaphorePermit<'a>>,
}

impl Drop for Closed<'_> {
    fn drop(&mut self) {
        self.pool.closers.send_modify(|count| *count -= 1);
    }
}

impl Pool {
    pub fn new(home: Home, gateway: Arc<Gateway>, monitor: Arc<Monitor>) -> Self {
        let slot_count = procfs::cpus() as u32;
        Self {
            home,
            gateway,
            monitor,
            inventory: Mutex::default(),
            demand: Notify::new(),
            closers: watch::Sender::default(),
            slots: Arc::new(Semaphore::new(slot_count as usize)),
            slot_count,
            last_refill_cpu_time: Mutex::default(),
        }
    }

    pub fn take(&self, spec: SpareSpec) -> Option<Spare> {
        let spare = lock(&self.inventory).take(spec, Instant::now());
        self.demand.notify_one();
        spare
    }

    pub fn keep_warm(&self, wanted: Vec<(SpareSpec, usize)>) {
        let has_any = !wanted.is_empty();
        lock(&self.inventory).keep_warm(wanted, Instant::now());
        if has_any {
            self.demand.notify_one();
        }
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
        let mut closed = Closed { pool: self, _slots: None };
        closed._slots = self.slots.acquire_many(self.slot_count).await.ok();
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

    /// Ends what is surplus, and begins one refill. Returns whether there may be more to do.
    async fn maintain_once(self: &Arc<Self>) -> bool {
        let Ok(slot) = self.slots.clone().acquire_owned().await else { return false };
        let config = Config::load(&self.home).unwrap_or_default();
        // A spare never takes what would have admitted a sandbox.
        let has_room = has_room_to_spare(&self.home, &config.limits);
        // No create may come in between and raise a target past a limit.
        let (surplus, wanted) = {
            let mut inventory = lock(&self.inventory);
            let surplus = inventory.take_surplus(&config, Instant::now());
            (surplus, has_room.then(|| inventory.begin(&config.pool)).flatten())
        };
        for spare in surplus {
            spare.end().await;
        }
        let Some(spec) = wanted else { return false };
        let pool = self.clone();
        tokio::spawn(async move {
            let began = Instant::now();
            let made = pool.make_spare(&spec).await;
            // An owner whose spares are slow to start lets the others go first for as long again.
            lock(&pool.inventory).finish(&spec, made, Instant::now() + began.elapsed());
            drop(slot);
            pool.demand.notify_one();
        });
        true
    }

    async fn make_spare(&self, spec: &SpareSpec) -> Option<Ready<Spare>> {
        let started = Instant::now();
        let mut closers = self.closers.subscribe();
        let closing = async move { drop(closers.wait_for(|&count| count > 0).await) };
        let cancelled = async {
            tokio::select! {
                () = closing => {}
                () = self.holds_others_up(&spec.owner, started), if !spec.is_trusted => {}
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
}

impl Meter for Pool {
    fn measure(&self, owner: &str, resource: Resource) -> u64 {
        if resource == Resource::Spares { lock(&self.inventory).count_of(owner) as u64 } else { 0 }
    }
}
