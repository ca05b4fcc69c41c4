use std::ffi::OsStr;
use std::fs;
use std::io::{self, BufReader, ErrorKind, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use rustix::fs::{self as at, AtFlags, FileType, Mode, OFlags, ResolveFlags, Timespec, Timestamps};
use rustix::io::Errno;
use tar::{Entry, EntryType};

use super::entries::each_entry;
use super::replace::replace_file;
use crate::guest::Failure;
use crate::{CHUNK, Describe};

const LARGEST_HEADER: u64 = 1 << 20;
const FOLDER: OFlags = OFlags::DIRECTORY.union(OFlags::CLOEXEC);

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    /// Links at the destination are followed, as the user would expect of `/lib`.
    Host,
    /// Hostile: no link is followed, and set-id bits are dropped.
    Guest,
}

fn invalid(reason: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, reason)
}

/// Unpacks a stream whose entries all lie under `root`. If `destination` is a folder, `root` goes into
/// it; if not, `root` takes its name. With no `root`, any tar stream goes into an existing folder.
pub fn unpack(
    input: impl Read,
    destination: &Path,
    root: Option<&OsStr>,
    origin: Origin,
) -> Result<(), Failure> {
    let mut tree = Tree::open(destination, root, origin).describe(destination.display())?;
    each_entry(input, LARGEST_HEADER, |entry| {
        let name = PathBuf::from(OsStr::from_bytes(&entry.path_bytes()));
        tree.add(&name, entry).describe(format_args!(
            "copying {} to {}",
            name.display(),
            destination.display()
        ))
    })?;
    tree.leave_folders(None).describe(destination.display())
}

struct Tree {
    /// Everything is written beneath this folder.
    base: OwnedFd,
    /// The start of each entry's name, and what replaces it.
    root: (PathBuf, PathBuf),
    root_must_be_folder: bool,
    origin: Origin,
    /// The folders being filled, outermost first. Each gets its mode and time when it is left.
    open_folders: Vec<(PathBuf, Mode, Timestamps)>,
}

/// Without "." and a leading "/", and refused if it has "..".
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

