//! Builds that a client registers, starts, and then polls. They are kept in memory only.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use airlock_common::error::{Result, error};
use airlock_common::locks::{KeyedLocks, lock};
use airlock_common::{ids, units};
use airlock_vmm::Size;
use tokio::sync::{Notify, watch};

use crate::account::RETRY_AFTER;

/// These are for each owner. Builds that run or are queued are remembered too.
const MAX_REMEMBERED: usize = 64;
const MAX_QUEUED: usize = 64;
/// This is for the recipes of the builds that run or are queued.
const MAX_RECIPE_BYTES: usize = 64 << 20;
/// Beyond this, the logs of the builds that ended first are emptied.
const MAX_REMEMBERED_LOG_BYTES: usize = 16 << 20;

const MAX_LOG_BYTES: usize = 2 << 20;

pub struct BuildJob {
    /// This is 32 hex digits.
    pub id: String,
    pub name: String,
    /// The names that the template gets once it is built.
    pub aliases: BTreeSet<String>,
    pub size: Size,
    pub created_ms: u64,
    owner: String,
    status: Mutex<BuildStatus>,
    stop: Notify,
}

#[derive(Default)]
pub struct BuildStatus {
    pub phase: BuildPhase,
    /// When the phase began.
    pub updated_ms: u64,
    /// Each line has its time, in Unix milliseconds.
    pub log: Vec<(u64, String)>,
    log_bytes: usize,
    recipe_bytes: usize,
    /// It waits for its turn or for room, and so can be stopped.
    is_queued: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub enum BuildPhase {
    /// The client has not started it.
    #[default]
    Waiting,
    /// It runs, or is queued.
    Building,
    Ready,
    Failed(String),
}

impl BuildStatus {
    pub fn ready() -> Self {
        Self { phase: BuildPhase::Ready, ..Self::default() }
    }
}

impl BuildJob {
    pub fn with_status<T>(&self, read: impl FnOnce(&BuildStatus) -> T) -> T {
        read(&lock(&self.status))
    }

    fn is_building(&self) -> bool {
        lock(&self.status).phase == BuildPhase::Building
    }

    fn set_phase(&self, phase: BuildPhase) {
        let mut status = lock(&self.status);
        status.is_queued = phase == BuildPhase::Building;
        status.phase = phase;
        status.updated_ms = units::now_ms();
    }

    fn leave_queue(&self) -> bool {
        std::mem::take(&mut lock(&self.status).is_queued)
    }

    /// Waits for all that the build needs before it begins. After that it can't be stopped.
    pub(super) async fn unless_stopped<T>(&self, waiting: impl Future<Output = T>) -> Option<T> {
        tokio::select! {
            outcome = waiting => self.leave_queue().then_some(outcome),
            () = self.stop.notified() => None,
        }
    }

    pub(super) fn log(&self, line: String) {
        let mut status = lock(&self.status);
        status.log_bytes += line.len() + size_of::<(u64, String)>();
        if status.log_bytes <= MAX_LOG_BYTES {
            status.log.push((units::now_ms(), line));
        }
    }
}

#[derive(Default)]
struct Jobs {
    /// These are in the order of their last change of phase, so those that are building form the queue.
    all: Vec<Arc<BuildJob>>,
    /// How many of an owner's builds run at once, as the config said at the last start.
    max_running: usize,
}

impl Jobs {
    fn building<'a>(&'a self, owner: &'a str) -> impl Iterator<Item = &'a Arc<BuildJob>> {
        self.all.iter().filter(move |job| job.owner == owner && job.is_building())
    }

    fn has_turn(&self, job: &BuildJob) -> bool {
        self.building(&job.owner).take(self.max_running).any(|other| other.id == job.id)
    }

    fn advance(&mut self, job: &Arc<BuildJob>, phase: BuildPhase) {
        job.set_phase(phase);
        self.all.retain(|other| other.id != job.id);
        self.all.push(job.clone());
        let is_idle = |other: &Arc<BuildJob>| other.owner == job.owner && !other.is_building();
        if self.all.iter().filter(|other| is_idle(other)).count() > MAX_REMEMBERED
            && let Some(stalest) = self.all.iter().position(is_idle)
        {
            self.all.remove(stalest);
        }
        let mut log_bytes = 0;
        for other in self.all.iter().rev().filter(|other| is_idle(other)) {
            let mut status = lock(&other.status);
            log_bytes += status.log_bytes.min(MAX_LOG_BYTES);
            if log_bytes > MAX_REMEMBERED_LOG_BYTES {
                status.log = Vec::new();
            }
        }
    }
}

#[derive(Default)]
pub struct BuildJobs {
    jobs: watch::Sender<Jobs>,
    /// The build that is next to get room holds its owner's lock.
    pub(super) admitting: KeyedLocks,
}

impl BuildJobs {
    pub fn add(&self, owner: &str, name: &str, aliases: BTreeSet<String>, size: Size) -> Arc<BuildJob> {
        let job = Arc::new(BuildJob {
            id: hex::encode(ids::random::<16>()),
            name: name.into(),
            aliases,
            size,
            created_ms: units::now_ms(),
            owner: owner.into(),
            status: Mutex::default(),
            stop: Notify::new(),
        });
        self.jobs.send_modify(|jobs| jobs.advance(&job, BuildPhase::Waiting));
        job
    }

    pub fn of(&self, owner: &str) -> Vec<Arc<BuildJob>> {
        self.jobs.borrow().all.iter().filter(|job| job.owner == owner).cloned().collect()
    }

