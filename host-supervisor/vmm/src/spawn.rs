//! Starts a VMM's process, already confined and inside its cgroup.
//!
//! The child borrows the supervisor's memory until it execs, as with `posix_spawn`. A fork would copy the page tables,
//! and stop every other thread meanwhile. A later move into a cgroup would take a lock that all forks on the host need.

#![allow(unsafe_code)]

use std::convert::Infallible;
use std::ffi::{CString, OsStr, c_char, c_int, c_void};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::process::Command;
use std::ptr;

use nix::sys::signal::{SigSet, SigmaskHow};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{self, Gid, PTracer, Pid, Uid, WaitOptions};
use rustix::thread::{set_thread_gid, set_thread_groups, set_thread_uid};

use crate::cgroup::Entrance;

/// Unoptimised code runs on it.
const STACK_BYTES: usize = 128 << 10;
const CLONE_FLAGS: c_int = libc::CLONE_VM | libc::CLONE_VFORK;
const CLONE_INTO_CGROUP: u64 = 1 << 33;
/// The supervisor handles or ignores these.
const CHANGED_SIGNALS: [c_int; 4] = [libc::SIGCHLD, libc::SIGINT, libc::SIGPIPE, libc::SIGTERM];

/// The child applies these to itself before it execs the VMM.
#[derive(Default)]
pub struct Preparation {
    /// Without these, it gets /dev/null.
    pub stdin: Option<File>,
    pub output: Option<File>,
    pub uid: Option<u32>,
    pub cgroup: Entrance,
    /// The child keeps only these descriptors above stderr.
    pub inherit: Vec<OwnedFd>,
    /// This lets a later supervisor, which is not the VMM's parent, read its memory.
    pub readable_memory: bool,
    pub landlock: Option<OwnedFd>,
    pub seccomp: Vec<seccompiler::BpfProgram>,
}

pub struct Spawned {
    pub pid: Pid,
    /// The VMM runs even if it could not enter its cgroup.
    pub entered_cgroup: io::Result<()>,
}

/// The child reads this, and leaves its errors here.
struct Shared<'a> {
    preparation: &'a Preparation,
    argv: Vec<*const c_char>,
    folder: CString,
    null: File,
    pid_file: &'a File,
    is_in_cgroup: bool,
    entered_cgroup: io::Result<()>,
    failure: Option<io::Error>,
}

/// Runs the command's program, arguments and folder, in a session of its own and with no variables. The child writes
/// its own id to `pid_file`, so no crash of the supervisor can leave it unrecorded.
pub fn spawn(command: &Command, preparation: &Preparation, pid_file: &File) -> io::Result<Spawned> {
    let c_string = |word: &OsStr| CString::new(word.as_bytes());
    let words = [command.get_program()].into_iter().chain(command.get_args());
    let words = words.map(c_string).collect::<Result<Vec<_>, _>>()?;
    let mut shared = Shared {
        preparation,
        argv: words.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect(),
        folder: c_string(command.get_current_dir().map_or("/".as_ref(), |folder| folder.as_os_str()))?,
        null: File::options().read(true).write(true).open("/dev/null")?,
        pid_file,
        is_in_cgroup: false,
        entered_cgroup: Ok(()),
        failure: None,
    };
    let (mut exec_ended, in_child) = io::pipe()?;
    // The supervisor's handlers must not run in the child, which shares its memory.
    let mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let pid = clone(&mut shared);
    let _ = mask.thread_set_mask();
    let pid = pid?;
    // This thread wakes before the exec has closed the child's copies of our descriptors.
    drop(in_child);
    let _ = exec_ended.read_to_end(&mut Vec::new());
    if let Some(failure) = shared.failure {
        let _ = process::waitpid(Some(pid), WaitOptions::empty());
        return Err(failure);
    }
    Ok(Spawned { pid, entered_cgroup: shared.entered_cgroup })
}

/// Returns once the child has started its program, or failed.
fn clone(shared: &mut Shared<'_>) -> io::Result<Pid> {
    let mut stack = Box::<[u128]>::new_uninit_slice(STACK_BYTES / size_of::<u128>());
    let stack = stack.as_mut_ptr_range();
    if let Some(folder) = &shared.preparation.cgroup.folder {
        // SAFETY: the struct holds only numbers, so zeros are valid.
        let mut arguments: libc::clone_args = unsafe { std::mem::zeroed() };
        arguments.flags = CLONE_FLAGS as u64 | CLONE_INTO_CGROUP;
        arguments.exit_signal = libc::SIGCHLD as u64;
        arguments.stack = stack.start as u64;
        arguments.stack_size = STACK_BYTES as u64;
        arguments.cgroup = folder.as_raw_fd() as u64;
        shared.is_in_cgroup = true;
        // SAFETY: the flags suspend this thread until the child execs or exits, so the stack and `shared` outlive
        // its use of them, and nothing else touches them. The stack's top is aligned to 16 bytes.
        let pid = unsafe { clone3(&arguments, ptr::from_mut(shared).cast()) };
        if let Some(pid) = Pid::from_raw(pid.max(0)) {
            return Ok(pid);
        }
        // A container's seccomp filter may refuse that call. The child then moves itself.
        shared.is_in_cgroup = false;
    }
    // SAFETY: as above.
    let pid = unsafe {
        libc::clone(child_main, stack.end.cast(), CLONE_FLAGS | libc::SIGCHLD, ptr::from_mut(shared).cast())
    };
    Pid::from_raw(pid.max(0)).ok_or_else(io::Error::last_os_error)
}

