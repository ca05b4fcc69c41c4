//! Makes the files and folders that a mount needs to lie on, and removes them without a trace.

use std::fs::{self, File, FileTimes};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, unlinkat};

/// It is found through its folder's handle, since a step may rename that folder.
struct Created {
    parent: File,
    name: PathBuf,
    is_dir: bool,
}

/// What was made for one mount, parents first.
pub struct MountPoint(Vec<Created>);

impl MountPoint {
    /// `target` is absolute, and leads through no link.
    pub fn create(target: &Path, is_dir: bool) -> io::Result<Self> {
        let missing: Vec<_> =
            target.ancestors().take_while(|path| path.symlink_metadata().is_err()).collect();
        let create = |&path: &&Path| {
            let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
            // Opening a FIFO would block.
            if !parent.is_dir() {
                return Err(io::ErrorKind::NotADirectory.into());
            }
            let parent = File::open(parent)?;
            let is_dir = is_dir || path != target;
            keeping_time(&parent, || {
                if is_dir { fs::create_dir(path) } else { File::create_new(path).map(drop) }
            })?;
            Ok(Created { parent, name: name.into(), is_dir })
        };
        missing.iter().rev().map(create).collect::<io::Result<_>>().map(Self)
    }

    /// A folder in which the step has put files of its own stays.
    pub fn remove(self) {
        for Created { parent, name, is_dir } in self.0.into_iter().rev() {
            let flags = if is_dir { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            let _ = keeping_time(&parent, || Ok(unlinkat(&parent, &name, flags)?));
        }
    }
}

fn keeping_time(dir: &File, change: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
    let modified = dir.metadata()?.modified()?;
    change()?;
    dir.set_times(FileTimes::new().set_modified(modified))
}

#[test]
fn only_what_was_made_and_left_empty_is_removed() {
    let root = tempfile::tempdir().unwrap();
    let at = |path: &str| root.path().join(path);
    fs::create_dir(at("old")).unwrap();
    File::open(at("old")).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    let points = [("old", true), ("old/a/file", false), ("used/b/c", true)];
    let points = points.map(|(path, is_dir)| MountPoint::create(&at(path), is_dir).unwrap());
    assert!(at("old/a/file").is_file() && at("used/b/c").is_dir());
    assert!(MountPoint::create(&at("old/a/file/under"), true).is_err());
    fs::write(at("used/own"), "").unwrap();
    fs::rename(at("old"), at("renamed")).unwrap();
    points.into_iter().for_each(MountPoint::remove);
    assert_eq!(["renamed", "used"].map(|dir| fs::read_dir(at(dir)).unwrap().count()), [0, 1]);
    assert_eq!(at("renamed").metadata().unwrap().modified().unwrap(), std::time::UNIX_EPOCH);
}
