//! An image's own init is PID 1 of a new PID namespace, which commands join so that they see its services.
//!
//! It has a mount namespace too, only for its /proc. All other mounts propagate both ways.

use std::fs::File;
use std::io;

use nix::errno::Errno;
use nix::mount::{MsFlags, mount};
use nix::sched::{CloneFlags, setns};
use nix::unistd::Pid;

pub struct InitNamespaces {
    own_pids: File,
    pids: File,
    mounts: File,
}

impl InitNamespaces {
    pub fn of(init: Pid) -> io::Result<Self> {
        Ok(Self {
            own_pids: File::open("/proc/self/ns/pid")?,
            pids: File::open(format!("/proc/{init}/ns/pid"))?,
            mounts: File::open(format!("/proc/{init}/ns/mnt"))?,
        })
    }
}

/// The namespaces that a child starts in.
#[derive(Clone, Copy)]
pub enum Namespaces<'a> {
    Agent,
    Init(&'a InitNamespaces),
    New,
}

impl Namespaces<'_> {
    /// Runs `clone` with the flags that it needs. A PID namespace can be joined only by the parent, for its children.
    pub fn around_clone<T>(self, clone: impl FnOnce(CloneFlags) -> Result<T, Errno>) -> Result<T, Errno> {
        match self {
            Self::Agent => clone(CloneFlags::empty()),
            Self::New => clone(CloneFlags::CLONE_NEWPID | CloneFlags::CLONE_NEWNS),
            Self::Init(init) => {
                setns(&init.pids, CloneFlags::CLONE_NEWPID)?;
                let cloned = clone(CloneFlags::empty());
                setns(&init.own_pids, CloneFlags::CLONE_NEWPID).and(cloned)
            }
        }
    }

    /// This doesn't allocate, so a child that shares the agent's memory may call it.
    pub fn set_up_child(self) -> Result<(), Errno> {
        match self {
            Self::Agent => Ok(()),
            Self::Init(init) => setns(&init.mounts, CloneFlags::CLONE_NEWNS),
            Self::New => {
                let none = None::<&str>;
                mount(none, c"/proc", none, MsFlags::MS_PRIVATE, none)?;
                let flags = MsFlags::MS_NOSUID | MsFlags::MS_NODEV | MsFlags::MS_NOEXEC;
                mount(Some(c"proc"), c"/proc", Some(c"proc"), flags, none)
            }
        }
    }
}
