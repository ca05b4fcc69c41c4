//! Opens a process's pipes or terminal, and pumps data between them and its job.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::fchown;
use std::pin::pin;
use std::time::Duration;

use airlock_protocol::guest::Command;
use bytes::Buf;
use nix::errno::Errno;
use nix::fcntl::OFlag;
use nix::unistd::pipe2;
use rustix::buffer::spare_capacity;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::terminal::{self, Pty, Terminal};
use crate::account::Account;
use crate::ioctl::set_nonblocking;
use crate::job::Job;

const READ_SIZE: usize = 64 << 10;
const HANGUP_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// No pipe or terminal holds this much, so further output after an exit is a background process's.
const MAX_DRAIN_BYTES: usize = 1 << 20;

pub struct AgentEnds {
    pub stdin: Option<OwnedFd>,
    pub stdout: OwnedFd,
    pub stderr: Option<OwnedFd>,
    pub terminal: Option<Terminal>,
}

/// Returns the child's three descriptors, and the agent's. The user owns them, so /dev/stdout opens.
pub fn open(command: &Command, account: &Account) -> io::Result<([OwnedFd; 3], AgentEnds)> {
    let owner = (account.uid != 0).then_some(account.uid);
    let configure = |agent: &OwnedFd, child: &OwnedFd| {
        set_nonblocking(agent)?;
        if owner.is_some() { fchown(child, owner, None) } else { Ok(()) }
    };
    if let Some(size) = command.terminal {
        let Pty { terminal, master, slave } = terminal::open(size)?;
        configure(&master, &slave)?;
        let ends = AgentEnds {
            stdin: Some(master.try_clone()?),
            stdout: master,
            stderr: None,
            terminal: Some(terminal),
        };
        return Ok(([slave.try_clone()?, slave.try_clone()?, slave], ends));
    }
    let (child_stdin, stdin) = if command.stdin {
        let (child, agent) = pipe2(OFlag::O_CLOEXEC)?;
        configure(&agent, &child)?;
        (child, Some(agent))
    } else {
        (File::open("/dev/null")?.into(), None)
    };
    let (stdout, child_stdout) = pipe2(OFlag::O_CLOEXEC)?;
    let (stderr, child_stderr) = pipe2(OFlag::O_CLOEXEC)?;
    configure(&stdout, &child_stdout)?;
    configure(&stderr, &child_stderr)?;
    Ok((
        [child_stdin, child_stdout, child_stderr],
        AgentEnds { stdin, stdout, stderr: Some(stderr), terminal: None },
    ))
}

/// Feeds the job's input to the process, until either side is done with it.
pub async fn pump_input(job: &Job, stdin: OwnedFd, terminal: bool) -> io::Result<()> {
    let stdin = airlock_protocol::readiness::watch(stdin, Interest::WRITABLE)?;
    let write = async |mut data: &[u8]| -> io::Result<()> {
        while !data.is_empty() {
            let mut ready = stdin.writable().await?;
            match nix::unistd::write(&stdin, data) {
                Err(Errno::EAGAIN) if !ready.ready().is_write_closed() => ready.clear_ready(),
                written => data.advance(written?),
            }
        }
        Ok(())
    };
    let mut at_line_start = true;
    while let Some(data) = job.read().await? {
        write(&data).await?;
        at_line_start = matches!(data.last(), Some(b'\n' | b'\r'));
    }
    if terminal {
        // Ctrl-D means EOF only at the start of a line. Elsewhere it just flushes the line.
        write(if at_line_start { b"\x04" } else { b"\x04\x04" }).await?;
    }
    Ok(())
}

/// Copies output to the job until EOF, or until the process has `exited` and its output is drained.
pub async fn pump_output(job: &Job, pipe: OwnedFd, stderr: bool, exited: impl Future) -> io::Result<()> {
    let pipe = airlock_protocol::readiness::watch(pipe, Interest::READABLE)?;
    let mut exited = pin!(exited);
    loop {
        let read = tokio::select! {
            biased;
            _ = &mut exited => break,
            read = read_when_ready(&pipe, true) => read,
        };
        let Some(data) = read else { return Ok(()) };
        job.write(stderr, data.into()).await?;
    }
    let mut remaining = MAX_DRAIN_BYTES;
    while remaining > 0 {
        match read_nonblocking(&pipe) {
            Ok(data) if !data.is_empty() => {
                remaining = remaining.saturating_sub(data.len());
                job.write(stderr, data.into()).await?;
            }
            Err(Errno::EAGAIN) => break,
            _ => return Ok(()),
        }
    }
    // Processes left in the background still write here, and closing the pipe would kill them.
    tokio::spawn(async move { while read_when_ready(&pipe, false).await.is_some() {} });
    Ok(())
}

/// Returns `None` at EOF. A terminal whose slave is closed reports an error, which counts as EOF only
/// if no process is `alive` to reopen it.
async fn read_when_ready(pipe: &AsyncFd<OwnedFd>, alive: bool) -> Option<Vec<u8>> {
    loop {
        // A pipe that is always ready must not starve the agent's other tasks.
        tokio::task::consume_budget().await;
        let mut ready = pipe.readable().await.ok()?;
        match read_nonblocking(pipe) {
            // Tokio treats the first hang-up as final, so after one the terminal has to be polled.
            Err(error) if ready.ready().is_read_closed() && (error == Errno::EAGAIN || alive) => {
                tokio::time::sleep(HANGUP_POLL_INTERVAL).await;
            }
            Err(Errno::EIO) if alive => ready.clear_ready(),
            Err(Errno::EAGAIN) => ready.clear_ready(),
            read => return read.ok().filter(|data| !data.is_empty()),
        }
    }
}

fn read_nonblocking(pipe: impl AsFd) -> Result<Vec<u8>, Errno> {
    let mut data = Vec::with_capacity(READ_SIZE);
    // nix's `read` needs an initialized buffer, which would have to be zeroed for every read.
    rustix::io::read(pipe, spare_capacity(&mut data))
        .map_err(|error| Errno::from_raw(error.raw_os_error()))?;
    data.shrink_to_fit();
    Ok(data)
}
