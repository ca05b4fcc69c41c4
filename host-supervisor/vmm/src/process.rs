//! A VMM's process, held by pidfd so that no signal can reach a reused id.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, Weak};
use std::time::Duration;

use airlock_protocol::readiness;
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, WaitOptions};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::spawn::{self, Preparation, Spawned};
use crate::stall;

const PID_FILE: &str = "pid";
/// A process that waits on a dead disk can't be killed. It runs none of its own code again, though.
const KILL_DEADLINE: Duration = Duration::from_secs(60);

pub struct Process {
    pub pid: u32,
    pidfd: Arc<AsyncFd<OwnedFd>>,
}

/// Ends a VM from outside the task that owns it.
#[derive(Clone, Default)]
pub struct KillSwitch(Weak<AsyncFd<OwnedFd>>);

impl KillSwitch {
    pub fn trigger(&self) {
        let _ = self.0.upgrade().map(|pidfd| process::pidfd_send_signal(&*pidfd, Signal::KILL));
    }
}

impl Process {
    /// Also returns whether the process has got into its cgroup.
    pub fn spawn(
        command: &Command,
        preparation: &Preparation,
        folder: &Path,
    ) -> io::Result<(Self, io::Result<()>)> {
        let Spawned { pid, entered_cgroup } =
            spawn::spawn(command, preparation, &File::create_new(folder.join(PID_FILE))?)?;
        let opened = Self::open(pid.as_raw_pid() as u32).inspect_err(|_| {
            let _ = process::kill_process(pid, Signal::KILL);
            let _ = process::waitpid(Some(pid), WaitOptions::empty());
        });
        Ok((opened?, entered_cgroup))
    }

    /// Finds the process that an earlier supervisor started. Its arguments hold the VM's id.
    pub fn find(folder: &Path, vm_id: &str) -> Option<Self> {
        let process =
            Self::open(fs::read_to_string(folder.join(PID_FILE)).ok()?.trim().parse().ok()?).ok()?;
        // The arguments read as empty while the jailer execs Firecracker, and once a process has ended.
        for _ in 0..20 {
            let arguments = fs::read(format!("/proc/{}/cmdline", process.pid)).ok()?;
            if !arguments.is_empty() {
                return arguments
                    .split(|&byte| byte == 0)
                    .any(|word| word == vm_id.as_bytes())
                    .then_some(process);
            }
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        None
    }

    fn open(pid: u32) -> io::Result<Self> {
        let pidfd = process::pidfd_open(
            Pid::from_raw(pid as i32).ok_or(io::ErrorKind::InvalidInput)?,
            PidfdFlags::empty(),
        )?;
        Ok(Self { pid, pidfd: readiness::watch(pidfd, Interest::READABLE)?.into() })
    }

    pub fn join_stalls(&self, is_adopted: bool) -> stall::Member {
        stall::Member::new(self.pidfd.clone(), is_adopted)
    }

    pub fn kill_switch(&self) -> KillSwitch {
        KillSwitch(Arc::downgrade(&self.pidfd))
    }

    /// Waits for the process to exit. If it failed and we are its parent, returns how.
    pub async fn exited(&self) -> Option<String> {
        let _ = self.pidfd.readable().await;
        match self
            .status(WaitIdOptions::NOWAIT)
            .map(|status| (status.exit_status(), status.terminating_signal()))
        {
            Some((Some(code @ 1..), _)) => Some(format!("the VMM exited with code {code}")),
            Some((_, Some(signal))) => Some(format!("the VMM was killed by signal {signal}")),
            _ => None,
        }
    }

    pub async fn kill(&self) {
        self.kill_switch().trigger();
        if tokio::time::timeout(KILL_DEADLINE, self.pidfd.readable()).await.is_err() {
            tracing::warn!(pid = self.pid, "a VMM was killed, but has not ended");
        }
        self.status(WaitIdOptions::empty());
    }

    fn status(&self, options: WaitIdOptions) -> Option<process::WaitIdStatus> {
        let pidfd = WaitId::PidFd(std::os::fd::AsFd::as_fd(&*self.pidfd));
        process::waitid(pidfd, options | WaitIdOptions::EXITED | WaitIdOptions::NOHANG).ok()?
    }
}
