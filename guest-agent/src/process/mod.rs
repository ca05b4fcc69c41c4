//! Runs a command as a job, from its start to its result.

pub mod cgroup;
mod launch;
mod namespaces;
mod reaper;
mod spawn;
mod stdio;
mod terminal;

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use airlock_protocol::Describe;
use airlock_protocol::guest::exit::Cause;
use airlock_protocol::guest::failure::Kind;
use airlock_protocol::guest::{Command, Exit, Failure, TerminalSize};
use nix::unistd::Pid;
use rustix::process::WaitStatus;
use tokio::sync::{oneshot, watch};

use self::cgroup::{Leaf, Workload};
use self::namespaces::{InitNamespaces, Namespaces};
use self::reaper::Reaper;
use self::spawn::Child;
use self::stdio::AgentEnds;
use self::terminal::Terminal;
use crate::job::{Job, ProcessControl};

pub struct Runner {
    workload: Workload,
    reaper: Arc<Reaper>,
    /// This is set while an image's own init runs.
    init: watch::Sender<Option<Arc<InitNamespaces>>>,
    is_build_step: bool,
}

struct Started {
    leaf: Leaf,
    child: Child,
    status: oneshot::Receiver<WaitStatus>,
    ends: AgentEnds,
}

struct RunningProcess {
    pid: Pid,
    cgroup: PathBuf,
    terminal: Option<Terminal>,
}

impl Runner {
    pub fn new(is_build_step: bool) -> io::Result<Arc<Self>> {
        let init = watch::Sender::default();
        Ok(Arc::new(Self { workload: Workload::create()?, reaper: Reaper::start()?, init, is_build_step }))
    }

    pub async fn run(self: &Arc<Self>, job: &Job, command: Command) -> Result<Exit, Failure> {
        let timeout_ms = command.timeout_ms;
        let runner = self.clone();
        let started = crate::blocking::run(move || {
            let leaf = runner.workload.take_leaf().describe("making the command's cgroup")?;
            let init = runner.init.borrow().clone();
            runner.start(&command, leaf, init.as_deref().map_or(Namespaces::Agent, Namespaces::Init))
        });
        self.follow(job, started.await?, timeout_ms).await
    }

    /// Runs a command as PID 1 of the namespace that later commands start in.
    pub async fn run_as_init(self: &Arc<Self>, job: &Job, command: Command) -> Result<Exit, Failure> {
        let runner = self.clone();
        let started = crate::blocking::run(move || {
            runner.start(&command, Leaf::for_init().describe("making the init's cgroup")?, Namespaces::New)
        })
        .await?;
        self.init.send_replace(InitNamespaces::of(started.child.pid).ok().map(Arc::new));
        let exit = self.follow(job, started, 0).await;
        self.init.send_replace(None);
        exit
    }

    pub fn set_held(&self, is_held: bool) -> io::Result<()> {
        self.workload.set_held(is_held)
    }

    pub fn has_init(&self) -> bool {
        self.init.borrow().is_some()
    }

    async fn follow(&self, job: &Job, started: Started, timeout_ms: u64) -> Result<Exit, Failure> {
        let Started { leaf, child, status, ends } = started;
        let terminal = ends.terminal.is_some();
        let running =
            Arc::new(RunningProcess { pid: child.pid, cgroup: leaf.path.clone(), terminal: ends.terminal });
        job.set_control(Arc::<RunningProcess>::downgrade(&running));
        job.mark_started(child.visible_pid.as_raw() as u32);

        let exited = watch::Sender::new(false);
        let after_exit = async || drop(exited.subscribe().wait_for(|&exited| exited).await);
        let input = async {
            if let Some(stdin) = ends.stdin {
                tokio::select! {
                    _ = stdio::pump_input(job, stdin, terminal) => {}
                    () = after_exit() => {}
                }
            }
            job.close_input();
        };
        let stdout = stdio::pump_output(job, ends.stdout, false, after_exit());
        let stderr = async {
            let Some(pipe) = ends.stderr else { return Ok(()) };
            stdio::pump_output(job, pipe, true, after_exit()).await
        };
        let exit = async {
            let exit = self.wait(running, leaf, status, timeout_ms).await;
            exited.send_replace(true);
            exit
        };
        let ((), stdout, stderr, exit) = tokio::join!(input, stdout, stderr, exit);
        stdout.and(stderr).describe("reading the command's output")?;
        exit
    }

    fn start(&self, command: &Command, leaf: Leaf, namespaces: Namespaces) -> Result<Started, Failure> {
        let launch = || launch::launch(command, &leaf, namespaces, self.is_build_step);
        match self.reaper.spawn_tracked(|| launch().map(|(child, ends)| (child.pid, (child, ends)))) {
            Ok(((child, ends), status)) => Ok(Started { leaf, child, status, ends }),
            Err(failure) => {
                self.workload.return_leaf(leaf, false);
                Err(failure)
            }
        }
    }

    async fn wait(
        &self,
        running: Arc<RunningProcess>,
        leaf: Leaf,
        mut status: oneshot::Receiver<WaitStatus>,
        timeout_ms: u64,
    ) -> Result<Exit, Failure> {
        let (status, timed_out) = tokio::select! {
            status = &mut status => (status, false),
            () = tokio::time::sleep(Duration::from_millis(timeout_ms)), if timeout_ms > 0 => {
                let _ = running.signal(libc::SIGKILL);
                leaf.wait_until_empty().await;
                (status.await, true)
            }
        };
        drop(running);
        let status = status.map_err(io::Error::other).describe("waiting for the command")?;
        let code = status.exit_status().unwrap_or(0);
        let signal = status.terminating_signal().unwrap_or(0);
        let oom_kills = leaf.oom_kills();
        self.workload.return_leaf(leaf, oom_kills == 0 && signal != libc::SIGKILL && !timed_out);
        // A shell reports a killed child as 137.
        let killed = signal == libc::SIGKILL || code == 128 + libc::SIGKILL;
        let cause = if timed_out {
            Cause::TimedOut
        } else if killed && oom_kills > 0 {
            Cause::OutOfMemory
        } else if signal != 0 {
            Cause::Signaled
        } else {
            Cause::Exited
        };
        Ok(Exit { cause: cause.into(), code, signal, oom_kills })
    }
}

impl ProcessControl for RunningProcess {
    fn signal(&self, signal: i32) -> io::Result<()> {
        let tree_killed =
            signal == libc::SIGKILL && std::fs::write(self.cgroup.join("cgroup.kill"), "1").is_ok();
        match spawn::signal_group(self.pid, signal) {
            Err(error) if !tree_killed => Err(error.into()),
            _ => Ok(()),
        }
    }

    fn resize(&self, size: TerminalSize) -> Option<io::Result<()>> {
        self.terminal.as_ref().map(|terminal| terminal.resize(size))
    }
}

fn process_control(job: &Job) -> Result<Arc<dyn ProcessControl>, Failure> {
    job.control().ok_or_else(|| Failure::new(Kind::NotFound, format!("process {} is not running", job.id)))
}

pub fn signal(job: &Job, signal: i32) -> Result<(), Failure> {
    process_control(job)?.signal(signal).describe(format_args!("sending signal {signal}"))
}

pub fn resize(job: &Job, size: TerminalSize) -> Result<(), Failure> {
    match process_control(job)?.resize(size) {
        Some(result) => result.describe("resizing the terminal"),
        None => Err(Failure::new(Kind::Invalid, format!("process {} has no terminal", job.id))),
    }
}