    /// Stops a template's queued builds, and forgets the others that don't run. Returns whether there were any.
    pub fn forget(&self, owner: &str, name: &str) -> bool {
        self.jobs.send_if_modified(|jobs| {
            let before = jobs.all.len();
            jobs.all.retain(|job| job.owner != owner || job.name != name || job.is_building());
            let stopped: Vec<_> =
                jobs.building(owner).filter(|job| job.name == name && job.leave_queue()).collect();
            stopped.iter().for_each(|job| job.stop.notify_one());
            jobs.all.len() < before || !stopped.is_empty()
        })
    }

    /// Puts a build at the end of its owner's queue, where it stays until [`Self::finish`].
    pub fn enqueue(&self, job: &Arc<BuildJob>, recipe_bytes: usize, max_running: usize) -> Result<()> {
        let mut outcome = Ok(());
        self.jobs.send_modify(|jobs| {
            jobs.max_running = max_running;
            let ahead = jobs.building(&job.owner).count();
            let held: usize = jobs.building(&job.owner).map(|other| lock(&other.status).recipe_bytes).sum();
            outcome = if job.with_status(|status| status.phase != BuildPhase::Waiting) {
                Err(error!(Refused, "the build has started already; request another"))
            } else if recipe_bytes > MAX_RECIPE_BYTES {
                Err(error!(Invalid, "the build has too many steps; join some of them"))
            } else if held + recipe_bytes > MAX_RECIPE_BYTES {
                let refusal = error!(
                    Exhausted,
                    "the maximum number of concurrent builds with so many steps has been reached; wait for one to end"
                );
                Err(refusal.with_retry_after(RETRY_AFTER))
            } else if ahead >= max_running.saturating_add(MAX_QUEUED) {
                // Harbor waits only if it finds the words "maximum number of concurrent".
                let refusal = error!(
                    Exhausted,
                    "the maximum number of concurrent builds ({max_running}) has been reached, and \
                     {MAX_QUEUED} more are queued; wait for one to end"
                );
                Err(refusal.with_retry_after(RETRY_AFTER))
            } else {
                if ahead >= max_running {
                    job.log(format!(
                        "queued, with {ahead} ahead of it; a key's builds run {max_running} at a time"
                    ));
                }
                lock(&job.status).recipe_bytes = recipe_bytes;
                jobs.advance(job, BuildPhase::Building);
                Ok(())
            };
        });
        outcome
    }

    pub async fn wait_for_turn(&self, job: &BuildJob) {
        let _ = self.jobs.subscribe().wait_for(|jobs| jobs.has_turn(job)).await;
    }

    pub fn finish(&self, job: &Arc<BuildJob>, outcome: Result<(), String>) {
        let phase = outcome.map_or_else(BuildPhase::Failed, |()| BuildPhase::Ready);
        self.jobs.send_modify(|jobs| jobs.advance(job, phase));
    }
}

#[test]
fn one_owners_builds_queue_in_order_are_bounded_and_cost_another_nothing() {
    let jobs = BuildJobs::default();
    let add = |owner| jobs.add(owner, "app", BTreeSet::new(), Size::default());
    let has_turn = |job: &Arc<BuildJob>| jobs.jobs.borrow().has_turn(job);
    let other = add("b");
    let registered_first = add("a");
    let mut queue: Vec<_> = (0..3).map(|_| add("a")).chain([registered_first]).collect();
    queue.iter().try_for_each(|job| jobs.enqueue(job, 0, 2)).unwrap();
    while queue.len() < 2 + MAX_QUEUED {
        queue.push(add("a"));
        jobs.enqueue(&queue[queue.len() - 1], 0, 2).unwrap();
    }
    let refusal = jobs.enqueue(&add("a"), 0, 2).unwrap_err();
    assert!(refusal.to_string().contains("maximum number of concurrent") && refusal.retry_after().is_some());
    (0..2 * MAX_REMEMBERED).for_each(|_| _ = add("a"));
    assert_eq!(jobs.of("a").len(), MAX_REMEMBERED + queue.len());

    jobs.enqueue(&other, 0, 2).unwrap();
    assert!(has_turn(&other) && jobs.enqueue(&other, 0, 2).is_err());
    for (at, job) in queue.iter().enumerate() {
        assert!(queue.iter().enumerate().all(|(place, job)| has_turn(job) == (at..at + 2).contains(&place)));
        assert_eq!(job.with_status(|status| status.log.len()), usize::from(at >= 2));
        jobs.finish(job, Ok(()));
        add("a");
        assert!(jobs.of("a").iter().any(|known| known.id == job.id));
    }
    assert_eq!((jobs.of("a").len(), jobs.of("b").len()), (MAX_REMEMBERED, 1));
}

#[test]
fn one_owners_recipes_and_logs_are_bounded() {
    let jobs = BuildJobs::default();
    let add = |owner| jobs.add(owner, "app", BTreeSet::new(), Size::default());
    let refusal = |bytes| jobs.enqueue(&add("a"), bytes, 2).unwrap_err();
    assert_eq!(refusal(MAX_RECIPE_BYTES + 1).retry_after(), None);
    let all: Vec<_> = (0..20).map(|_| add("a")).collect();
    for job in &all {
        jobs.enqueue(job, MAX_RECIPE_BYTES, 2).unwrap();
        assert!(refusal(1).retry_after().is_some());
        job.log("x".repeat(MAX_LOG_BYTES - 100));
        jobs.finish(job, Ok(()));
    }
    let has_log: Vec<_> = all.iter().map(|job| job.with_status(|status| !status.log.is_empty())).collect();
    assert_eq!(has_log, [&[false; 12][..], &[true; 8]].concat());
}
