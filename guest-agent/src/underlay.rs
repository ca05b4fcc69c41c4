//! The files that the agent adds to an image.
//!
//! They are in their own overlay layer, between the image and the disk. So they are in no diff or built image,
//! and unlike a mount they can be replaced, as `update-ca-certificates` does.

use std::ffi::OsString;
use std::fs::{self, File, FileTimes, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};

const MAX_FILE_SIZE: u64 = 2 << 20;
const MAX_SYMLINKS: usize = 40;

/// Its methods take a guest's paths. One that the image has put to another use is left alone, and gives `None`.
pub struct Underlay<'a> {
    pub image: &'a Path,
    /// This directory starts empty.
    pub layer: &'a Path,
}

/// A file in the layer, whose end can be rewritten at any time without touching the disk.
pub struct AddedFile {
    file: File,
    start: u64,
}

impl AddedFile {
    pub fn set_tail(&self, text: &str) -> io::Result<()> {
        self.file.write_all_at(text.as_bytes(), self.start)?;
        self.file.set_len(self.start + text.len() as u64)
    }
}

impl Underlay<'_> {
    /// Returns the image's version of a file, followed by a newline.
    pub fn original(&self, path: &str) -> Option<Vec<u8>> {
        read_in(self.image, path).map(|contents| [contents, b"\n".into()].concat())
    }

    pub fn image_has(&self, path: &str) -> bool {
        resolve(self.image, path).is_some_and(|path| self.image.join(path).exists())
    }

    /// Adds a file, which hides the image's and keeps its mode. If links make it one that is added already, it fails.
    pub fn add_file(&self, path: &str, mode: u32, start: &[u8]) -> Option<AddedFile> {
        let file = self.add(path, true, |path| {
            let mut file = File::create_new(path)?;
            file.set_permissions(Permissions::from_mode(mode))?;
            file.write_all(start).map(|()| file)
        })?;
        Some(AddedFile { file, start: start.len() as u64 })
    }

    pub fn add_missing_dir(&self, path: &str, mode: u32) -> Option<()> {
        self.add(path, false, |path| {
            fs::create_dir(path)?;
            fs::set_permissions(path, Permissions::from_mode(mode))
        })
    }

    pub fn add_missing_link(&self, path: &str, target: &str) -> Option<()> {
        let is_link = |(dir, name)| Some(self.image.join(resolve(self.image, dir)?).join(name).is_symlink());
        (!is_link(path.rsplit_once('/')?)?).then(|| self.add(path, false, |path| symlink(target, path)))?
    }

    /// The new entry's parents hide the image's, so they copy their owners and modes.
    fn add<T>(&self, path: &str, may_hide: bool, create: impl FnOnce(&Path) -> io::Result<T>) -> Option<T> {
        let path = resolve(self.image, path)?;
        match fs::symlink_metadata(self.image.join(&path)) {
            Ok(old) if may_hide && old.is_file() => {}
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            _ => return None,
        }
        fs::create_dir_all(self.layer.join(&path).with_file_name("")).ok()?;
        let created = create(&self.layer.join(&path)).ok()?;
        path.ancestors().try_for_each(|part| self.copy_metadata(part)).ok().map(|()| created)
    }

    fn copy_metadata(&self, path: &Path) -> io::Result<()> {
        let Ok(original) = fs::metadata(self.image.join(path)) else { return Ok(()) };
        let copy = self.layer.join(path);
        chown(&copy, Some(original.uid()), Some(original.gid()))?;
        fs::set_permissions(&copy, original.permissions())?;
        File::open(&copy)?.set_times(FileTimes::new().set_modified(original.modified()?))
    }
}

/// Reads a small regular file that is not empty, as a process whose root is `root` would.
pub fn read_in(root: &Path, path: &str) -> Option<Vec<u8>> {
    let file = root.join(resolve(root, path)?);
    let fits = fs::symlink_metadata(&file).is_ok_and(|file| file.is_file() && file.len() <= MAX_FILE_SIZE);
    fits.then(|| fs::read(file).ok()).flatten().filter(|contents| !contents.is_empty())
}

/// Follows links as a process whose root is `root` would. The result is relative, and need not exist.
pub fn resolve(root: &Path, path: &str) -> Option<PathBuf> {
    let reversed = |path: &Path| path.iter().rev().map(OsString::from).collect::<Vec<_>>();
    let mut resolved = PathBuf::new();
    let mut remaining = reversed(Path::new(path));
    let mut links = 0;
    while let Some(name) = remaining.pop() {
        match name.to_str() {
            Some("/") => resolved.clear(),
            Some(".") => {}
            Some("..") => drop(resolved.pop()),
            _ => match fs::read_link(root.join(&resolved).join(&name)) {
                Ok(_) if links == MAX_SYMLINKS => return None,
                Ok(target) => {
                    links += 1;
                    remaining.extend(reversed(&target));
                }
                Err(_) => resolved.push(name),
            },
        }
    }
    Some(resolved)
}
