//! Grows the disk's file system while it is mounted.

use std::ffi::CStr;
use std::fs;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use airlock_protocol::guest::Failure;
use airlock_protocol::guest::failure::Kind;
use airlock_protocol::{Describe, OLD_DISK};
use rustix::fs::{fstat, fstatvfs, major, minor};
use rustix::mount::{FsPickFlags, fsconfig_reconfigure, fsconfig_set_flag, fspick};

use crate::ioctl::resize_ext4;

/// With `discard`, what the guest deletes goes back to the host.
pub const OPTIONS: &CStr = c"noinit_itable,discard";
/// No crash of the host leaves a step's disk to be read again, so the host needn't sync it. Most steps are too short
/// to gain from the bitmaps of a large disk being read ahead.
pub const STEP_OPTIONS: &CStr = c"noinit_itable,discard,nobarrier,no_prefetch_block_bitmaps";

const SECTOR_BYTES: u64 = 512;
/// One block of group descriptors covers this many blocks.
const BLOCKS_PER_STEP: u64 = 128 * 32_768;
const NOTICE_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// Returns a path that reaches the disk's own root, which is outside the guest's.
pub fn path(disk: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", disk.as_raw_fd()).into()
}

/// Otherwise the first allocation on the newly mounted `device` would prepare many block groups for use.
pub fn limit_prefetch(device: &Path) {
    let settings = Path::new("/sys/fs/ext4").join(device.file_name().unwrap_or_default());
    let _ = fs::write(settings.join("mb_prefetch"), "1");
}

pub fn grow(disk: &OwnedFd, min_bytes: u64) -> Result<(), Failure> {
    match wait_for_size(disk, min_bytes).and_then(|bytes| resize(disk, bytes)) {
        // The kernel refuses a file system that has the feature sparse_super2.
        Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
            Err(Failure::new(Kind::Invalid, OLD_DISK))
        }
        outcome => outcome.describe("growing the file system"),
    }
}

/// The driver learns of a new size from an interrupt, a moment after the VMM does.
fn wait_for_size(disk: &OwnedFd, min_bytes: u64) -> io::Result<u64> {
    let device = fstat(disk)?.st_dev;
    let size = format!("/sys/dev/block/{}:{}/size", major(device), minor(device));
    let start = Instant::now();
    while start.elapsed() < NOTICE_TIMEOUT {
        let sectors: u64 = fs::read_to_string(&size)?.trim().parse().map_err(io::Error::other)?;
        if sectors * SECTOR_BYTES >= min_bytes {
            return Ok(sectors * SECTOR_BYTES);
        }
        std::thread::sleep(POLL_INTERVAL);
    }
    Err(io::Error::other("the device has not grown"))
}

fn resize(disk: &OwnedFd, bytes: u64) -> io::Result<()> {
    // Under `noinit_itable` the kernel would write zeros over each new inode table, and so fill the host's holes.
    set_option(disk, "init_itable")?;
    let resized = resize_in_steps(disk, bytes);
    set_option(disk, "noinit_itable").and(resized)?;
    Ok(nix::unistd::syncfs(disk)?)
}

/// If one step ends the old descriptor blocks and begins a new one, Linux 6.12 writes the new one's backups over
/// other blocks.
fn resize_in_steps(disk: &OwnedFd, bytes: u64) -> io::Result<()> {
    let current = fstatvfs(disk)?;
    let blocks = bytes / current.f_frsize;
    for step in (current.f_blocks.next_multiple_of(BLOCKS_PER_STEP)..blocks).step_by(BLOCKS_PER_STEP as usize)
    {
        match resize_ext4(disk, step) {
            // The current size leaves the metadata out, so the first steps may be behind the real one.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => {}
            outcome => outcome?,
        }
    }
    resize_ext4(disk, blocks)
}

fn set_option(disk: &OwnedFd, option: &str) -> io::Result<()> {
    let context = fspick(disk, "", FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC)?;
    fsconfig_set_flag(&context, option)?;
    Ok(fsconfig_reconfigure(&context)?)
}
