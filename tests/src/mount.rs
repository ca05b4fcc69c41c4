//! A file system on a loop device, for tests of reflinks and of a full disk. It needs root.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate, statvfs};
use tempfile::{NamedTempFile, TempDir};

use crate::{Cmd, work_folder};

pub struct Mount {
    path: PathBuf,
    _folder: TempDir,
}

impl Mount {
    /// `kind` is `ext4` or `xfs`.
    pub fn new(kind: &str, gib: u64) -> Self {
        let folder = TempDir::new_in(work_folder()).unwrap();
        let image = folder.path().join("image");
        let path = folder.path().join("mount");
        File::create(&image).unwrap().set_len(gib << 30).unwrap();
        fs::create_dir(&path).unwrap();
        Cmd::new(format!("mkfs.{kind}"))
            .words(if kind == "ext4" { "-q -m 0" } else { "-q" })
            .arg(&image)
            .ok();
        Cmd::new("mount").words("-o loop -t").arg(kind).arg(&image).arg(&path).ok();
        Self { path, _folder: folder }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn free_bytes(&self) -> u64 {
        rustix::fs::syncfs(File::open(&self.path).unwrap()).unwrap();
        statvfs(&self.path).map(|fs| fs.f_bavail * fs.f_frsize).unwrap()
    }

    /// Takes all the space but `leave` bytes, until the result is dropped.
    pub fn fill(&self, leave: u64) -> NamedTempFile {
        let filler = NamedTempFile::new_in(&self.path).unwrap();
        // A request for too much takes what there is, and then fails.
        let _ =
            fallocate(&filler, FallocateFlags::empty(), 0, self.free_bytes().saturating_sub(leave).max(1));
        filler
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        Cmd::new("umount").arg("--lazy").arg(&self.path).run();
    }
}
