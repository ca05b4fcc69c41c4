//! Unpacks a tar stream. A stream from a guest can't write outside its destination.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self as at, AtFlags, FileType, Mode, OFlags, ResolveFlags, Timespec, Timestamps};
use rustix::io::Errno;
use tar::{Entry, EntryType};

use super::entries::{MAX_HEADER_SIZE, each_entry, is_kept};
use super::replace::replace_file;
use crate::guest::Failure;
use crate::{CHUNK, Describe};

const DIR_FLAGS: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// Links at the destination are followed, as the user would expect of `/lib`.
    Host,
    /// The stream is untrusted, so no symlink is followed and set-id bits are dropped.
    Guest,
}

fn invalid(reason: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason)
}

/// Unpacks a stream whose entries all lie under `root`. If `destination` is a directory, `root` goes into
/// it; if not, `root` takes its name. With no `root`, any tar stream goes into an existing directory.
pub fn unpack(
    input: impl Read,
    destination: &Path,
    root: Option<&OsStr>,
    origin: Origin,
) -> Result<(), Failure> {
    unpack_some(input, destination, root, origin, |_, _| true)
}

/// As [`unpack`], for the entries that `keep` wants. It gets each one's name, and whether it is a directory.
pub fn unpack_some(
    input: impl Read,
    destination: &Path,
    root: Option<&OsStr>,
    origin: Origin,
    keep: impl Fn(&Path, bool) -> bool,
) -> Result<(), Failure> {
    let mut unpacker = Unpacker::open(destination, root, origin).describe(destination.display())?;
    each_entry(input, MAX_HEADER_SIZE, |entry| {
        let name = PathBuf::from(OsStr::from_bytes(&entry.path_bytes()));
        if !is_kept(entry, &name, &keep)? {
            return Ok(());
        }
        unpacker.add(&name, entry).describe(format_args!(
            "copying {} to {}",
            name.display(),
            destination.display()
        ))
    })?;
    unpacker.finish_dirs(None).describe(destination.display())
}

struct Unpacker {
    /// Everything is written beneath this directory.
    base: OwnedFd,
    /// The first path is the prefix of each entry's name, and the second replaces it.
    root: (PathBuf, PathBuf),
    root_must_be_dir: bool,
    origin: Origin,
    /// Each directory gets its mode and time only after its entries. The outermost comes first.
    unfinished_dirs: Vec<(PathBuf, Mode, Timestamps)>,
}

/// Strips "." and a leading "/", and rejects "..".
fn relative(name: &Path) -> io::Result<PathBuf> {
    let parts = name.components().filter(|part| !matches!(part, Component::CurDir | Component::RootDir));
    parts
        .map(|part| {
            if part == Component::ParentDir {
                Err(invalid("the name leads outside the destination"))
            } else {
                Ok(part)
            }
        })
        .collect()
}

impl Unpacker {
    fn open(destination: &Path, root: Option<&OsStr>, origin: Origin) -> io::Result<Self> {
        // An earlier copy from the guest could have made this link.
        if origin == Origin::Guest && destination.is_symlink() {
            return Err(invalid(
                "it is a link; remove it, or add a / to copy into the folder that it points to",
            ));
        }
        let resolved = fs::canonicalize(destination).unwrap_or_else(|_| destination.into());
        let from = relative(root.unwrap_or_default().as_ref())?;
        let (base, to) = match resolved.parent().zip(resolved.file_name()) {
            Some((parent, name)) if root.is_some() && !resolved.is_dir() => {
                (Path::new(".").join(parent), name.into())
            }
            _ => (resolved.clone(), from.clone()),
        };
        let root_must_be_dir = !resolved.is_dir() && destination.as_os_str().as_bytes().ends_with(b"/");
        let base = at::open(base, DIR_FLAGS | OFlags::PATH, Mode::empty())?;
        Ok(Self { base, root: (from, to), root_must_be_dir, origin, unfinished_dirs: Vec::new() })
    }

    fn destination_of(&self, name: &Path) -> io::Result<PathBuf> {
        let name = relative(name)?;
        let rest =
            name.strip_prefix(&self.root.0).map_err(|_| invalid("it is not part of what was asked for"))?;
        Ok(self.root.1.components().chain(rest.components()).collect())
    }

