//! The side of a job that its worker uses.

use std::io;
use std::sync::{OnceLock, Weak};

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

/// The worker's view of a job: input to read, output to write, and a result to give.
pub struct Job {
    pub id: String,
    /// What `ps` shows of a process. Other jobs have none, and end with their last attachment.
    pub process: Option<ProcessInfo>,
    /// The reference expires when the process exits, so no signal can reach a reused pid.
    pub control: OnceLock<Weak<dyn ProcessControl>>,
    pub(super) state: watch::Sender<State>,
}

impl Job {
    pub fn started(&self, pid: u32) {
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

    /// Waits while attached readers are a whole buffer behind.
    pub async fn write(&self, stderr: bool, data: Bytes) -> io::Result<()> {
        let len = data.len();
        self.change_when(|state| state.has_room(len), |state| state.log.push(stderr, data)).await
    }

    /// The next input, or `None` at its end.
    pub async fn read(&self) -> io::Result<Option<Bytes>> {
        self.change_when(|state| state.has_input() || state.input_ended, State::take_input).await
    }

    pub fn end_output(&self) {
        self.state.send_modify(|state| state.output_ended = true);
    }

    pub async fn unless_abandoned<T>(&self, work: impl Future<Output = T>) -> io::Result<T> {
        tokio::select! {
            Err(abandoned) = self.change_when(|_| false, |_| ()) => Err(abandoned),
            result = work => Ok(result),
        }
    }

    pub fn close_input(&self) {
        self.state.send_modify(State::close_input);
    }

    /// Waits until `ready`, then applies `change` under the same lock. Fails once the job is abandoned.
    async fn change_when<T>(
        &self,
        ready: impl Fn(&State) -> bool,
        change: impl FnOnce(&mut State) -> T,
    ) -> io::Result<T> {
        let mut changes = self.state.subscribe();
        let mut change = Some(change);
        loop {
            let mut outcome = None;
            self.state.send_if_modified(|state| {
                if state.abandoned {
                    outcome = Some(Err(io::Error::other("the host abandoned the job")));
                } else if ready(state) {
                    outcome = change.take().map(|change| Ok(change(state)));
                }
                outcome.is_some()
            });
            match outcome {
                Some(outcome) => return outcome,
                None => changes.changed().await.map_err(io::Error::other)?,
            }
        }
    }
}
