//! Whole files and trees, for a caller that is no guest. Each is made of a guest's requests, and so has their checks.

use airlock_common::ids;
use airlock_protocol::volume::request::Kind;
use airlock_protocol::volume::{
    Attributes, Change, Empty, MAX_READ, MAX_WRITE, Make, Read, Remove, Rename, Reply, Write,
};
use bytes::Bytes;
use rustix::fs::FileType;
use rustix::io::{Errno, Result};

use crate::journal::Attempt;
use crate::listing::{is_folder, join};
use crate::tree::Tree;

/// What a new file or folder gets.
#[derive(Clone, Copy)]
pub struct Options {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
    /// Missing parents are made, and a file that exists is replaced.
    pub force: bool,
}

fn parent(path: &[u8]) -> &[u8] {
    &path[..path.iter().rposition(|&byte| byte == b'/').unwrap_or(0)]
}

impl Tree {
    fn call(&self, path: &[u8], id: u64, kind: Kind) -> Result<Reply> {
        self.apply(path, id, kind, Attempt::default())
    }

    fn attributes(&self, path: &[u8], kind: Kind) -> Result<Attributes> {
        self.call(path, 0, kind)?.attributes.ok_or(Errno::IO)
    }

    pub fn stat(&self, path: &[u8]) -> Result<Attributes> {
        self.attributes(path, Kind::Stat(Empty {}))
    }

    pub fn change(&self, path: &[u8], change: Change) -> Result<Attributes> {
        self.attributes(path, Kind::Change(change))
    }

    pub fn read_link(&self, path: &[u8]) -> Result<Bytes> {
        Ok(self.call(path, 0, Kind::ReadLink(Empty {}))?.data)
    }

    /// Returns the next piece of a file, which must still have the size that `file` gives.
    pub fn read(&self, path: &[u8], file: &Attributes, offset: u64) -> Result<Bytes> {
        let length = (file.size - offset).min(MAX_READ as u64) as u32;
        let data = self.call(path, file.id, Kind::Read(Read { offset, length }))?.data;
        if data.len() == length as usize { Ok(data) } else { Err(Errno::STALE) }
    }

    /// The paths come in order. It fails with `TOOBIG` once they and the links' targets take more than `max_bytes`.
    pub fn list(
        &self,
        path: &[u8],
        depth: usize,
        mut max_bytes: usize,
    ) -> Result<Vec<(Vec<u8>, Attributes)>> {
        let mut found = Vec::new();
        self.walk(path, depth, &mut |path, attributes| {
            let is_link = FileType::from_raw_mode(attributes.mode) == FileType::Symlink;
            let bytes =
                path.len() + size_of_val(&attributes) + if is_link { attributes.size as usize } else { 0 };
            max_bytes = max_bytes.checked_sub(bytes).ok_or(Errno::TOOBIG)?;
            found.push((path.to_vec(), attributes));
            Ok(())
        })?;
        found.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(found)
    }

    pub fn remove_all(&self, path: &[u8]) -> Result<()> {
        let mut remove = |path: &[u8], file: Attributes| {
            self.call(path, 0, Kind::Remove(Remove { directory: is_folder(&file) })).map(drop)
        };
        let file = self.stat(path)?;
        if is_folder(&file) && !path.is_empty() {
            self.walk(path, usize::MAX, &mut remove)?;
        }
        remove(path, file)
    }

    fn make(&self, path: &[u8], kind: FileType, options: Options) -> Result<Attributes> {
        let Options { uid, gid, mode, force } = options;
        let make = |path, kind: FileType, mode: u32| {
            self.attributes(
                path,
                Kind::Make(Make { mode: kind.as_raw_mode() | mode & 0o7777, uid, gid, target: Vec::new() }),
            )
        };
        for slash in (0..path.len()).filter(|&at| force && path[at] == b'/') {
            match make(&path[..slash], FileType::Directory, 0o777) {
                Ok(_) | Err(Errno::EXIST) => {}
                failed => return failed,
            }
        }
        make(path, kind, mode)
    }

    pub fn make_folder(&self, path: &[u8], options: Options) -> Result<Attributes> {
        match self.stat(path) {
            Ok(existing) if options.force && is_folder(&existing) => Ok(existing),
            Ok(_) => Err(Errno::EXIST),
            Err(_) => self.make(path, FileType::Directory, options),
        }
    }
}

/// A file that gets its name only once it is whole. To drop this before then removes it.
pub struct Upload {
    tree: Tree,
    path: Vec<u8>,
    temporary: Vec<u8>,
    id: u64,
    may_replace: bool,
}

impl Upload {
    pub fn begin(tree: Tree, path: &[u8], options: Options) -> Result<Self> {
        match tree.stat(path) {
            Ok(existing) if is_folder(&existing) => return Err(Errno::ISDIR),
            Ok(_) if !options.force => return Err(Errno::EXIST),
            Ok(_) | Err(Errno::NOENT) => {}
            Err(error) => return Err(error),
        }
        let temporary = join(parent(path), format!(".airlock-{}", ids::new()).as_bytes());
        let id = tree.make(&temporary, FileType::RegularFile, options)?.id;
        Ok(Self { tree, path: path.into(), temporary, id, may_replace: options.force })
    }

    pub fn write(&self, mut data: Bytes) -> Result<()> {
        while !data.is_empty() {
            let write = Write { offset: None, data: data.split_to(data.len().min(MAX_WRITE)) };
            self.tree.call(&self.temporary, self.id, Kind::Write(write))?;
        }
        Ok(())
    }

    /// The file then survives a power cut.
    pub fn finish(&self) -> Result<Attributes> {
        let Self { tree, path, temporary, id, may_replace } = self;
        tree.call(temporary, *id, Kind::Sync(Empty {}))?;
        // NFS has no rename that refuses to replace.
        let name = match may_replace {
            true => Kind::Rename(Rename { to: path.clone(), flags: 0 }),
            false => Kind::Link(path.clone()),
        };
        tree.call(temporary, *id, name)?;
        tree.call(parent(path), 0, Kind::Sync(Empty {}))?;
        tree.stat(path)
    }
}

impl Drop for Upload {
    fn drop(&mut self) {
        let _ = self.tree.call(&self.temporary, 0, Kind::Remove(Remove { directory: false }));
    }
}
