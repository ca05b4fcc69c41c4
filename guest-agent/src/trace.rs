//! Lists the programs that the guest runs, as the kernel's process connector announces them.
//!
//! Until the host asks for a trace there is no socket and no thread. The list belongs to the agent, and so
//! outlasts links and snapshots.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use airlock_protocol::guest::{Execution, Trace, TraceRequest};
use tokio::sync::Notify;

use crate::connector::Connector;

/// The whole list fits in one reply. What doesn't fit in it is only counted.
const MAX_LISTED: usize = 256;
const MAX_COMMAND_BYTES: usize = 1024;
const MAX_READ_BYTES: u64 = 8 << 10;
const BATCH_DELAY: Duration = Duration::from_millis(100);

/// These two are as in the host's history.
const MIN_VALUE_BYTES: usize = 4;
const MIN_CUT_VALUE_BYTES: usize = 32;
const MAX_VARIABLES: usize = 256;
/// A longer value is known by its start, since no more of a command line is read.
const MAX_VARIABLE_BYTES: usize = MAX_READ_BYTES as usize;

#[derive(Default)]
pub struct Tracer {
    state: Mutex<State>,
    listed: Notify,
}

#[derive(Default)]
struct State {
    has_thread: bool,
    is_on: bool,
    /// The number of the oldest execution that the host has not acknowledged.
    first: u64,
    list: VecDeque<(Instant, Execution)>,
    missed: u64,
    /// The names and values that commands were given. The host forgets those in a fork or a restart.
    variables: VecDeque<(Vec<u8>, Vec<u8>)>,
}

impl Tracer {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn set(self: &Arc<Self>, is_on: bool) -> io::Result<()> {
        let mut state = self.state();
        if is_on && !state.has_thread {
            let connector = Connector::open()?;
            let tracer = self.clone();
            std::thread::Builder::new().spawn(move || tracer.listen(&connector))?;
            state.has_thread = true;
        }
        state.is_on = is_on;
        Ok(())
    }

    pub fn remember(&self, assignments: &[Vec<u8>]) {
        let mut state = self.state();
        if !state.is_on {
            return;
        }
        for assignment in assignments {
            let Some(at) = assignment.iter().position(|&byte| byte == b'=') else { continue };
            let value = &assignment[at + 1..assignment.len().min(at + 1 + MAX_VARIABLE_BYTES)];
            if value.len() >= MIN_VALUE_BYTES && state.variables.iter().all(|(_, known)| known != value) {
                state.variables.truncate(MAX_VARIABLES - 1);
                state.variables.push_front((assignment[..at].into(), value.into()));
            }
        }
    }

    fn listen(&self, connector: &Connector) {
        crate::connector::run_ahead_of_others();
        loop {
            let announced = connector.next_exec();
            let has_room = {
                let state = self.state();
                if !state.is_on {
                    continue;
                }
                state.list.len() < MAX_LISTED
            };
            let execution = announced.filter(|_| has_room).map(|pid| (pid, command_line(pid)));
            let mut state = self.state();
            match execution {
                Some((pid, line)) => {
                    let command = hide_values(&line, &state.variables);
                    state
                        .list
                        .push_back((Instant::now(), Execution { pid, command, ..Execution::default() }));
                }
                None => state.missed += 1,
            }
            self.listed.notify_waiters();
        }
    }

    pub async fn read(&self, TraceRequest { ack, wait }: TraceRequest) -> Trace {
        let listed = self.listed.notified();
        let is_empty = {
            let mut state = self.state();
            while state.first < ack && state.list.pop_front().is_some() {
                state.first += 1;
            }
            state.list.is_empty() && state.missed == 0
        };
        if wait {
            if is_empty {
                listed.await;
            }
            tokio::time::sleep(BATCH_DELAY).await;
        }
        let mut state = self.state();
        if state.missed > 0 && state.list.len() <= MAX_LISTED {
            let missed = std::mem::take(&mut state.missed);
            state.list.push_back((Instant::now(), Execution { missed, ..Execution::default() }));
        }
        let aged = |(at, execution): &(Instant, Execution)| Execution {
            age_ms: at.elapsed().as_millis() as u64,
            ..execution.clone()
        };
        Trace { first: state.first, executions: state.list.iter().map(aged).collect() }
    }
}

/// It is empty if the process has ended already.
fn command_line(pid: u32) -> Vec<u8> {
    let mut line = Vec::new();
    let _ = File::open(format!("/proc/{pid}/cmdline"))
        .and_then(|file| file.take(MAX_READ_BYTES).read_to_end(&mut line));
    line.pop_if(|last| *last == 0);
    line
}

/// Puts `$NAME` in place of each value, and cuts the line to its limit.
fn hide_values(line: &[u8], variables: &VecDeque<(Vec<u8>, Vec<u8>)>) -> Vec<u8> {
    // A shell splits a value that has spaces into several words.
    let is_same = |(one, other): (&u8, &u8)| one == other || (*one, *other) == (0, b' ');
    let mut shown = Vec::new();
    let mut rest = line;
    while !rest.is_empty() && shown.len() < MAX_COMMAND_BYTES {
        let begins_rest = |(_, value): &&(Vec<u8>, Vec<u8>)| {
            rest.len() >= value.len().min(MIN_CUT_VALUE_BYTES) && rest.iter().zip(value).all(is_same)
        };
        let len = match variables.iter().filter(begins_rest).max_by_key(|(_, value)| value.len()) {
            Some((name, value)) => {
                shown.push(b'$');
                shown.extend(name);
                value.len().min(rest.len())
            }
            None => {
                shown.push(rest[0]);
                1
            }
        };
        rest = &rest[len..];
    }
    shown.truncate(MAX_COMMAND_BYTES);
    shown
}

#[test]
fn values_are_hidden_even_if_split_or_cut_short() {
    let tracer = Tracer::default();
    tracer.state().is_on = true;
    let long = "0123456789".repeat(5);
    tracer.remember(&["A=1", "B=two words", &format!("C={long}")].map(Vec::from));
    let line = format!("echo\x001\0two\0words\0two\0{}", &long[..40]);
    assert_eq!(hide_values(line.as_bytes(), &tracer.state().variables), b"echo\x001\0$B\0two\0$C");
}
