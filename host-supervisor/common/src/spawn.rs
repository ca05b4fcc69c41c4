//! Starts processes that outlive their starter: the supervisor, and VMMs.

#![allow(unsafe_code)]

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

/// Puts the command in a session of its own, with none of our descriptors.
pub fn detach(command: &mut Command) {
    // SAFETY: `detach_self` makes system calls only. It neither allocates nor locks, so it is sound between
    // fork and exec.
    unsafe { command.pre_exec(detach_self) };
}

/// A child calls this before its exec, to leave our session and give up our descriptors.
pub fn detach_self() -> std::io::Result<()> {
    rustix::process::setsid()?;
    // SAFETY: this only marks descriptors. A kernel before 5.11 refuses, and ours are marked already.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) };
    Ok(())
}

pub fn find_program(name: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH")?;
    let runnable = |file: &PathBuf| {
        file.is_absolute() && file.is_file() && rustix::fs::access(file, rustix::fs::Access::EXEC_OK).is_ok()
    };
    std::env::split_paths(&path).map(|folder| folder.join(name)).find(runnable)
}
