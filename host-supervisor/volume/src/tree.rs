//! Does one request in a volume, or in a folder of the host.

use std::fs::File;
use std::io::{Read as _, Seek, SeekFrom};
use std::path::PathBuf;

use airlock_common::space;
use airlock_protocol::volume::request::Kind;
use airlock_protocol::volume::{Attributes, MAX_READ, Read, Reply};
use rustix::fs::{FileType, OFlags, fstatvfs, fsync, readlinkat};
use rustix::io::{Errno, Result};

use crate::attributes::Ownership;
use crate::changes::Changing;
use crate::journal::Attempt;
use crate::listing::{self, Page};
use crate::resolve::{Inode, Root, errno};
use crate::usage::Usage;

/// A volume's folder has its tree under this name, so that no guest reaches what lies beside it.
pub(crate) const FILES: &str = "files";
const PAGE_ENTRIES: usize = 256;

#[derive(Clone, Debug)]
pub enum Source {
    Volume {
        folder: PathBuf,
        size_bytes: u64,
    },
    /// The path has no link in it.
    HostFolder(PathBuf),
}

/// Each user of a volume needs its own, since the lock on the count is this one's.
pub struct Tree {
    root: Root,
    ownership: Ownership,
    usage: Option<Usage>,
    is_read_only: bool,
}

impl Tree {
    pub fn open(source: &Source, is_read_only: bool) -> Result<Self> {
        let (path, ownership, usage) = match source {
            Source::Volume { folder, size_bytes } => {
                let files = folder.join(FILES).canonicalize().map_err(errno)?;
                (files, Ownership::Mapped, Some(Usage::open(folder, *size_bytes)?))
            }
            Source::HostFolder(path) => (path.clone(), Ownership::Real, None),
        };
        Ok(Self { root: Root::open(&path)?, ownership, usage, is_read_only })
    }

    /// Returns `None` for a folder of the host.
    pub fn used_bytes(&self) -> Option<u64> {
        self.usage.as_ref()?.used().ok()
    }

    /// Corrects the count, which a power cut or an edit on the host can leave wrong.
    pub fn count_again(&self) -> Result<()> {
        self.usage
            .iter()
            .try_for_each(|usage| usage.lock(&self.root).map(|mut meter| meter.count_again(&self.root)))
    }

    pub(crate) fn walk(
        &self,
        path: &[u8],
        depth: usize,
        visit: &mut dyn FnMut(&[u8], Attributes) -> Result<()>,
    ) -> Result<()> {
        listing::walk(&self.root, self.ownership, path, depth, visit)
    }

    fn inode(&self, path: &[u8], id: u64) -> Result<Inode> {
        match self.root.inode(path) {
            found if id == 0 => found,
            Ok(inode) if inode.id() == id => Ok(inode),
            Ok(_) | Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Err(Errno::STALE),
            failed => failed,
        }
    }

    pub(crate) fn apply(&self, path: &[u8], id: u64, kind: Kind, attempt: Attempt) -> Result<Reply> {
        let inode = || self.inode(path, id);
        let entry = || self.root.entry(path);
        let describe =
            |inode: Inode| Reply { attributes: Some(self.ownership.attributes(&inode)), ..Reply::default() };
        let with_data = |data: Vec<u8>| Reply { data: data.into(), ..Reply::default() };
        let done = |()| Reply::default();
        // The lock comes before the path is resolved, so that a file's size can't change in between.
        match kind {
            Kind::Stat(_) => inode().map(describe),
            Kind::List(cookie) => {
                let Page { entries, is_last } =
                    listing::page(&inode()?, self.ownership, cookie, PAGE_ENTRIES)?;
                Ok(Reply { entries, is_last, ..Reply::default() })
            }
            Kind::ReadLink(_) => Ok(with_data(readlinkat(inode()?.fd, "", [])?.into_bytes())),
            Kind::Read(range) => read(&inode()?, range).map(with_data),
            Kind::Sync(_) => sync(&inode()?).map(done),
            Kind::Space(_) => self.space(),
            Kind::Write(write) => self.changing(attempt)?.write(&inode()?, write).map(done),
            Kind::Change(change) => self.changing(attempt)?.change(inode()?, change).map(describe),
            Kind::Make(make) => self.changing(attempt)?.make(&entry()?, make).map(describe),
            Kind::Link(to) => self.changing(attempt)?.link(&inode()?, &self.root.entry(&to)?).map(describe),
            Kind::Remove(remove) => self.changing(attempt)?.remove(&entry()?, remove.directory).map(done),
            Kind::Rename(rename) => self
                .changing(attempt)?
                .rename(&entry()?, &self.root.entry(&rename.to)?, rename.flags)
                .map(done),
        }
    }

    fn changing<'a>(&'a self, attempt: Attempt<'a>) -> Result<Changing<'a>> {
        if self.is_read_only {
            return Err(Errno::ROFS);
        }
        let meter = self.usage.as_ref().map(|usage| usage.lock(&self.root)).transpose()?;
        Ok(Changing { ownership: self.ownership, meter: meter.unwrap_or_default(), attempt })
    }

    fn space(&self) -> Result<Reply> {
        let root = File::from(self.root.inode(b"")?.fd);
        let (total_bytes, free_bytes) = match &self.usage {
            Some(usage) => (usage.limit, usage.limit.saturating_sub(usage.used()?)),
            None => {
                let host = fstatvfs(&root)?;
                (host.f_blocks.saturating_mul(host.f_frsize), space::available(&root).map_err(errno)?)
            }
        };
        Ok(Reply { total_bytes, free_bytes: free_bytes.min(total_bytes), ..Reply::default() })
    }
}

fn read(inode: &Inode, Read { offset, length }: Read) -> Result<Vec<u8>> {
    if length as usize > MAX_READ {
        return Err(Errno::INVAL);
    }
    let mut file = inode.open_file(OFlags::RDONLY)?;
    let mut data = Vec::with_capacity(length as usize);
    file.seek(SeekFrom::Start(offset))
        .and_then(|_| file.take(length.into()).read_to_end(&mut data))
        .map_err(errno)?;
    Ok(data)
}

fn sync(inode: &Inode) -> Result<()> {
    match inode.kind() {
        FileType::Directory => fsync(inode.open_folder()?),
        _ => fsync(inode.open_file(OFlags::RDONLY)?),
    }
}
