//! Builds that a client registers, starts, and then polls. They are kept in memory only.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Mutex};

use airlock_common::locks::lock;
use airlock_common::{ids, units};
use airlock_vmm::Size;

/// These two are for each owner. Only the newest builds are remembered.
const MAX_REMEMBERED: usize = 64;
const MAX_RUNNING: usize = 8;
const MAX_LOG_BYTES: usize = 2 << 20;

pub struct BuildJob {
    /// This is 32 hex digits.
    pub id: String,
    pub name: String,
    /// The names that the template gets once it is built.
    pub(super) aliases: BTreeSet<String>,
    pub(super) size: Size,
    owner: String,
    status: Mutex<BuildStatus>,
}

#[derive(Default)]
pub struct BuildStatus {
    pub phase: BuildPhase,
    /// Each line has its time, in Unix milliseconds.
    pub log: Vec<(u64, String)>,
    log_bytes: usize,
}

#[derive(Default, PartialEq)]
pub enum BuildPhase {
    #[default]
    Waiting,
    Building,
    Ready,
    Failed(String),
}

#[derive(Debug, PartialEq)]
pub enum StartRefusal {
    TooManyRunning { max: usize },
    AlreadyStarted,
}

impl BuildJob {
    pub fn with_status<T>(&self, read: impl FnOnce(&BuildStatus) -> T) -> T {
        read(&lock(&self.status))
    }

    fn is_running(&self) -> bool {
        lock(&self.status).phase == BuildPhase::Building
    }

    pub(super) fn log(&self, line: String) {
        let mut status = lock(&self.status);
        status.log_bytes += line.len() + size_of::<(u64, String)>();
        if status.log_bytes <= MAX_LOG_BYTES {
            status.log.push((units::now_ms(), line));
        }
    }

    pub(super) fn finish(&self, outcome: Result<(), String>) {
        lock(&self.status).phase = outcome.map_or_else(BuildPhase::Failed, |()| BuildPhase::Ready);
    }
}

/// The oldest comes first.
#[derive(Default)]
pub struct BuildJobs(Mutex<VecDeque<Arc<BuildJob>>>);

impl BuildJobs {
    pub fn add(&self, owner: &str, name: &str, aliases: BTreeSet<String>, size: Size) -> Arc<BuildJob> {
        let id = hex::encode(ids::random::<16>());
        let job = Arc::new(BuildJob {
            id,
            name: name.into(),
            aliases,
            size,
            owner: owner.into(),
            status: Mutex::default(),
        });
        let mut jobs = lock(&self.0);
        if jobs.iter().filter(|job| job.owner == owner).count() >= MAX_REMEMBERED
            && let Some(oldest) = jobs.iter().position(|job| job.owner == owner && !job.is_running())
        {
            jobs.remove(oldest);
        }
        jobs.push_back(job.clone());
        job
    }

    pub fn of(&self, owner: &str) -> Vec<Arc<BuildJob>> {
        lock(&self.0).iter().filter(|job| job.owner == owner).cloned().collect()
    }

    pub fn mark_started(&self, job: &BuildJob) -> Result<(), StartRefusal> {
        let jobs = lock(&self.0);
        if jobs.iter().filter(|other| other.owner == job.owner && other.is_running()).count() >= MAX_RUNNING {
            return Err(StartRefusal::TooManyRunning { max: MAX_RUNNING });
        }
        let phase = &mut lock(&job.status).phase;
        if *phase != BuildPhase::Waiting {
            return Err(StartRefusal::AlreadyStarted);
        }
        *phase = BuildPhase::Building;
        Ok(())
    }
}

#[test]
fn one_owners_builds_are_bounded_and_cost_another_nothing() {
    let jobs = BuildJobs::default();
    let add = |owner| jobs.add(owner, "app", BTreeSet::new(), Size::default());
    let other = add("b");
    let running: Vec<_> = (0..MAX_RUNNING).map(|_| add("a")).collect();
    running.iter().try_for_each(|job| jobs.mark_started(job)).unwrap();
    (0..2 * MAX_REMEMBERED).for_each(|_| _ = add("a"));
    assert_eq!(jobs.mark_started(&add("a")), Err(StartRefusal::TooManyRunning { max: MAX_RUNNING }));
    assert_eq!((jobs.of("a").len(), &jobs.of("a")[0].id), (MAX_REMEMBERED, &running[0].id));
    assert_eq!((jobs.of("b").len(), jobs.mark_started(&other)), (1, Ok(())));
    assert_eq!(jobs.mark_started(&other), Err(StartRefusal::AlreadyStarted));
}