    fn open_dir(&self, path: &Path, access: OFlags) -> Result<OwnedFd, Errno> {
        let rules = match self.origin {
            Origin::Guest => ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
            Origin::Host => ResolveFlags::empty(),
        };
        at::openat2(&self.base, Path::new(".").join(path), DIR_FLAGS | access, Mode::empty(), rules)
    }

    /// A tar stream need not list the directories above an entry.
    fn open_or_create_dir(&self, path: &Path) -> Result<OwnedFd, Errno> {
        match (self.open_dir(path, OFlags::PATH), path.parent().zip(path.file_name())) {
            (Err(Errno::NOENT), Some((parent, name))) if self.origin == Origin::Host => {
                at::mkdirat(self.open_or_create_dir(parent)?, name, Mode::from(0o755))?;
                self.open_dir(path, OFlags::PATH)
            }
            (dir, _) => dir,
        }
    }

    fn add(&mut self, name: &Path, entry: &mut Entry<'_, impl Read>) -> io::Result<()> {
        let kind = entry.header().entry_type();
        if kind.is_pax_global_extensions() {
            return Ok(());
        }
        let path = self.destination_of(name)?;
        // An entry with no name is the destination directory itself, which keeps its own mode.
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(()) };
        if std::mem::take(&mut self.root_must_be_dir) && !kind.is_dir() {
            return Err(io::Error::new(ErrorKind::NotFound, "there is no such folder; make it first"));
        }
        self.finish_dirs(Some(&path))?;
        let parent = self.open_or_create_dir(parent)?;
        let mode =
            Mode::from(entry.header().mode()? & if self.origin == Origin::Guest { 0o1777 } else { 0o7777 });
        let time = Timespec { tv_sec: entry.header().mtime()? as i64, tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        let old = at::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)
            .ok()
            .map(|old| FileType::from_raw_mode(old.st_mode));
        let remove_old = || old.map_or(Ok(()), |_| at::unlinkat(&parent, name, AtFlags::empty()));
        let target = PathBuf::from(OsStr::from_bytes(&entry.link_name_bytes().unwrap_or_default()));

