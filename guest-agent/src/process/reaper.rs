//! The one place that reaps children: our own, and every orphan in the guest.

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
    awaited: HashMap<Pid, oneshot::Sender<WaitStatus>>,
    starting: usize,
    /// A child can end before its starter has learnt its id. Kept only while one is starting.
    early: HashMap<Pid, WaitStatus>,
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
                    shared.reaped(Pid::from_raw(pid.as_raw_pid()), status);
                    tokio::task::consume_budget().await;
                }
            }
        });
        Ok(reaper)
    }

    fn children(&self) -> MutexGuard<'_, Children> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn reaped(&self, pid: Pid, status: WaitStatus) {
        let mut children = self.children();
        if let Some(waiter) = children.awaited.remove(&pid) {
            let _ = waiter.send(status);
        } else if children.starting > 0 {
            children.early.insert(pid, status);
        }
    }

    /// Runs `spawn`, and returns its child with a promise of how that child ends.
    pub fn watch<T, E>(
        &self,
        spawn: impl FnOnce() -> Result<(Pid, T), E>,
    ) -> Result<(Pid, T, oneshot::Receiver<WaitStatus>), E> {
        self.children().starting += 1;
        let spawned = spawn();
        let mut children = self.children();
        let watched = spawned.map(|(pid, rest)| {
            let (sender, receiver) = oneshot::channel();
            match children.early.remove(&pid) {
                Some(status) => drop(sender.send(status)),
                None => drop(children.awaited.insert(pid, sender)),
            }
            (pid, rest, receiver)
        });
        children.starting -= 1;
        if children.starting == 0 {
            children.early.clear();
        }
        watched
    }
}
