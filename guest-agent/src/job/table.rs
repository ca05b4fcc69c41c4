//! Holds every job, by the id that its caller chose.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use airlock_protocol::guest::failure::Kind;
use airlock_protocol::guest::{Command, Done, Failure, ProcessInfo, ProcessList, Work, file_work, work};
use airlock_protocol::{MAX_WINDOW, WINDOW};
use tokio::sync::Notify;

use super::handle::Job;

pub const MAX_LIVE_JOBS: usize = 1024;
/// More would not fit the memory that the workload leaves the agent.
const MAX_WIDE_WINDOWS: usize = 2;
/// An ended process stays readable until either of these limits evicts it.
const MAX_ENDED_JOBS: usize = 256;
const MAX_ENDED_BYTES: u64 = 8 << 20;

/// Command lines are truncated so that the whole process list fits in one message.
const MAX_COMMAND_LEN: usize = 200;
const MAX_NOTE_LEN: usize = 16 << 10;

fn initial_info(id: &str, command: &Command) -> ProcessInfo {
    let mut line = if command.argv.is_empty() { b"(login shell)".to_vec() } else { command.argv.join(&b' ') };
    line.truncate(MAX_COMMAND_LEN);
    line.shrink_to_fit();
    ProcessInfo {
        job: id.into(),
        command: line,
        user: command.user.clone(),
        terminal: command.terminal.is_some(),
        started_unix_ms: std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64,
        tag: command.tag.clone(),
        note: if command.note.len() > MAX_NOTE_LEN { Vec::new() } else { command.note.clone() },
        ..ProcessInfo::default()
    }
}

/// Nobody waits for the answer to a part of a transfer's input.
fn is_transfer(work: &Work) -> bool {
    use file_work::Kind::{Pack, Read, Unpack, Write};
    let Some(work::Kind::File(file)) = &work.kind else { return false };
    matches!(file.kind, Some(Read(_) | Write(_) | Pack(_) | Unpack(_)))
}

fn current_info(job: &Job) -> Option<ProcessInfo> {
    let state = job.state.borrow();
    let done = state.done.as_ref().map(|done| Done { exit: done.exit, failure: None });
    Some(ProcessInfo { pid: state.pid.unwrap_or(0), done, ..job.process.clone()? })
}

#[derive(Default)]
pub struct Jobs {
    table: Mutex<Table>,
    process_ended: Notify,
}

#[derive(Default)]
struct Table {
    by_id: HashMap<String, Arc<Job>>,
    /// Ended processes are queued oldest first, each with the size of its output.
    ended: VecDeque<(Arc<Job>, u64)>,
    ended_bytes: u64,
}

impl Jobs {
    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn get(&self, id: &str) -> Result<Arc<Job>, Failure> {
        let table = self.table();
        let matches_selector = |job: &&Arc<Job>| match (id.split_once(':'), &job.process) {
            (Some(("pid", pid)), Some(_)) => job.state.borrow().pid.is_some_and(|own| pid.parse() == Ok(own)),
            (Some(("tag", tag)), Some(process)) => !tag.is_empty() && process.tag == tag,
            _ => false,
        };
        let preference = |job: &&Arc<Job>| {
            (job.state.borrow().done.is_none(), job.process.as_ref().map(|process| process.started_unix_ms))
        };
        let job = match id.contains(':') {
            true => table.by_id.values().filter(matches_selector).max_by_key(preference).cloned(),
            false => table.by_id.get(id).cloned(),
        };
        job.ok_or_else(|| Failure::new(Kind::NotFound, format!("no process {id:?}; `airlock ps` lists them")))
    }