        match (kind, old) {
            (EntryType::Directory, Some(FileType::Directory | FileType::Symlink) | None) => {
                if old != Some(FileType::Directory) && self.open_dir(&path, OFlags::PATH).is_err() {
                    remove_old()?;
                    at::mkdirat(&parent, name, Mode::RWXU)?;
                } else if let Ok(existing) = self.open_dir(&path, OFlags::RDONLY) {
                    // An earlier copy may have left it read-only.
                    let _ = at::fchmod(existing, mode | Mode::RWXU);
                }
                self.unfinished_dirs.push((path.clone(), mode, times));
            }
            (EntryType::Directory, _) => return Err(invalid("a folder can't replace a file")),
            (_, Some(FileType::Directory)) => return Err(invalid("a file can't replace a folder")),
            (_, Some(FileType::CharacterDevice | FileType::BlockDevice | FileType::Socket)) => {
                return Err(invalid("a file can't replace a device or a socket; use - for a stream"));
            }
            (EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse, _) => {
                replace_file(parent.as_fd(), name, |file| {
                    let size = entry.size();
                    if io::copy(
                        &mut BufReader::with_capacity(size.clamp(1, CHUNK as u64) as usize, entry),
                        file,
                    )? < size
                    {
                        return Err(invalid("the stream ended in the middle of the file"));
                    }
                    at::fchmod(&file, mode)?;
                    Ok(at::futimens(&file, &times)?)
                })?
            }
            (EntryType::Symlink, _) => {
                remove_old()?;
                at::symlinkat(&target, &parent, name)?;
                at::utimensat(&parent, name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
            }
            (EntryType::Link, _) => {
                let first = self.destination_of(&target)?;
                let (dir, first_name) =
                    first.parent().zip(first.file_name()).filter(|_| first != path).ok_or(Errno::INVAL)?;
                let dir = self.open_dir(dir, OFlags::PATH)?;
                remove_old()?;
                at::linkat(dir, first_name, &parent, name, AtFlags::empty())?;
            }
            (EntryType::Fifo, _) => {
                remove_old()?;
                at::mkfifoat(&parent, name, mode)?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Sets the mode and time of each unfinished directory that doesn't contain `next`.
    fn finish_dirs(&mut self, next: Option<&Path>) -> io::Result<()> {
        let holds_next = |dir: &Path| next.is_some_and(|next| next != dir && next.starts_with(dir));
        while let Some((path, mode, times)) = self.unfinished_dirs.pop_if(|(dir, ..)| !holds_next(dir)) {
            match self
                .open_dir(&path, OFlags::RDONLY)
                .and_then(|dir| at::fchmod(&dir, mode).and_then(|()| at::futimens(&dir, &times)))
            {
                // The directory existed already, and belongs to another user.
                Err(Errno::PERM | Errno::ACCESS) => {}
                result => result?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Writes names as they are, which the tar crate's own builder refuses to.
    fn stream(entries: &[(EntryType, String, String)]) -> Vec<u8> {
        let mut archive = tar::Builder::new(Vec::new());
        for (kind, name, target) in entries {
            let mut header = tar::Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.set_link_name_literal(target).unwrap();
            header.set_entry_type(*kind);
            header.set_mode(0o4755);
            header.set_mtime(0);
            let data: &[u8] = if kind.is_file() { b"evil" } else { b"" };
            header.set_size(data.len() as u64);
            header.set_cksum();
            archive.append(&header, data).unwrap();
        }
        archive.into_inner().unwrap()
    }

    fn file(name: &str) -> (EntryType, String, String) {
        (EntryType::Regular, name.into(), String::new())
    }

    #[test]
    fn a_guest_gets_no_dot_dot_no_other_names_and_no_setuid() {
        let dir = tempfile::tempdir().unwrap();
        let copy = |entry| unpack(&stream(&[entry])[..], dir.path(), Some("asked".as_ref()), Origin::Guest);
        assert!(copy(file("asked/../../x")).unwrap_err().message.contains("outside the destination"));
        assert!(copy(file(".bashrc")).unwrap_err().message.contains("not part of what was asked for"));
        copy(file("asked")).unwrap();
        assert_eq!(fs::metadata(dir.path().join("asked")).unwrap().permissions().mode() & 0o7777, 0o755);
    }

    #[test]
    fn a_truncated_stream_keeps_the_old_file() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join("f"), "old").unwrap();
        assert!(unpack(&stream(&[file("f")])[..514], dir.path(), None, Origin::Host).is_err());
        assert_eq!(fs::read(dir.path().join("f")).unwrap(), b"old");
        assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    }

    #[test]
    fn an_endless_name_is_refused() {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(EntryType::GNULongName);
        header.set_size(1 << 32);
        header.set_cksum();
        let endless = header.as_bytes().chain(io::repeat(b'a'));
        let error = unpack(endless, tempfile::tempdir().unwrap().path(), None, Origin::Guest).unwrap_err();
        assert!(error.message.contains("far too large"), "{error}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..Default::default() })]

        #[test]
        fn no_tree_changes_anything_outside(entries in prop::collection::vec((
            prop::sample::select(vec![EntryType::Regular, EntryType::Directory, EntryType::Symlink, EntryType::Link]),
            prop::sample::select(vec!["a", "a", "b", "a/victim", "a/new", "b/a", "b/a/victim", "../outside/victim"]),
            prop::sample::select(vec!["../outside", "../outside/victim", "a/victim", "a", ".."]),
        ), 1..5)) {
            let dir = tempfile::tempdir().unwrap();
            let inside = dir.path().join("inside");
            let outside = dir.path().join("outside");
            fs::create_dir(&inside).unwrap();
            fs::create_dir(&outside).unwrap();
            fs::write(outside.join("victim"), "safe").unwrap();
            let snapshot = || [dir.path(), &outside, &outside.join("victim")].map(|path| {
                let stat = at::lstat(path).unwrap();
                (stat.st_ino, stat.st_nlink, stat.st_mode, stat.st_mtime, fs::read(path).ok(), fs::read_dir(path).map(Iterator::count).ok())
            });
            let before = snapshot();
            let entries: Vec<_> = entries.into_iter().map(|(kind, name, target)| (kind, name.into(), target.into())).collect();
            let _ = unpack(&stream(&entries)[..], &inside, Some(".".as_ref()), Origin::Guest);
            prop_assert_eq!(snapshot(), before);
        }
    }
}