impl Tree {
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
        let root_must_be_folder = !resolved.is_dir() && destination.as_os_str().as_bytes().ends_with(b"/");
        let base = at::open(base, FOLDER | OFlags::PATH, Mode::empty())?;
        Ok(Self { base, root: (from, to), root_must_be_folder, origin, open_folders: Vec::new() })
    }

    fn place(&self, name: &Path) -> io::Result<PathBuf> {
        let name = relative(name)?;
        let rest =
            name.strip_prefix(&self.root.0).map_err(|_| invalid("it is not part of what was asked for"))?;
        Ok(self.root.1.components().chain(rest.components()).collect())
    }

    fn folder(&self, path: &Path, access: OFlags) -> Result<OwnedFd, Errno> {
        let rules = match self.origin {
            Origin::Guest => ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS,
            Origin::Host => ResolveFlags::empty(),
        };
        at::openat2(&self.base, Path::new(".").join(path), FOLDER | access, Mode::empty(), rules)
    }

    /// A tar stream need not list the folders above an entry.
    fn made_folder(&self, path: &Path) -> Result<OwnedFd, Errno> {
        match (self.folder(path, OFlags::PATH), path.parent().zip(path.file_name())) {
            (Err(Errno::NOENT), Some((parent, name))) if self.origin == Origin::Host => {
                at::mkdirat(self.made_folder(parent)?, name, Mode::from(0o755))?;
                self.folder(path, OFlags::PATH)
            }
            (folder, _) => folder,
        }
    }

    fn add(&mut self, name: &Path, entry: &mut Entry<'_, impl Read>) -> io::Result<()> {
        let kind = entry.header().entry_type();
        if kind.is_pax_global_extensions() {
            return Ok(());
        }
        let path = self.place(name)?;
        // With no name it is the destination folder itself, which keeps its own mode.
        let Some((parent, name)) = path.parent().zip(path.file_name()) else { return Ok(()) };
        if std::mem::take(&mut self.root_must_be_folder) && !kind.is_dir() {
            return Err(io::Error::new(ErrorKind::NotFound, "there is no such folder; make it first"));
        }
        self.leave_folders(Some(&path))?;
        let parent = self.made_folder(parent)?;
        let mode =
            Mode::from(entry.header().mode()? & if self.origin == Origin::Guest { 0o1777 } else { 0o7777 });
        let time = Timespec { tv_sec: entry.header().mtime()? as i64, tv_nsec: 0 };
        let times = Timestamps { last_access: time, last_modification: time };
        let old = at::statat(&parent, name, AtFlags::SYMLINK_NOFOLLOW)
            .ok()
            .map(|old| FileType::from_raw_mode(old.st_mode));
        let clear = || old.map_or(Ok(()), |_| at::unlinkat(&parent, name, AtFlags::empty()));
        let target = PathBuf::from(OsStr::from_bytes(&entry.link_name_bytes().unwrap_or_default()));

        match (kind, old) {
            (EntryType::Directory, Some(FileType::Directory | FileType::Symlink) | None) => {
                if old != Some(FileType::Directory) && self.folder(&path, OFlags::PATH).is_err() {
                    clear()?;
                    at::mkdirat(&parent, name, Mode::RWXU)?;
                } else if let Ok(existing) = self.folder(&path, OFlags::RDONLY) {
                    // An earlier copy may have left it read-only.
                    let _ = at::fchmod(existing, mode | Mode::RWXU);
                }
                self.open_folders.push((path.clone(), mode, times));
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
                clear()?;
                at::symlinkat(&target, &parent, name)?;
                at::utimensat(&parent, name, &times, AtFlags::SYMLINK_NOFOLLOW)?;
            }
            (EntryType::Link, _) => {
                let first = self.place(&target)?;
                let (folder, first_name) =
                    first.parent().zip(first.file_name()).filter(|_| first != path).ok_or(Errno::INVAL)?;
                let folder = self.folder(folder, OFlags::PATH)?;
                clear()?;
                at::linkat(folder, first_name, &parent, name, AtFlags::empty())?;
            }
            (EntryType::Fifo, _) => {
                clear()?;
                at::mkfifoat(&parent, name, mode)?;
            }
            _ => {}
        }
        Ok(())
    }

    /// Finishes the open folders that don't hold `next`.
    fn leave_folders(&mut self, next: Option<&Path>) -> io::Result<()> {
        let holds_next = |folder: &Path| next.is_some_and(|next| next != folder && next.starts_with(folder));
        while let Some((path, mode, times)) = self.open_folders.pop_if(|(folder, ..)| !holds_next(folder)) {
            match self
                .folder(&path, OFlags::RDONLY)
                .and_then(|folder| at::fchmod(&folder, mode).and_then(|()| at::futimens(&folder, &times)))
            {
                // It was there already, and is another user's.
                Err(Errno::PERM | Errno::ACCESS) => {}
                outcome => outcome?,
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
        let folder = tempfile::tempdir().unwrap();
        let copy =
            |entry| unpack(&stream(&[entry])[..], folder.path(), Some("asked".as_ref()), Origin::Guest);
        assert!(copy(file("asked/../../x")).unwrap_err().message.contains("outside the destination"));
        assert!(copy(file(".bashrc")).unwrap_err().message.contains("not part of what was asked for"));
        copy(file("asked")).unwrap();
        assert_eq!(fs::metadata(folder.path().join("asked")).unwrap().permissions().mode() & 0o7777, 0o755);
    }

    #[test]
    fn a_cut_stream_keeps_the_old_file() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("f"), "old").unwrap();
        assert!(unpack(&stream(&[file("f")])[..514], folder.path(), None, Origin::Host).is_err());
        assert_eq!(fs::read(folder.path().join("f")).unwrap(), b"old");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn an_endless_name_is_refused() {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(EntryType::GNULongName);
        header.set_size(1 << 32);
        header.set_cksum();
        let endless = header.as_bytes().chain(io::repeat(b'a'));
        let refusal = unpack(endless, tempfile::tempdir().unwrap().path(), None, Origin::Guest).unwrap_err();
        assert!(refusal.message.contains("far too large"), "{refusal}");
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 1000, ..Default::default() })]

        #[test]
        fn no_tree_changes_anything_outside(entries in prop::collection::vec((
            prop::sample::select(vec![EntryType::Regular, EntryType::Directory, EntryType::Symlink, EntryType::Link]),
            prop::sample::select(vec!["a", "a", "b", "a/victim", "a/new", "b/a", "b/a/victim", "../outside/victim"]),
            prop::sample::select(vec!["../outside", "../outside/victim", "a/victim", "a", ".."]),
        ), 1..5)) {
            let folder = tempfile::tempdir().unwrap();
            let (inside, outside) = (folder.path().join("inside"), folder.path().join("outside"));
            fs::create_dir(&inside).unwrap();
            fs::create_dir(&outside).unwrap();
            fs::write(outside.join("victim"), "safe").unwrap();
            let look = || [folder.path(), &outside, &outside.join("victim")].map(|path| {
                let stat = at::lstat(path).unwrap();
                (stat.st_ino, stat.st_nlink, stat.st_mode, stat.st_mtime, fs::read(path).ok(), fs::read_dir(path).map(Iterator::count).ok())
            });
            let before = look();
            let entries: Vec<_> = entries.into_iter().map(|(kind, name, target)| (kind, name.into(), target.into())).collect();
            let _ = unpack(&stream(&entries)[..], &inside, Some(".".as_ref()), Origin::Guest);
            prop_assert_eq!(look(), before);
        }
    }
}
