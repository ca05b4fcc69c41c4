//! The side of a job that its worker uses.

use std::io;
use std::sync::{Arc, Mutex, PoisonError, Weak};

use airlock_protocol::guest::{Done, Exit, Failure, ProcessInfo, TerminalSize};
use bytes::Bytes;
use tokio::sync::watch;

use super::state::State;

/// The operations on a job's running process.
pub trait ProcessControl: Send + Sync {
    fn signal(&self, signal: i32) -> io::Result<()>;

    /// Returns `None` if the process has no terminal.
    fn resize(&self, size: TerminalSize) -> Option<io::Result<()>>;
}

/// A worker reads its input from a job, and writes its output and result to it.
pub struct Job {
    pub id: String,
    /// Only a process has this. Any other job is cancelled when its last attachment ends.
    pub process: Option<ProcessInfo>,
    /// The reference expires when the process exits, so no signal can reach a reused pid.
    control: Mutex<Option<Weak<dyn ProcessControl>>>,
    pub(super) state: watch::Sender<State>,
}

impl Job {
    pub fn new(id: &str, process: Option<ProcessInfo>, window: usize) -> Self {
        Self {
            id: id.into(),
            process,
            control: Mutex::default(),
            state: watch::Sender::new(State::new(window)),
        }
    }

    pub fn set_control(&self, control: Weak<dyn ProcessControl>) {
        *self.control.lock().unwrap_or_else(PoisonError::into_inner) = Some(control);
    }

    pub fn control(&self) -> Option<Arc<dyn ProcessControl>> {
        self.control.lock().unwrap_or_else(PoisonError::into_inner).as_ref()?.upgrade()
    }

    pub fn window(&self) -> usize {
        self.state.borrow().window
    }

    pub fn has_started(&self) -> bool {
        self.state.borrow().pid.is_some()
    }

    pub async fn started_or_failed(&self) {
        let _ = self.state.subscribe().wait_for(|state| state.pid.is_some() || state.done.is_some()).await;
    }

    pub fn mark_started(&self, pid: u32) {
        self.state.send_modify(|state| state.pid = Some(pid));
    }

    pub fn finish(&self, result: Result<Option<Exit>, Failure>) {
        let done = match result {
            Ok(exit) => Done { exit, failure: None },
            Err(failure) => Done { exit: None, failure: Some(failure) },
        };
        self.state.send_modify(|state| {
            state.close_input();
            state.done = Some(done);
        });
    }

    /// Waits while an attached reader is a whole window behind.
    pub async fn write(&self, stderr: bool, data: Bytes) -> io::Result<()> {
        let len = data.len();
        self.update_when(|state| state.has_room(len), |state| state.log.push(stderr, data)).await
    }

    /// Returns the next input, or `None` at its end.
    pub async fn read(&self) -> io::Result<Option<Bytes>> {
        self.update_when(|state| state.has_input() || state.input_ended, State::take_input).await
    }

    pub fn end_output(&self) {
        self.state.send_modify(|state| state.output_ended = true);
    }

    pub async fn until_cancelled<T>(&self, work: impl Future<Output = T>) -> io::Result<T> {
        tokio::select! {
            Err(cancelled) = self.update_when(|_| false, |_| ()) => Err(cancelled),
            result = work => Ok(result),
        }
    }

    pub fn close_input(&self) {
        self.state.send_modify(State::close_input);
    }

    /// Waits until `ready`, then applies `update` under the same lock. Fails once the job is cancelled.
    async fn update_when<T>(
        &self,
        ready: impl Fn(&State) -> bool,
        update: impl FnOnce(&mut State) -> T,
    ) -> io::Result<T> {
        let mut changes = self.state.subscribe();
        let mut update = Some(update);
        loop {
            let mut result = None;
            self.state.send_if_modified(|state| {
                if state.cancelled {
                    result = Some(Err(io::Error::other("the host abandoned the job")));
                } else if ready(state) {
                    result = update.take().map(|update| Ok(update(state)));
                }
                result.is_some()
            });
            match result {
                Some(result) => return result,
                None => changes.changed().await.map_err(io::Error::other)?,
            }
        }
    }
}
