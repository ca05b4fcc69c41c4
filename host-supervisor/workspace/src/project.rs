//! Lists and reads the files of the user's project.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use airlock_common::error::{Context, Result};
use airlock_common::text;
use rustix::fs::{AtFlags, FileType, Mode, OFlags, ResolveFlags, Stat};
use rustix::io::Errno;

use crate::Remark;
use crate::credentials::{MAX_KEY_FILE_BYTES, has_credential_name, holds_private_key};
use crate::git::{self, Git, Repository};
use crate::ignores::{Filters, IGNORE_FILE, Ignores, OuterRules};
use crate::import::Import;
use crate::paths::{self, as_path};
use crate::store::{EXECUTABLE, FILE, LINK};

pub const SUBMODULE: &str = "160000";

/// A folder in which no link is ever followed.
pub struct Project {
    pub dir: PathBuf,
    root: OwnedFd,
}

/// A repository whose work tree is the project, or a folder in it.
pub struct Checkout {
    pub folder: Vec<u8>,
    pub repository: Repository,
    /// As `ls-files -s -z` gives it, without what is excluded.
    pub index: Vec<u8>,
}

#[derive(Default)]
pub struct Listing {
    /// A tracked file that has been deleted is among these.
    pub files: BTreeSet<Vec<u8>>,
    pub checkouts: Vec<Checkout>,
    pub submodules: Vec<Vec<u8>>,
    pub held_back: Vec<Remark>,
}

/// A file or a link, opened for reading.
pub struct Source {
    pub stat: Stat,
    pub contents: Contents,
}

pub enum Contents {
    File(File),
    Link(Vec<u8>),
}

/// Returns git's mode for a file or a link.
pub fn git_mode(mode: u32) -> Option<u32> {
    match FileType::from_raw_mode(mode) {
        FileType::RegularFile => Some(if mode & 0o100 == 0 { FILE } else { EXECUTABLE }),
        FileType::Symlink => Some(LINK),
        _ => None,
    }
}

