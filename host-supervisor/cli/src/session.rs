//! Joins a guest's process to this one's stdio, signals, terminal and exit code.

use std::io;
use std::time::Duration;

use airlock_client::{Exit, Input, Process, Sandbox};
use airlock_common::error::{Context, Result, unexpected};
use airlock_common::job::Item;
use airlock_protocol::guest;
use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::terminal::{self, DetachKeys, RawMode};
use crate::{print, stdio};

const FORWARDED_SIGNALS: [i32; 4] = [libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGHUP];
/// A program that has just been thawed needs a moment to notice a change of size.
const REDRAW_DELAY: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// The sandbox is removed when the CLI exits, so the user can't detach.
    Run,
    Exec,
    /// A process on a terminal keeps its input open after the CLI's stdin ends.
    Attach,
}

pub struct Session<'a> {
    sandbox: &'a Sandbox,
    role: Role,
    interactive: bool,
    signals: Vec<(i32, Signal)>,
}

enum End {
    Exited(guest::Exit),
    Detached,
    Signalled(i32),
}

impl<'a> Session<'a> {
    /// The session is made before the process starts, so that a signal in between is not lost.
    pub fn new(sandbox: &'a Sandbox, role: Role, interactive: bool) -> Result<Self> {
        let watch =
            |number| Ok((number, signal(SignalKind::from_raw(number)).context("watching for signals")?));
        let signals =
            FORWARDED_SIGNALS.into_iter().chain([libc::SIGWINCH]).map(watch).collect::<Result<_>>()?;
        Ok(Self { sandbox, role, interactive, signals })
    }

    /// Returns the exit code.
    pub async fn join(mut self, mut process: Process) -> Result<u8> {
        note_dropped_output(&process);
        let id = process.id().to_owned();
        let has_terminal = process.job.opened.terminal;
        let mut raw = (has_terminal && self.interactive && terminal::stdin_is_terminal())
            .then(RawMode::enter)
            .transpose()?;
        let is_raw = raw.is_some();
        let keys = (is_raw && self.role != Role::Run).then(DetachKeys::default);
        let input = process.take_stdin().filter(|_| self.interactive);
        let close_at_eof = !(has_terminal && self.role == Role::Attach);
        let redraws = is_raw && self.role == Role::Attach;
        let sandbox = self.sandbox;
        let typing = async {
            if redraws {
                redraw(sandbox, &id).await;
            }
            forward_stdin(input, keys, close_at_eof).await
        };
        let end = tokio::select! {
            biased;
            end = self.forward_signals(&id, has_terminal, is_raw) => end,
            Some(end) = typing => end?,
            end = show_output(&mut process, &mut raw) => end?,
        };
        drop(raw);
        match end {
            End::Exited(exit) => {
                // Exiting could overtake the last acknowledgement, and the next attach would repeat output.
                if self.role == Role::Attach {
                    let _ = process.job.leave().await;
                }
                Ok(report_exit(exit))
            }
            End::Signalled(number) => Ok(Exit::Signal(number).code() as u8),
            End::Detached => {
                process.job.leave().await?;
                print::note(format_args!("detached; to go on: airlock attach {} {id}", self.sandbox.id()));
                Ok(0)
            }
        }
    }

    /// A request fails here only when the process has ended, and then its result is on its way.
    async fn forward_signals(&mut self, process: &str, has_terminal: bool, is_raw: bool) -> End {
        loop {
            let next = std::future::poll_fn(|cx| {
                let arrived = self
                    .signals
                    .iter_mut()
                    .find_map(|(number, signal)| signal.poll_recv(cx).is_ready().then_some(*number));
                arrived.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
            });
            let _ = match (next.await, terminal::size()) {
                (libc::SIGWINCH, (rows, columns)) if has_terminal => {
                    self.sandbox.resize(process, rows, columns).await
                }
                (libc::SIGWINCH, _) => Ok(()),
                // In raw mode no key makes a signal, so this one is meant for the CLI itself.
                (number, _) if is_raw => return End::Signalled(number),
                (number, _) => self.sandbox.signal(process, number).await,
            };
        }
    }
}

/// Only a real change of size makes a full-screen program draw itself again.
async fn redraw(sandbox: &Sandbox, process: &str) {
    let (rows, columns) = terminal::size();
    let _ = sandbox.resize(process, rows, columns.saturating_sub(1)).await;
    tokio::time::sleep(REDRAW_DELAY).await;
    let (rows, columns) = terminal::size();
    let _ = sandbox.resize(process, rows, columns).await;
}

pub fn note_dropped_output(process: &Process) {
    if process.dropped() > 0 {
        print::note(format_args!(
            "{} bytes of earlier output were dropped, while nobody was attached",
            process.dropped()
        ));
    }
}

/// Returns `None` when there is nothing more to forward.
async fn forward_stdin(
    input: Option<Input>,
    mut keys: Option<DetachKeys>,
    close_at_eof: bool,
) -> Option<Result<End>> {
    let mut input = input?;
    loop {
        let typed = match stdio::read().await.context("reading stdin") {
            Ok(typed) => typed,
            Err(error) => return Some(Err(error)),
        };
        if typed.is_empty() {
            if close_at_eof {
                input.close();
            }
            return None;
        }
        let (data, detach) = keys
            .as_mut()
            .map(|keys| keys.filter(&typed))
            .map_or((typed, false), |(data, detach)| (data.into(), detach));
        input.send(data).await.ok()?;
        if detach {
            return Some(Ok(End::Detached));
        }
    }
}

async fn show_output(process: &mut Process, raw: &mut Option<RawMode>) -> Result<End> {
    loop {
        match process.job.next().await? {
            Item::Output(output) => {
                raw.iter_mut().for_each(|raw| raw.observe(&output.data));
                match stdio::write(output.stderr, output.data).await {
                    // As in a local pipeline, the writer ends when its reader has.
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                        let _ = process.signal(libc::SIGPIPE).await;
                        return Ok(End::Signalled(libc::SIGPIPE));
                    }
                    written => written.context("writing the command's output")?,
                }
            }
            Item::Done(Some(exit)) => {
                raw.iter_mut().for_each(|raw| raw.exited_cleanly = exit.signal == 0);
                return Ok(End::Exited(exit));
            }
            Item::Done(None) | Item::OutputEnd => return Err(unexpected()),
        }
    }
}

fn report_exit(result: guest::Exit) -> u8 {
    let exit = Exit::from_guest(result);
    match (exit, result.oom_kills) {
        (Exit::TimedOut, _) => print::note("the command timed out, and was killed"),
        (Exit::OutOfMemory, _) => {
            print::note("the command ran out of memory, and was killed; give the sandbox more --memory")
        }
        (_, 0) => {}
        (_, kills) => {
            print::note(format_args!("{kills} of the command's processes ran out of memory, and were killed"))
        }
    }
    exit.code() as u8
}
