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

use super::namespaces::Namespaces;
use crate::ioctl;

const STACK_SIZE: usize = 64 << 10;

pub struct SpawnOptions<'a> {
    /// The child tries these paths in order.
    pub programs: Vec<CString>,
    pub argv: Vec<CString>,
    pub env: Vec<CString>,
    /// The first of these that can be entered is the working directory.
    pub dirs: Vec<CString>,
    pub cgroup_procs: BorrowedFd<'a>,
    pub namespaces: Namespaces<'a>,
    pub stdio: [BorrowedFd<'a>; 3],
    pub terminal: bool,
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
}

#[derive(Clone, Copy)]
pub struct Child {
    pub pid: Pid,
    /// This is its pid as other commands see it, which differs under an image's own init.
    pub visible_pid: Pid,
}

pub enum SpawnError {
    Setup(Errno),
    Chdir(Errno),
    Exec(Errno),
}

struct Shared<'a> {
    options: &'a SpawnOptions<'a>,
    argv: Vec<*const c_char>,
    env: Vec<*const c_char>,
    visible_pid: Pid,
    error: Option<SpawnError>,
}

/// Blocks this thread until the child has started its program.
pub fn spawn(options: &SpawnOptions<'_>) -> Result<Child, SpawnError> {
    let pointers = |strings: &[CString]| strings.iter().map(|s| s.as_ptr()).chain([ptr::null()]).collect();
    let mut shared = Shared {
        options,
        argv: pointers(&options.argv),
        env: pointers(&options.env),
        visible_pid: Pid::from_raw(0),
        error: None,
    };
    let mut stack = Box::<[u128]>::new_uninit_slice(STACK_SIZE / size_of::<u128>());
    let flags = libc::CLONE_VM | libc::CLONE_VFORK | libc::SIGCHLD;

    // The agent's handlers must not run in the child, which shares its memory.
    set_signal_mask(SigSet::all());
    let cloned = options.namespaces.around_clone(|more_flags| {
        let top = stack.as_mut_ptr_range().end.cast();
        // SAFETY: CLONE_VFORK suspends this thread until the child execs or exits, so `stack` and `shared`
        // outlive the child's use of them and nothing else touches them. The stack's top is 16-byte aligned.
        Errno::result(unsafe {
            libc::clone(child_main, top, flags | more_flags.bits(), (&raw mut shared).cast())
        })
    });
    set_signal_mask(SigSet::empty());

    match shared.error {
        Some(error) => Err(error),
        None => cloned
            .map(|pid| Child { pid: Pid::from_raw(pid), visible_pid: shared.visible_pid })
            .map_err(SpawnError::Setup),
    }
}

extern "C" fn child_main(shared: *mut c_void) -> c_int {
    // SAFETY: `spawn` passed its `Shared`, and is suspended.
    let shared = unsafe { &mut *shared.cast::<Shared<'_>>() };
    shared.visible_pid = unistd::getpid();
    let Err(error) = exec_in_child(shared);
    shared.error = Some(error);
    127
}

/// The agent's other threads share this memory, so this must neither allocate nor take a lock.
fn exec_in_child(shared: &Shared<'_>) -> Result<Infallible, SpawnError> {
    let options = shared.options;
    set_up_child(options).map_err(SpawnError::Setup)?;
    let mut entered = Ok(());
    for dir in &options.dirs {
        entered = unistd::chdir(dir.as_c_str());
        if entered.is_ok() {
            break;
        }
    }
    entered.map_err(SpawnError::Chdir)?;

    for signal in [Signal::SIGPIPE, Signal::SIGCHLD] {
        // SAFETY: restoring a default action runs no code of ours, and the child has its own table.
        let _ = unsafe { signal::signal(signal, SigHandler::SigDfl) };
    }
    set_signal_mask(SigSet::empty());
    let mut reported = Errno::ENOENT;
    for program in &options.programs {
        // SAFETY: both arrays end in a null pointer, and point into strings that `options` keeps alive.
        unsafe { libc::execve(program.as_ptr(), shared.argv.as_ptr(), shared.env.as_ptr()) };
        match Errno::last() {
            Errno::ENOENT | Errno::ENOTDIR => {}
            Errno::EACCES => reported = Errno::EACCES,
            error => return Err(SpawnError::Exec(error)),
        }
    }
    Err(SpawnError::Exec(reported))
}

fn set_up_child(options: &SpawnOptions<'_>) -> Result<(), Errno> {
    unistd::write(options.cgroup_procs, b"0")?;
    options.namespaces.set_up_child()?;
    setpriority_process(None, 0).map_err(to_nix_errno)?;
    unistd::setsid()?;
    if options.terminal {
        ioctl::set_controlling_terminal(options.stdio[0])?;
    }
    unistd::dup2_stdin(options.stdio[0])?;
    unistd::dup2_stdout(options.stdio[1])?;
    unistd::dup2_stderr(options.stdio[2])?;
    set_cloexec_above_stdio()?;
    // nix goes through libc, whose wrappers would change the user of every thread in the agent.
    set_thread_groups(&options.groups).map_err(to_nix_errno)?;
    set_thread_gid(options.gid).map_err(to_nix_errno)?;
    set_thread_uid(options.uid).map_err(to_nix_errno)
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
