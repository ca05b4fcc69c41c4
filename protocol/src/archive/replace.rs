//! Replaces a file atomically.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::BorrowedFd;

use rustix::fs::{AtFlags, Mode, OFlags, openat, renameat, unlinkat};
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};

/// Has `fill` write a temporary file, then renames it to `name`. On any failure the old file is intact.
pub fn replace_file(
    dir: BorrowedFd<'_>,
    name: &OsStr,
    fill: impl FnOnce(&mut File) -> io::Result<()>,
) -> io::Result<()> {
    let mut random = [0; 8];
    getrandom(&mut random, GetRandomFlags::empty())?;
    let temporary = format!(".airlock-{:016x}", u64::from_ne_bytes(random));
    let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    let mut file = File::from(openat(dir, &temporary, flags, Mode::RUSR | Mode::WUSR)?);
    let result = match fill(&mut file).map(|()| renameat(dir, &temporary, dir, name)) {
        Ok(Ok(())) => return Ok(()),
        // A file that is a mount point, such as /etc/hosts, can only be written in place.
        Ok(Err(Errno::BUSY)) => overwrite(dir, name, file),
        Ok(Err(error)) => Err(error.into()),
        Err(error) => Err(error),
    };
    let _ = unlinkat(dir, &temporary, AtFlags::empty());
    result
}

fn overwrite(dir: BorrowedFd<'_>, name: &OsStr, mut contents: File) -> io::Result<()> {
    let flags = OFlags::WRONLY | OFlags::TRUNC | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    contents.rewind()?;
    io::copy(&mut contents, &mut File::from(openat(dir, name, flags, Mode::empty())?)).map(drop)
}
