//! Stops all of this process's VMs at once, for while the host's disk is full.
//!
//! A signal does it, since that is quick, needs no answer from the VMM, and leaves vsock as it is. A VM that the
//! supervisor is waiting for is exempt, so that no stall can fail a snapshot or a restore halfway.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};

use airlock_common::locks::lock;
use rustix::process::{Signal, pidfd_send_signal};
use tokio::io::unix::AsyncFd;

static ALL: Mutex<Vmms> = Mutex::new(Vmms { is_stalled: false, by_pidfd: BTreeMap::new() });

struct Vmms {
    is_stalled: bool,
    by_pidfd: BTreeMap<RawFd, Entry>,
}

struct Entry {
    pidfd: Arc<AsyncFd<OwnedFd>>,
    exemptions: usize,
    is_stopped: bool,
}

impl Entry {
    fn apply(&mut self, is_stalled: bool) {
        let must_stop = is_stalled && self.exemptions == 0;
        if std::mem::replace(&mut self.is_stopped, must_stop) != must_stop {
            let _ = pidfd_send_signal(&*self.pidfd, if must_stop { Signal::STOP } else { Signal::CONT });
        }
    }
}

pub fn set_stalled(is_stalled: bool) {
    let mut all = lock(&ALL);
    all.is_stalled = is_stalled;
    all.by_pidfd.values_mut().for_each(|entry| entry.apply(is_stalled));
}

/// A VMM takes part in stalls until this is dropped.
pub(crate) struct Member(RawFd);

impl Member {
    /// An adopted VMM `may_be_stopped`, by a supervisor that ended during a stall.
    pub fn new(pidfd: Arc<AsyncFd<OwnedFd>>, may_be_stopped: bool) -> Self {
        let member = Self(pidfd.as_raw_fd());
        lock(&ALL).by_pidfd.insert(member.0, Entry { pidfd, exemptions: 0, is_stopped: may_be_stopped });
        member
    }

    pub fn exempt(&self) -> Exemption<'_> {
        self.count_exemption(1);
        Exemption(self)
    }

    fn count_exemption(&self, change: isize) {
        let Vmms { is_stalled, by_pidfd } = &mut *lock(&ALL);
        if let Some(entry) = by_pidfd.get_mut(&self.0) {
            entry.exemptions = entry.exemptions.saturating_add_signed(change);
            entry.apply(*is_stalled);
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        lock(&ALL).by_pidfd.remove(&self.0);
    }
}

pub(crate) struct Exemption<'a>(&'a Member);

impl Drop for Exemption<'_> {
    fn drop(&mut self) {
        self.0.count_exemption(-1);
    }
}