/// Runs [`child_main`] in a new process, and returns its id or a negated errno. libc has no wrapper for this call.
///
/// # Safety
///
/// `arguments` must name a stack, and that and `shared` must be valid until the child execs or exits.
unsafe fn clone3(arguments: &libc::clone_args, shared: *mut c_void) -> i32 {
    let result: i64;
    // SAFETY: the parent sees an ordinary system call. The child starts on its own stack with the same registers,
    // and never leaves this block, since `child_main` does not return.
    unsafe {
        std::arch::asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, r12",
            "call r13",
            "ud2",
            "2:",
            inlateout("rax") libc::SYS_clone3 => result,
            in("rdi") ptr::from_ref(arguments),
            in("rsi") size_of::<libc::clone_args>(),
            in("r12") shared,
            in("r13") child_main as extern "C" fn(*mut c_void) -> c_int,
            out("rcx") _,
            out("r11") _,
        );
    }
    result as i32
}

extern "C" fn child_main(shared: *mut c_void) -> c_int {
    // SAFETY: `clone` passed its `Shared`, and is suspended.
    let shared = unsafe { &mut *shared.cast::<Shared<'_>>() };
    let Err(failure) = exec(shared);
    shared.failure = Some(failure);
    // SAFETY: this ends only the child, and runs none of the supervisor's exit handlers.
    unsafe { libc::_exit(127) }
}

/// The supervisor's other threads share this memory, so this must neither allocate nor take a lock.
fn exec(shared: &mut Shared<'_>) -> io::Result<Infallible> {
    let preparation = shared.preparation;
    let mut digits = [b' '; 10];
    write!(&mut digits[..], "{}", process::getpid().as_raw_pid())?;
    rustix::io::write(shared.pid_file, &digits)?;
    if !shared.is_in_cgroup {
        shared.entered_cgroup = preparation.cgroup.enter();
    }
    airlock_common::spawn::detach_self()?;
    let output = preparation.output.as_ref().unwrap_or(&shared.null);
    rustix::stdio::dup2_stdin(preparation.stdin.as_ref().unwrap_or(&shared.null))?;
    rustix::stdio::dup2_stdout(output)?;
    rustix::stdio::dup2_stderr(output)?;
    process::chdir(shared.folder.as_c_str())?;
    confine(preparation)?;
    for signal in CHANGED_SIGNALS {
        // SAFETY: a default action runs no code of ours, and the child has its own table of them.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
    SigSet::empty().thread_set_mask()?;
    // SAFETY: both arrays end in a null pointer, and `spawn` keeps the strings alive.
    unsafe { libc::execve(shared.argv[0], shared.argv.as_ptr(), [ptr::null()].as_ptr()) };
    Err(io::Error::last_os_error())
}

fn confine(preparation: &Preparation) -> io::Result<()> {
    for fd in &preparation.inherit {
        fcntl_setfd(fd, FdFlags::empty())?;
    }
    if let Some(uid) = preparation.uid {
        // libc's wrappers would change the user of the supervisor's threads. The kernel now marks the shared memory
        // as not dumpable, which keeps that user out of it. A user namespace may forbid the first call.
        let _ = set_thread_groups(&[]);
        set_thread_gid(Gid::from_raw(uid))?;
        set_thread_uid(Uid::from_raw(uid))?;
    }
    if preparation.readable_memory {
        // This fails without Yama, where it isn't needed.
        let _ = process::set_ptracer(PTracer::Any);
    }
    if let Some(ruleset) = &preparation.landlock {
        rustix::thread::set_no_new_privs(true)?;
        // SAFETY: the call takes an open descriptor and flags, and no pointers.
        if unsafe { libc::syscall(libc::SYS_landlock_restrict_self, ruleset.as_raw_fd(), 0) } != 0 {
            return Err(io::Error::last_os_error());
        }
    }
    for filter in &preparation.seccomp {
        seccompiler::apply_filter(filter).map_err(|_| io::Error::last_os_error())?;
    }
    Ok(())
}

#[test]
fn a_child_gets_its_words_and_output_and_a_missing_program_is_an_error() {
    let [output, pid_file] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
    let preparation = Preparation { output: output.reopen().ok(), ..Preparation::default() };
    let mut command = Command::new("/bin/sh");
    command.args(["-c", "echo $$ $PWD ${HOME:-nowhere}"]).current_dir("/dev");
    let Spawned { pid, .. } = spawn(&command, &preparation, pid_file.as_file()).unwrap();
    process::waitpid(Some(pid), WaitOptions::empty()).unwrap();
    let [output, recorded] = [&output, &pid_file].map(|file| std::fs::read_to_string(file).unwrap());
    assert_eq!(output, format!("{} /dev nowhere\n", recorded.trim()));
    let missing = spawn(&Command::new("/missing"), &preparation, pid_file.as_file());
    assert_eq!(missing.err().map(|error| error.kind()), Some(io::ErrorKind::NotFound));
}