    pub fn insert(&self, id: &str, work: &Work, asked_window: u32) -> Result<Arc<Job>, Failure> {
        let mut table = self.table();
        if table.by_id.len() - table.ended.len() >= MAX_LIVE_JOBS {
            let message =
                format!("the sandbox has {MAX_LIVE_JOBS} commands and transfers under way; end some");
            return Err(Failure::new(Kind::LimitReached, message));
        }
        let process = match &work.kind {
            Some(work::Kind::Command(command) | work::Kind::Service(command)) => {
                Some(initial_info(id, command))
            }
            _ => None,
        };
        let wide_jobs = || table.by_id.values().filter(|job| job.window() > WINDOW).count();
        let window = match work.kind {
            // A wide window also spares each reply an acknowledgement.
            Some(work::Kind::Volumes(_)) => MAX_WINDOW,
            _ if is_transfer(work) && wide_jobs() < MAX_WIDE_WINDOWS => {
                airlock_protocol::window(asked_window)
            }
            _ => WINDOW,
        };
        let job = Arc::new(Job::new(id, process, window));
        table.by_id.insert(id.into(), job.clone());
        Ok(job)
    }

    pub fn processes(&self) -> ProcessList {
        let summary =
            |job: &Arc<Job>| Some(ProcessInfo { tag: String::new(), note: Vec::new(), ..current_info(job)? });
        let mut processes: Vec<ProcessInfo> = self.table().by_id.values().filter_map(summary).collect();
        processes.sort_by_key(|process| (process.started_unix_ms, process.pid));
        ProcessList { processes }
    }

    pub fn process(&self, id: &str) -> Result<ProcessList, Failure> {
        Ok(ProcessList { processes: current_info(&*self.get(id)?).into_iter().collect() })
    }

    /// Waits until one of these has ended or is unknown, and lists the state of those that are known.
    pub async fn wait_for_any(&self, ids: &[String]) -> ProcessList {
        let state = |id: &String| {
            let done = self.table().by_id.get(id)?.state.borrow().done.clone();
            let done = done.map(|done| Done {
                failure: done.failure.map(|failure| Failure::new(failure.kind(), "")),
                ..done
            });
            Some(ProcessInfo { job: id.clone(), done, ..ProcessInfo::default() })
        };
        loop {
            let ended = self.process_ended.notified();
            let processes: Vec<ProcessInfo> = ids.iter().filter_map(state).collect();
            if processes.len() < ids.len() || processes.iter().any(|process| process.done.is_some()) {
                return ProcessList { processes };
            }
            ended.await;
        }
    }

    /// Keeps an ended process readable, and evicts the oldest ones that have no attachment.
    pub fn record_ended(&self, job: Arc<Job>) {
        self.process_ended.notify_waiters();
        let table = &mut *self.table();
        let size = {
            let log = &job.state.borrow().log;
            log.end() - log.start()
        };
        table.ended.push_back((job, size));
        table.ended_bytes += size;
        while table.ended.len() > MAX_ENDED_JOBS || table.ended_bytes > MAX_ENDED_BYTES {
            let unattached =
                table.ended.iter().position(|(job, _)| job.state.borrow().attachments.is_empty());
            let Some((job, size)) = unattached.and_then(|index| table.ended.remove(index)) else { break };
            table.ended_bytes -= size;
            table.by_id.remove(&job.id);
        }
    }

    /// Removes the matching attachments. A job that is not a process is cancelled with its last one.
    pub fn detach(&self, job: &Job, should_detach: impl Fn(&str, u64) -> bool) {
        let mut cancelled = false;
        job.state.send_modify(|state| {
            state.attachments.retain(|id, attachment| !should_detach(id, attachment.generation));
            cancelled = !state.cancelled && job.process.is_none() && state.attachments.is_empty();
            state.cancelled |= cancelled;
        });
        if cancelled {
            self.table().by_id.remove(&job.id);
        }
    }

    /// Drops every attachment after the host has lost them. If `adopted`, processes keep theirs as orphans.
    pub fn detach_all(&self, adopted: bool) {
        let jobs: Vec<Arc<Job>> = self.table().by_id.values().cloned().collect();
        for job in jobs {
            if adopted && job.process.is_some() {
                job.state.send_modify(|state| {
                    state.attachments.values_mut().for_each(|attachment| attachment.orphaned = true)
                });
            } else {
                self.detach(&job, |_, _| true);
            }
        }
    }

    pub fn forget_ended(&self) {
        let table = &mut *self.table();
        for (job, _) in table.ended.drain(..) {
            table.by_id.remove(&job.id);
        }
        table.ended_bytes = 0;
    }
}