impl Project {
    pub fn open(dir: &Path) -> Result<Self> {
        let root = rustix::fs::open(dir, OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        Ok(Self {
            root: root.context(format_args!("opening the workspace {}", dir.display()))?,
            dir: dir.into(),
        })
    }

    pub fn open_folder(&self, folder: &[u8]) -> Result<OwnedFd, Errno> {
        let flags = OFlags::DIRECTORY | OFlags::PATH | OFlags::CLOEXEC;
        let rules = ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS;
        rustix::fs::openat2(&self.root, paths::join(b".", folder), flags, Mode::empty(), rules)
    }

    fn locate(&self, path: &[u8]) -> io::Result<Option<(OwnedFd, Stat)>> {
        let (folder, name) = paths::split(path);
        let found = self.open_folder(folder).and_then(|dir| {
            let stat = rustix::fs::statat(&dir, name, AtFlags::SYMLINK_NOFOLLOW)?;
            Ok((dir, stat))
        });
        match found {
            Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    pub fn stat(&self, path: &[u8]) -> io::Result<Option<Stat>> {
        Ok(self.locate(path)?.map(|(_, stat)| stat))
    }

    /// Returns `None` unless the path is a file or a link.
    pub fn source(&self, path: &[u8]) -> io::Result<Option<Source>> {
        let Some((dir, stat)) = self.locate(path)? else { return Ok(None) };
        let name = paths::split(path).1;
        let contents = match git_mode(stat.st_mode) {
            None => return Ok(None),
            Some(LINK) => Contents::Link(rustix::fs::readlinkat(dir, name, Vec::new())?.into_bytes()),
            Some(_) => {
                let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
                Contents::File(rustix::fs::openat(dir, name, flags, Mode::empty())?.into())
            }
        };
        Ok(Some(Source { stat, contents }))
    }

    /// Adds the files that exist to a commit, and returns the state in which each was found.
    pub fn import<'a>(
        &self,
        files: impl IntoIterator<Item = &'a Vec<u8>>,
        import: &mut Import,
    ) -> Result<BTreeMap<Vec<u8>, Stat>> {
        let mut stats = BTreeMap::new();
        for path in files {
            let mut add = || {
                let Some(mut source) = self.source(path)? else { return Ok(()) };
                io::copy(&mut source.importing(path, import), &mut io::sink())?;
                stats.insert(path.clone(), source.stat);
                io::Result::Ok(())
            };
            add().context(format_args!("reading {}", text::line(path)))?;
        }
        Ok(stats)
    }

    /// Returns the repository that the project is part of. A folder with nothing tracked in it stands alone,
    /// since it may be anywhere under a home folder that is itself a repository.
    pub fn repository(&self) -> Result<Option<Repository>> {
        let Some(repository) = Repository::discover(&self.dir)? else { return Ok(None) };
        let is_part =
            repository.work_tree == self.dir || !Git::project(&self.dir, "ls-files -z").run()?.is_empty();
        Ok(is_part.then_some(repository))
    }

    /// Returns the user's global rules, the repository's own, and those of the folders above the project.
    pub fn outer_rules(&self, repository: Option<&Repository>) -> Result<Vec<OuterRules>> {
        let top = repository.map_or(&self.dir, |repository| &repository.work_tree);
        let configured = Git::project(&self.dir, "config --path core.excludesFile").query()?;
        let global =
            configured.map(|path| top.join(path)).or_else(ignore::gitignore::gitconfig_excludes_path);
        let own = repository.map(|repository| repository.common_dir.join("info/exclude"));
        let mut files: Vec<(&Path, PathBuf)> =
            global.into_iter().chain(own).map(|file| (&**top, file)).collect();
        let above: Vec<_> = self.dir.ancestors().skip(1).take_while(|dir| dir.starts_with(top)).collect();
        files.extend(above.into_iter().rev().map(|dir| (dir, dir.join(as_path(IGNORE_FILE)))));
        let read = |(folder, file): (&Path, PathBuf)| {
            let prefix = self.dir.strip_prefix(folder).ok()?.to_string_lossy().into();
            Some(OuterRules { prefix, text: String::from_utf8_lossy(&fs::read(file).ok()?).into() })
        };
        Ok(files.into_iter().filter_map(read).collect())
    }

    pub fn list(&self, filters: &Filters) -> Result<Listing> {
        let mut walk = Walk { project: self, ignores: Ignores::new(filters)?, listing: Listing::default() };
        if let Some(repository) = self.repository()? {
            walk.add_tracked(&[], repository)?;
        }
        let mut pending = vec![Vec::new()];
        while let Some(folder) = pending.pop() {
            let shown = self.dir.join(as_path(&folder));
            walk.add_untracked(&folder, &mut pending).map_err(|error| {
                error
                    .with_prefix(text::line(shown.as_os_str().as_bytes()))
                    .with_suffix("; --exclude leaves it out")
            })?;
        }
        walk.listing.held_back.sort();
        Ok(walk.listing)
    }
}

impl Source {
    /// Returns a reader of the contents, which also passes them to `import`. It must be read to its end.
    pub fn importing<'a>(&'a mut self, path: &[u8], import: &'a mut Import) -> impl Read + use<'a> {
        let (size, input): (u64, Box<dyn Read>) = match &mut self.contents {
            Contents::File(file) => (self.stat.st_size as u64, Box::new(file)),
            Contents::Link(target) => (target.len() as u64, Box::new(&target[..])),
        };
        import.begin_file(path, git_mode(self.stat.st_mode).unwrap_or(FILE), size);
        Importing { input: input.take(size), import }
    }
}

struct Importing<'a> {
    input: io::Take<Box<dyn Read + 'a>>,
    import: &'a mut Import,
}

impl Read for Importing<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.input.read(buffer)?;
        if len == 0 && self.input.limit() > 0 && !buffer.is_empty() {
            return Err(io::Error::new(
                ErrorKind::UnexpectedEof,
                "it shrank while it was being read; try again",
            ));
        }
        self.import.put(&buffer[..len]);
        Ok(len)
    }
}

struct Walk<'a> {
    project: &'a Project,
    ignores: Ignores,
    listing: Listing,
}

