//! Brings into the history what no client sees: the exits of detached commands, and traced processes.
//!
//! Each is a call that the agent answers only when it has something to tell, so an idle guest stays idle.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use airlock_common::error::Result;
use airlock_common::locks::lock;
use airlock_common::refusal::OLD_AGENT;
use airlock_protocol::guest::{Empty, ProcessInfo, Request, TraceRequest, WaitRequest, reply, request};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::link::Guest;
use crate::history::Recorder;

/// However quickly a guest answers, it is asked no more often.
const MIN_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const CATCH_UP_DEADLINE: Duration = Duration::from_secs(2);
/// An honest agent sends fewer in one reply.
const MAX_EXECUTIONS: usize = 1024;

/// It follows one VM, until it is dropped.
pub(crate) struct Follower {
    _tasks: JoinSet<()>,
    trace: Option<Arc<Trace>>,
}

impl Follower {
    /// A guest that `is_restored` may run commands that the recorder doesn't know.
    pub fn start(guest: &Arc<Guest>, recorder: &Arc<Recorder>, is_restored: bool, traces: bool) -> Self {
        guest.recorder.get_or_init(|| recorder.clone());
        let mut tasks = JoinSet::new();
        tasks.spawn(follow_exits(guest.clone(), recorder.clone(), is_restored));
        let trace = traces.then(|| {
            Arc::new(Trace { guest: guest.clone(), recorder: recorder.clone(), next: Mutex::new(0) })
        });
        if let Some(trace) = trace.clone() {
            tasks.spawn(async move { trace.follow().await });
        }
        Self { _tasks: tasks, trace }
    }

    /// Fetches the newest traced processes, which would go with the VM, or be repeated by each restore of it.
    pub async fn catch_up(&self) {
        let Some(trace) = &self.trace else { return };
        // The second call acknowledges what the first one brought.
        let fetching = async { trace.fetch(false).await.and(trace.fetch(false).await) };
        let _ = timeout(CATCH_UP_DEADLINE, fetching).await;
    }
}

/// `None` means that the agent doesn't know the request.
async fn list(guest: &Guest, kind: request::Kind) -> Result<Option<Vec<ProcessInfo>>> {
    match guest.call(Request { id: String::new(), kind: Some(kind) }).await?.kind {
        Some(reply::Kind::Processes(list)) => Ok(Some(list.processes)),
        _ => Ok(None),
    }
}

async fn follow_exits(guest: Arc<Guest>, recorder: Arc<Recorder>, is_restored: bool) {
    if is_restored {
        let listing = async {
            list(&guest, request::Kind::Processes(Empty {})).await.ok().flatten().unwrap_or_default()
        };
        recorder.adopt_commands(listing).await;
    }
    loop {
        let (jobs, more_detached) = recorder.detached_commands().await;
        let earliest_next = Instant::now() + MIN_INTERVAL;
        let answer = tokio::select! {
            answer = list(&guest, request::Kind::Wait(WaitRequest { jobs: jobs.clone() })) => Some(answer),
            () = more_detached => None,
        };
        match answer {
            Some(Ok(Some(known))) => {
                for job in &jobs {
                    match known.iter().find(|process| process.job == *job) {
                        Some(ProcessInfo { done: None, .. }) => {}
                        process => recorder.ended(job, process.and_then(|process| process.done.as_ref())),
                    }
                }
            }
            // An old agent's commands get their exits only from clients that see them.
            Some(Ok(None)) => jobs.iter().for_each(|job| recorder.stop_following(job)),
            Some(Err(_)) => sleep(RETRY_INTERVAL).await,
            None => {}
        }
        sleep_until(earliest_next).await;
    }
}

struct Trace {
    guest: Arc<Guest>,
    recorder: Arc<Recorder>,
    /// The number of the first execution that has not been recorded.
    next: Mutex<u64>,
}

impl Trace {
    async fn follow(&self) {
        loop {
            let earliest_next = Instant::now() + MIN_INTERVAL;
            match self.fetch(true).await {
                Ok(true) => sleep_until(earliest_next).await,
                Ok(false) => {
                    return self.recorder.event("gap", &format!("processes are not traced: {OLD_AGENT}"));
                }
                Err(_) => sleep(RETRY_INTERVAL).await,
            }
        }
    }

    /// Returns false if the agent can't trace.
    async fn fetch(&self, wait: bool) -> Result<bool> {
        let ack = *lock(&self.next);
        let request =
            Request { id: String::new(), kind: Some(request::Kind::Trace(TraceRequest { ack, wait })) };
        let Some(reply::Kind::Trace(trace)) = self.guest.call(request).await?.kind else { return Ok(false) };
        let mut next = lock(&self.next);
        for (number, execution) in (trace.first..u64::MAX).zip(&trace.executions).take(MAX_EXECUTIONS) {
            if number >= *next {
                self.recorder.execution(execution);
                *next = number + 1;
            }
        }
        Ok(true)
    }
}
