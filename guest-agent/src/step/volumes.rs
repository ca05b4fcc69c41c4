//! Splits the writable drive into partitions, so that a step can have many file systems and the VM two drives.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::time::Duration;

use airlock_protocol::guest::Volume;

use super::wait::retry;
use crate::ioctl;

/// The driver learns of a new size a moment after the VMM does.
const GROW_TIMEOUT: Duration = Duration::from_secs(30);
/// What is still mounted after this long is held by the kernel, as a loop device's file is.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Volumes {
    drive: File,
    path: PathBuf,
    count: usize,
}

impl Volumes {
    pub fn add(path: &Path, volumes: &[Volume]) -> io::Result<Self> {
        let mut drive = File::open(path)?;
        let end = volumes.iter().map(|volume| volume.offset + volume.bytes).max().unwrap_or(0);
        retry(GROW_TIMEOUT, || match drive.seek(SeekFrom::End(0))? {
            size if size < end => Err(io::Error::other("the drive has not grown")),
            _ => Ok(()),
        })?;
        for (number, volume) in (1..).zip(volumes) {
            ioctl::add_partition(&drive, number, volume.offset, volume.bytes)?;
        }
        Ok(Self { drive, path: path.into(), count: volumes.len() })
    }

    pub fn device(&self, index: u32) -> PathBuf {
        format!("{}{}", self.path.display(), index + 1).into()
    }

    /// Succeeds only once every volume is unmounted, with all of its data written.
    pub fn remove(&self) -> io::Result<()> {
        let remove = |number| retry(RELEASE_TIMEOUT, || ioctl::remove_partition(&self.drive, number));
        (1..=self.count).try_for_each(remove)
    }
}
