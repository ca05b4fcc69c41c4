//! Commands, and the processes that they become.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::Duration;

use airlock_common::error::{Result, error, unexpected};
use airlock_common::job::{Input, Item, Job};
use airlock_common::{ids, units};
use airlock_protocol::guest::exit::Cause;
use airlock_protocol::guest::{self, Open, TerminalSize, Work, request, work};

use crate::sandbox::Sandbox;

/// [`Sandbox::run`] keeps all output in memory, so a guest must not be able to send it without end.
const MAX_OUTPUT_BYTES: usize = 64 << 20;

/// A command to run in a sandbox: by default as root, in the user's home, with no stdin.
#[derive(Clone, Debug)]
#[must_use]
pub struct Command {
    #[doc(hidden)]
    pub request: guest::Command,
}

impl Command {
    /// The program, which is looked for on the guest's PATH, and its arguments.
    pub fn new(argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        let request = guest::Command {
            argv: argv.into_iter().map(|word| word.as_ref().as_bytes().into()).collect(),
            ..Default::default()
        };
        Self { request }
    }

    /// Sets a variable.
    pub fn env(mut self, name: impl AsRef<OsStr>, value: impl AsRef<OsStr>) -> Self {
        self.request.env.push([name.as_ref().as_bytes(), b"=", value.as_ref().as_bytes()].concat());
        self
    }

    /// A name or a uid, with an optional `:group`.
    pub fn user(mut self, user: impl Into<String>) -> Self {
        self.request.user = user.into();
        self
    }

    /// The working directory.
    pub fn current_dir(mut self, folder: impl AsRef<Path>) -> Self {
        self.request.cwd = folder.as_ref().as_os_str().as_bytes().into();
        self
    }

    /// Kills the command and all that it started, once this much time has passed.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.request.timeout_ms = units::millis(timeout).max(1);
        self
    }

    /// Keeps stdin open for [`Process::take_stdin`].
    pub fn stdin(mut self) -> Self {
        self.request.stdin = true;
        self
    }

    /// Runs it on a terminal. All output then comes as stdout.
    pub fn terminal(mut self, rows: u16, columns: u16) -> Self {
        self.request.terminal = Some(TerminalSize { rows: rows.into(), columns: columns.into() });
        self
    }
}

/// How a process ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exit {
    /// It exited with this code.
    Code(i32),
    /// This signal ended it.
    Signal(i32),
    /// Its timeout passed.
    TimedOut,
    /// The guest ran out of memory, and its kernel killed the process.
    OutOfMemory,
}

impl Exit {
    /// Returns the code that a shell would report: 128+N for a signal, and 124 for a timeout.
    pub fn code(self) -> i32 {
        match self {
            Self::Code(code) => code,
            Self::Signal(signal) => 128 + (signal & 127),
            Self::TimedOut => 124,
            Self::OutOfMemory => 128 + libc::SIGKILL,
        }
    }

    #[doc(hidden)]
    pub fn from_guest(exit: guest::Exit) -> Self {
        match exit.cause() {
            Cause::Exited => Self::Code(exit.code),
            Cause::Signaled => Self::Signal(exit.signal),
            Cause::TimedOut => Self::TimedOut,
            Cause::OutOfMemory => Self::OutOfMemory,
        }
    }
}

/// What a process does, in the order that it happened.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// Bytes from stdout, or from the terminal.
    Stdout(Vec<u8>),
    /// Bytes from stderr.
    Stderr(Vec<u8>),
    /// The last event.
    Exit(Exit),
}

/// All that a finished command gave.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// What it wrote to stdout.
    pub stdout: Vec<u8>,
    /// What it wrote to stderr.
    pub stderr: Vec<u8>,
    /// How it ended.
    pub exit: Exit,
}

/// An attachment to a process. Dropping it detaches, and the process goes on.
#[derive(Debug)]
pub struct Process {
    id: String,
    sandbox: Sandbox,
    #[doc(hidden)]
    pub job: Job,
}

impl Sandbox {
    /// Starts a command.
    pub async fn spawn(&self, command: Command) -> Result<Process> {
        let work = Some(Work { kind: Some(work::Kind::Command(command.request)) });
        self.open_process(Open { job: ids::new(), work, ..Open::default() }).await
    }

    /// Runs a command to its end. For more than 64 MiB of output, use [`spawn`](Self::spawn).
    pub async fn run(&self, mut command: Command) -> Result<Output> {
        command.request.stdin = false;
        let mut process = self.spawn(command).await?;
        let mut stdout = Vec::new();
        let mut stderr = Vec::new();
        while stdout.len() + stderr.len() <= MAX_OUTPUT_BYTES {
            match process.next_event().await? {
                Event::Stdout(data) => stdout.extend(data),
                Event::Stderr(data) => stderr.extend(data),
                Event::Exit(exit) => return Ok(Output { stdout, stderr, exit }),
            }
        }
        let _ = process.signal(libc::SIGKILL).await;
        Err(error!(
            Exhausted,
            "the command wrote more than {} and was killed; stream its output with spawn",
            units::size(MAX_OUTPUT_BYTES as u64)
        ))
    }

    /// Attaches to a process, at the first output that nobody has read.
    pub async fn attach(&self, process: &str) -> Result<Process> {
        self.open_process(Open { job: process.into(), ..Open::default() }).await
    }
}

// These are for Airlock's CLI and MCP server, and are no part of the API.
#[doc(hidden)]
impl Sandbox {
    pub async fn open_process(&self, open: Open) -> Result<Process> {
        Ok(Process { id: open.job.clone(), sandbox: self.clone(), job: self.open(open).await? })
    }

    pub async fn signal(&self, process: &str, signal: i32) -> Result<()> {
        self.call(request::Kind::Signal(guest::Signal { job: process.into(), signal })).await.map(drop)
    }

    pub async fn resize(&self, process: &str, rows: u16, columns: u16) -> Result<()> {
        let size = Some(TerminalSize { rows: rows.into(), columns: columns.into() });
        self.call(request::Kind::Resize(guest::Resize { job: process.into(), size })).await.map(drop)
    }
}

impl Process {
    /// The id that [`Sandbox::attach`] and the CLI take.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// How many bytes of output had left the guest's buffer, unread, before this attachment began.
    pub fn dropped(&self) -> u64 {
        self.job.opened.dropped
    }

    /// The process's stdin, the first time that this is called.
    pub fn take_stdin(&mut self) -> Option<Input> {
        self.job.input.take()
    }

    /// The next event. A process whose events are not read is held back, so none is lost.
    pub async fn next_event(&mut self) -> Result<Event> {
        match self.job.next().await? {
            Item::Output(output) if output.stderr => Ok(Event::Stderr(output.data.into())),
            Item::Output(output) => Ok(Event::Stdout(output.data.into())),
            Item::Done(Some(exit)) => Ok(Event::Exit(Exit::from_guest(exit))),
            Item::Done(None) | Item::OutputEnd => Err(unexpected()),
        }
    }

    /// Signals the process's group. SIGKILL reaches all that it started.
    pub async fn signal(&self, signal: i32) -> Result<()> {
        self.sandbox.signal(&self.id, signal).await
    }

    /// Resizes its terminal.
    pub async fn resize(&self, rows: u16, columns: u16) -> Result<()> {
        self.sandbox.resize(&self.id, rows, columns).await
    }
}
