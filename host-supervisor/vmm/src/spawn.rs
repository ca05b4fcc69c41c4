//! Confines a VMM's process between its fork and its exec.

#![allow(unsafe_code)]

use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::{FdFlags, fcntl_setfd};
use rustix::process::{self, PTracer};

/// The child applies these to itself before it execs the VMM.
#[derive(Default)]
pub struct Preparation {
    /// The child writes its own id here, so no crash of the supervisor can leave it unrecorded.
    pub pid_file: Option<OwnedFd>,
    /// The child keeps only these descriptors above stderr.
    pub inherit: Vec<OwnedFd>,
    /// This lets a later supervisor, which is not the VMM's parent, read its memory.
    pub readable_memory: bool,
    pub landlock: Option<OwnedFd>,
    pub seccomp: Vec<seccompiler::BpfProgram>,
}

/// Puts the command in a session of its own, with none of our descriptors, and applies `preparation`.
pub fn detach(command: &mut Command, preparation: Preparation) {
    airlock_common::spawn::detach(command);
    // SAFETY: `prepare` makes system calls only. It neither allocates nor locks, so it is sound between
    // fork and exec.
    unsafe { command.pre_exec(move || prepare(&preparation)) };
}

fn prepare(preparation: &Preparation) -> io::Result<()> {
    if let Some(file) = &preparation.pid_file {
        let mut digits = [b' '; 10];
        write!(&mut digits[..], "{}", process::getpid().as_raw_pid())?;
        rustix::io::write(file, &digits)?;
    }
    for fd in &preparation.inherit {
        fcntl_setfd(fd, FdFlags::empty())?;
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
