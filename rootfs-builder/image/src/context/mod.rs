//! The folder that `COPY` reads from, less what its `.dockerignore` hides.
//!
//! It is listed once into a [`Tree`], so its links resolve inside it and never to the rest of the host.

pub(crate) mod patterns;

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags, ResolveFlags, openat2};

use self::patterns::Ignore;
use crate::Error;
use crate::error::At;
use crate::recipe::text::read_text;
use crate::tree::{Extent, Files, Kind, Meta, Node, Tree, join};

pub(crate) struct Context {
    folder: PathBuf,
    handle: OwnedFd,
    tree: Tree,
    /// A file's `Extent::block` is the index of its path here.
    files: Vec<Vec<u8>>,
}

impl Context {
    pub(crate) fn list(folder: &Path, ignore: Option<&str>) -> Result<Self, Error> {
        let ignore = match ignore {
            Some(text) => Ignore::parse(text)?,
            None => Ignore::parse(&read_text(&folder.join(".dockerignore"))?.unwrap_or_default())?,
        };
        let handle = File::open(folder).at(folder)?.into();
        let mut context = Self { folder: folder.into(), handle, tree: Tree::new(), files: Vec::new() };
        let mut pending = vec![Vec::new()];
        let mut linked = HashMap::<_, Vec<u8>>::new();
        while let Some(dir) = pending.pop() {
            let on_host = context.on_host(&dir);
            for entry in fs::read_dir(&on_host).at(&on_host)? {
                let entry = entry.at(&on_host)?;
                let path = join(&dir, entry.file_name().as_bytes());
                let hidden = ignore.matches(&path);
                if entry.file_type().at(entry.path())?.is_dir()
                    && (!hidden || ignore.may_include_under(&path))
                {
                    pending.push(path.clone());
                }
                if hidden {
                    continue;
                }
                let metadata = entry.metadata().at(entry.path())?;
                let inode =
                    (metadata.is_file() && metadata.nlink() > 1).then(|| (metadata.dev(), metadata.ino()));
                match inode.map(|inode| linked.entry(inode).or_insert_with(|| path.clone())) {
                    Some(first) if *first != path => context.tree.link(&path, first)?,
                    _ => context.add(path, &metadata)?,
                }
            }
        }
        Ok(context)
    }

    /// Leaves out sockets, FIFOs and devices. Owners and xattrs are dropped, since they belong to this host.
    fn add(&mut self, path: Vec<u8>, metadata: &Metadata) -> Result<(), Error> {
        let kind = if metadata.is_dir() {
            Kind::Dir(BTreeMap::new())
        } else if metadata.is_symlink() {
            let link = self.on_host(&path);
            Kind::Symlink(fs::read_link(&link).at(&link)?.into_os_string().into_vec())
        } else if metadata.is_file() {
            self.files.push(path.clone());
            Kind::File(Extent { block: self.files.len() as u32 - 1, size: metadata.len() })
        } else {
            return Ok(());
        };
        let permissions = metadata.mode() as u16 & 0o7777;
        let mtime = (metadata.mtime(), metadata.mtime_nsec() as u32);
        self.tree.insert(&path, Node { meta: Meta { permissions, mtime, ..Meta::default() }, kind })
    }

    fn on_host(&self, path: &[u8]) -> PathBuf {
        self.folder.join(OsStr::from_bytes(path))
    }
}

impl Files for Context {
    fn tree(&self) -> &Tree {
        &self.tree
    }

    /// The folder may have changed since it was listed, so no link is followed.
    fn open(&self, file: Extent) -> Result<Box<dyn Read + '_>, Error> {
        let path = &self.files[file.block as usize];
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let opened = openat2(&self.handle, &path[..], flags, Mode::empty(), ResolveFlags::NO_SYMLINKS);
        Ok(Box::new(File::from(opened.map_err(Into::into).at(self.on_host(path))?).take(file.size)))
    }
}