impl Walk<'_> {
    fn add_tracked(&mut self, folder: &[u8], repository: Repository) -> Result<()> {
        let dir = self.project.dir.join(as_path(folder));
        let listed = Git::project(&dir, "ls-files -s -z").run()?;
        let mut index = Vec::new();
        let mut submodules = Vec::new();
        for record in git::records(&listed) {
            let (fields, path) = git::fields(record);
            let path = paths::join(folder, path);
            let is_submodule = fields.first() == Some(&SUBMODULE);
            if self.ignores.exclude.covers(&path, is_submodule) {
                continue;
            }
            index.extend(record.iter().chain(b"\0"));
            if is_submodule {
                submodules.push(path);
            } else {
                self.listing.files.insert(path);
            }
        }
        // A project that is only a part of its repository gets no history, which would show the other parts.
        if repository.work_tree == dir {
            self.listing.checkouts.push(Checkout { folder: folder.into(), repository, index });
        }
        for path in submodules {
            if self.project.open_folder(&path).is_ok() {
                self.add_nested(&path)?;
                self.listing.submodules.push(path);
            }
        }
        Ok(())
    }

    fn add_nested(&mut self, folder: &[u8]) -> Result<()> {
        let dir = self.project.dir.join(as_path(folder));
        if !dir.join(".git").exists() || self.listing.checkouts.iter().any(|known| known.folder == folder) {
            return Ok(());
        }
        let nested = Repository::discover(&dir)?.filter(|repository| repository.work_tree == dir);
        nested.map_or(Ok(()), |repository| self.add_tracked(folder, repository))
    }

    fn add_untracked(&mut self, folder: &[u8], pending: &mut Vec<Vec<u8>>) -> Result<()> {
        let dir = self.project.dir.join(as_path(folder));
        let list = || {
            fs::read_dir(&dir)?.map(|entry| entry.and_then(|e| Ok((e.file_name(), e.file_type()?)))).collect()
        };
        let entries: io::Result<Vec<_>> = list();
        let entries = entries.context("listing it")?;
        let has = |name: &str| entries.iter().any(|(found, _)| found == name);
        if paths::is_git_folder(has) {
            self.listing.held_back.push(Remark::new(folder, "it is a git folder"));
            return Ok(());
        }
        let mut rules = Vec::new();
        if has(".git") && !folder.is_empty() {
            self.add_nested(folder)?;
            let nested = self.listing.checkouts.iter().find(|checkout| checkout.folder == folder);
            let exclude =
                nested.and_then(|nested| fs::read(nested.repository.common_dir.join("info/exclude")).ok());
            rules = exclude.unwrap_or_default();
            rules.push(b'\n');
        }
        if has(".gitignore") {
            rules.extend(fs::read(dir.join(as_path(IGNORE_FILE))).unwrap_or_default());
        }
        if !rules.is_empty() {
            self.ignores.set_rules(folder, &rules);
        }
        for (name, kind) in entries.iter().filter(|(name, _)| name != ".git") {
            let path = paths::join(folder, name.as_bytes());
            if self.listing.files.contains(&path) && !kind.is_dir()
                || !self.ignores.admits(&path, kind.is_dir())
            {
                continue;
            } else if kind.is_dir() {
                pending.push(path);
            } else if let Some(reason) = self.credential(&path, kind.is_file()) {
                self.listing.held_back.push(Remark::new(&path, reason));
            } else {
                self.listing.files.insert(path);
            }
        }
        Ok(())
    }

    fn credential(&self, path: &[u8], is_file: bool) -> Option<&'static str> {
        if !is_file || self.ignores.include.covers(path, false) {
            return None;
        } else if has_credential_name(path) {
            return Some("its name suggests credentials");
        }
        let Source { stat, contents: Contents::File(mut file) } = self.project.source(path).ok()?? else {
            return None;
        };
        let mut contents = Vec::new();
        (stat.st_size as u64 <= MAX_KEY_FILE_BYTES).then(|| file.read_to_end(&mut contents));
        holds_private_key(&contents).then_some("it holds a private key")
    }
}
