//! Starts a child as `posix_spawn` does, without copying the agent's memory, but also inside a cgroup
//! and as another user.
//!
//! Some calls go straight to libc. nix has no `close_range`, its `execve` allocates, and its `clone` needs
//! an initialized stack, which every spawn would have to zero.

#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ffi::{CString, c_char, c_int, c_uint, c_void};
use std::os::fd::BorrowedFd;
use std::ptr;

use nix::errno::Errno;
use nix::sys::signal::{self, SigHandler, SigSet, Signal};
use nix::unistd::{self, Pid};
use rustix::process::{Gid, Uid, setpriority_process};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use crate::ioctl;

const STACK_SIZE: usize = 64 << 10;

pub struct Plan<'a> {
    /// The paths to try, in order.
    pub programs: Vec<CString>,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    /// The first of these that can be entered is the working directory.
    pub folders: Vec<CString>,
    pub cgroup_procs: BorrowedFd<'a>,
    pub stdio: [BorrowedFd<'a>; 3],
    pub terminal: bool,
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
}

pub enum Failed {
    SetUp(Errno),
    Folder(Errno),
    Exec(Errno),
}

struct Shared<'a> {
    plan: &'a Plan<'a>,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    failed: Option<Failed>,
}

/// Blocks this thread until the child has started its program.
pub fn spawn(plan: &Plan<'_>) -> Result<Pid, Failed> {
    let pointers = |strings: &[CString]| strings.iter().map(|s| s.as_ptr()).chain([ptr::null()]).collect();
    let mut shared = Shared { plan, argv: pointers(&plan.argv), env: pointers(&plan.env), failed: None };
    let mut stack = Box::<[u128]>::new_uninit_slice(STACK_SIZE / size_of::<u128>());
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;

    // The agent's handlers must not run in the child, which shares its memory.
    set_signal_mask(SigSet::all());
    // SAFETY: CLONE_VFORK suspends this thread until the child execs or exits, so `stack` and `shared`
    // outlive the child's use of them and nothing else touches them. The stack's top is 16-byte aligned.
    let pid =
        unsafe { libc::clone(child, stack.as_mut_ptr_range().end.cast(), flags, (&raw mut shared).cast()) };
    let cloned = Errno::result(pid);
    set_signal_mask(SigSet::empty());

    match shared.failed {
        Some(failed) => Err(failed),
        None => cloned.map(Pid::from_raw).map_err(Failed::SetUp),
    }
}

extern "C" fn child(shared: *mut c_void) -> c_int {
    // SAFETY: `spawn` passed its `Shared`, and is suspended.
    let shared = unsafe { &mut *shared.cast::<Shared<'_>>() };
    let Err(failed) = become_program(shared);
    shared.failed = Some(failed);
    127
}

/// Other threads of the agent share this memory, so: no allocation, no locks, only system calls.
fn become_program(shared: &Shared<'_>) -> Result<Infallible, Failed> {
    let plan = shared.plan;
    set_up(plan).map_err(Failed::SetUp)?;
    let mut entered = Ok(());
    for folder in &plan.folders {
        entered = unistd::chdir(folder.as_c_str());
        if entered.is_ok() {
            break;
        }
    }
    entered.map_err(Failed::Folder)?;

    for signal in [Signal::SIGPIPE, Signal::SIGCHLD] {
        // SAFETY: restoring a default action runs no code of ours, and the child has its own table.
        let _ = unsafe { signal::signal(signal, SigHandler::SigDfl) };
    }
    set_signal_mask(SigSet::empty());
    let mut worst = Errno::ENOENT;
    for program in &plan.programs {
        // SAFETY: both arrays end in a null pointer, and point into strings that `plan` keeps alive.
        unsafe { libc::execve(program.as_ptr(), shared.argv.as_ptr(), shared.env.as_ptr()) };
        match Errno::last() {
            Errno::ENOENT | Errno::ENOTDIR => {}
            Errno::EACCES => worst = Errno::EACCES,
            error => return Err(Failed::Exec(error)),
        }
    }
    Err(Failed::Exec(worst))
}

fn set_up(plan: &Plan<'_>) -> Result<(), Errno> {
    unistd::write(plan.cgroup_procs, b"0")?;
    setpriority_process(None, 0).map_err(to_nix_errno)?;
    unistd::setsid()?;
    if plan.terminal {
        ioctl::set_controlling_terminal(plan.stdio[0])?;
    }
    unistd::dup2_stdin(plan.stdio[0])?;
    unistd::dup2_stdout(plan.stdio[1])?;
    unistd::dup2_stderr(plan.stdio[2])?;
    set_cloexec_above_stdio()?;
    // nix goes through libc, whose wrappers would change the user of every thread in the agent.
    set_thread_groups(&plan.groups).map_err(to_nix_errno)?;
    set_thread_gid(plan.gid).map_err(to_nix_errno)?;
    set_thread_uid(plan.uid).map_err(to_nix_errno)
}

/// portable-pty sets close-on-exec only after it has opened a terminal. A child that was cloned in between
/// would otherwise inherit another command's terminal.
fn set_cloexec_above_stdio() -> Result<(), Errno> {
    // SAFETY: the call takes no pointers, and changes only flags in the child's own descriptor table.
    let result = unsafe { libc::syscall(libc::SYS_close_range, 3, c_uint::MAX, libc::CLOSE_RANGE_CLOEXEC) };
    Errno::result(result).map(drop)
}

fn to_nix_errno(error: rustix::io::Errno) -> Errno {
    Errno::from_raw(error.raw_os_error())
}

fn set_signal_mask(mask: SigSet) {
    // The call fails only for an invalid `how`.
    let _ = mask.thread_set_mask();
}

/// Signals a process group. It takes a number, because nix's `Signal` lacks the real-time signals.
pub fn signal_group(leader: Pid, signal: c_int) -> Result<(), Errno> {
    // SAFETY: `killpg` takes no pointers.
    Errno::result(unsafe { libc::killpg(leader.as_raw(), signal) }).map(drop)
}
