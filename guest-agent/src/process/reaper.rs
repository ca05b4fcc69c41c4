//! Reaps every child: the agent's own, and the guest's orphans. Nothing else may call `wait`.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use nix::unistd::Pid;
use rustix::process::{WaitOptions, WaitStatus, wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

#[derive(Default)]
pub struct Reaper(Mutex<Children>);

#[derive(Default)]
struct Children {
    waiters: HashMap<Pid, oneshot::Sender<WaitStatus>>,
    starting: usize,
    /// A child can exit before `spawn` returns its pid, so unclaimed exits are kept during a spawn.
    early_exits: HashMap<Pid, WaitStatus>,
}

impl Reaper {
    pub fn start() -> io::Result<Arc<Self>> {
        let reaper = Arc::new(Self::default());
        let mut exits = signal(SignalKind::child())?;
        let shared = reaper.clone();
        tokio::spawn(async move {
            while exits.recv().await.is_some() {
                // nix's `waitpid` would lose the status of a child that a real-time signal killed.
                while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                    shared.record_exit(Pid::from_raw(pid.as_raw_pid()), status);
                    tokio::task::consume_budget().await;
                }
            }
        });
        Ok(reaper)
    }

    fn children(&self) -> MutexGuard<'_, Children> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn record_exit(&self, pid: Pid, status: WaitStatus) {
        let mut children = self.children();
        if let Some(waiter) = children.waiters.remove(&pid) {
            let _ = waiter.send(status);
        } else if children.starting > 0 {
            children.early_exits.insert(pid, status);
        }
    }

    /// Runs `spawn`, and also returns a receiver for the child's exit status.
    pub fn spawn_tracked<T, E>(
        &self,
        spawn: impl FnOnce() -> Result<(Pid, T), E>,
    ) -> Result<(T, oneshot::Receiver<WaitStatus>), E> {
        self.children().starting += 1;
        let spawned = spawn();
        let mut children = self.children();
        let tracked = spawned.map(|(pid, rest)| {
            let (sender, receiver) = oneshot::channel();
            match children.early_exits.remove(&pid) {
                Some(status) => drop(sender.send(status)),
                None => drop(children.waiters.insert(pid, sender)),
            }
            (rest, receiver)
        });
        children.starting -= 1;
        if children.starting == 0 {
            children.early_exits.clear();
        }
        tracked
    }
}
