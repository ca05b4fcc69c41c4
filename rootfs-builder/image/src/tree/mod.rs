//! A file system's names and metadata, in memory. File contents live in a [`Store`].
//!
//! No name in a tree is ever a path on the host, so nothing in an image can reach outside it.

mod node;
mod paths;

use std::collections::{BTreeMap, HashSet};
use std::io::Read;

pub(crate) use airlock_protocol::archive::layer::Meta;

use self::node::{Child, implied_dir};
pub(crate) use self::node::{Extent, Kind, Node, NodeId};
use self::paths::components;
pub(crate) use self::paths::{clean, join, resolve};
use crate::error::printable;
use crate::memory::Held;
use crate::{Error, limits};

const NAME_MAX: usize = 255;
const PATH_MAX: usize = 4096;
const MAX_SYMLINKS: u32 = 40;
/// These estimate the memory that a name and a folder's map take, with the tables that writing an image adds.
const NAME_BYTES: u64 = 400;
const FOLDER_BYTES: u64 = 640;

/// Takes the contents of files as they stream past.
pub(crate) trait Store {
    /// Keeps the next `size` bytes of `contents`.
    fn store(&mut self, contents: &mut dyn Read, size: u64) -> Result<Extent, Error>;
}

/// A tree whose files can be read.
pub(crate) trait Files {
    fn tree(&self) -> &Tree;
    fn open(&self, file: Extent) -> Result<Box<dyn Read + '_>, Error>;
}

/// Nodes that lose their last name stay allocated, so read a tree by walking from [`Tree::ROOT`].
pub(crate) struct Tree {
    nodes: Vec<Node>,
    layer: u32,
    /// Folders that hold nothing from before this layer.
    cleared: HashSet<NodeId>,
    names: u64,
    metadata_bytes: u64,
    memory: Held,
}

impl Tree {
    pub(crate) const ROOT: NodeId = NodeId(0);

    pub(crate) fn new() -> Self {
        Self {
            nodes: vec![implied_dir()],
            layer: 0,
            cleared: HashSet::new(),
            names: 0,
            metadata_bytes: 0,
            memory: Held::default(),
        }
    }

    pub(crate) fn node(&self, id: NodeId) -> &Node {
        &self.nodes[id.0]
    }

    /// Lists a folder in order of name. Any other node has no children.
    pub(crate) fn children(&self, dir: NodeId) -> impl DoubleEndedIterator<Item = (&[u8], NodeId)> {
        self.entries(dir).into_iter().flatten().map(|(name, child)| (&name[..], child.id))
    }

    /// Lists all under `dir` by relative path, each folder before what it holds.
    pub(crate) fn descendants(&self, dir: NodeId) -> impl Iterator<Item = (Vec<u8>, NodeId)> {
        let mut pending: Vec<_> = self.children(dir).rev().map(|(name, id)| (name.to_vec(), id)).collect();
        std::iter::from_fn(move || {
            let (path, id) = pending.pop()?;
            pending.extend(self.children(id).rev().map(|(name, child)| (join(&path, name), child)));
            Some((path, id))
        })
    }

    /// Finds what is at `path`. Symbolic links are followed, except one at its end.
    pub(crate) fn find(&self, path: &[u8]) -> Result<Option<NodeId>, Error> {
        Ok(self.resolve(path, false)?.1)
    }

    /// Finds what `path` leads to, following every link.
    pub(crate) fn follow(&self, path: &[u8]) -> Result<Option<NodeId>, Error> {
        Ok(self.resolve(path, true)?.1)
    }

    /// Resolves `path` as a process chrooted here would. Returns its names, free of links, and what is there.
    pub(crate) fn resolve(&self, path: &[u8], follow: bool) -> Result<(Vec<Vec<u8>>, Option<NodeId>), Error> {
        if components(path).any(|name| name == b"..") {
            return Err(path_error(path, "holds `..`"));
        }
        let mut pending: Vec<&[u8]> = components(path).rev().collect();
        let mut walked: Vec<(&[u8], Option<NodeId>)> = Vec::new();
        let mut links = 0;
        let end = |walked: &[(&[u8], _)]| walked.last().map_or(Some(Self::ROOT), |&(_, id)| id);
        while let Some(name) = pending.pop() {
            if name == b".." {
                walked.pop();
                continue;
            }
            if name.len() > NAME_MAX || name.contains(&0) {
                return Err(path_error(path, "holds a NUL or a name of over 255 bytes"));
            }
            let id = end(&walked).and_then(|dir| self.child(dir, name));
            match id.map(|id| &self.node(id).kind) {
                Some(Kind::Symlink(target)) if follow || !pending.is_empty() => {
                    links += 1;
                    if links > MAX_SYMLINKS {
                        return Err(path_error(path, "leads through too many symbolic links"));
                    }
                    if target.starts_with(b"/") {
                        walked.clear();
                    }
                    pending.extend(components(target).rev());
                }
                _ => walked.push((name, id)),
            }
        }
        if walked.iter().map(|(name, _)| name.len() + 1).sum::<usize>() > PATH_MAX {
            return Err(path_error(path, "is over 4096 bytes long"));
        }
        Ok((walked.iter().map(|(name, _)| name.to_vec()).collect(), end(&walked)))
    }

    /// Puts `node` at `path`, replacing what is there. A folder over a folder keeps its children.
    pub(crate) fn insert(&mut self, path: &[u8], node: Node) -> Result<(), Error> {
        let (names, old) = self.resolve(path, false)?;
        let id = match old.filter(|&old| self.node(old).is_dir() && node.is_dir()) {
            Some(old) => self.set_meta(old, node.meta).map(|()| old)?,
            None => self.allocate(node)?,
        };
        if id == Self::ROOT { Ok(()) } else { self.attach(path, &names, id) }
    }

    /// Makes `path` a hard link to `target`.
    pub(crate) fn link(&mut self, path: &[u8], target: &[u8]) -> Result<(), Error> {
        let id = self.find(target)?.filter(|&id| !self.node(id).is_dir());
        let id = id.ok_or_else(|| path_error(path, "is a hard link to a folder or to nothing"))?;
        self.attach(path, &self.resolve(path, false)?.0, id)
    }

    /// From here on, [`Tree::hide`] spares what is inserted.
    pub(crate) fn begin_layer(&mut self) {
        self.layer += 1;
        self.cleared.clear();
    }

    /// Removes what earlier layers put in `dir`: at and under one name, or else everywhere.
    pub(crate) fn hide(&mut self, dir: NodeId, name: Option<&[u8]>) {
        let layer = self.layer;
        let mut pending = Vec::new();
        match (name, &mut self.nodes[dir.0].kind) {
            (Some(name), Kind::Dir(children)) => match children.get(name) {
                Some(child) if child.layer == layer => pending.push(child.id),
                _ => drop(children.remove(name)),
            },
            _ => pending.push(dir),
        }
        while let Some(id) = pending.pop() {
            if let Kind::Dir(children) = &mut self.nodes[id.0].kind
                && self.cleared.insert(id)
            {
                children.retain(|_, child| child.layer == layer);
                pending.extend(children.values().map(|child| child.id));
            }
        }
    }

    pub(crate) fn allocate(&mut self, node: Node) -> Result<NodeId, Error> {
        let target = if let Kind::Symlink(target) = &node.kind { target.len() } else { 0 };
        self.charge(0, target + xattr_bytes(&node.meta))?;
        if node.is_dir() {
            self.memory.grow(FOLDER_BYTES)?;
        }
        self.nodes.push(node);
        Ok(NodeId(self.nodes.len() - 1))
    }

    pub(crate) fn set_meta(&mut self, id: NodeId, meta: Meta) -> Result<(), Error> {
        self.charge(0, xattr_bytes(&meta)).map(|()| self.nodes[id.0].meta = meta)
    }

    /// Gives each file that has a name the extent that `moved` returns for its present one.
    pub(crate) fn move_contents(
        &mut self,
        mut moved: impl FnMut(Extent) -> Result<Extent, Error>,
    ) -> Result<(), Error> {
        let mut seen = HashSet::new();
        let named: Vec<NodeId> =
            self.descendants(Self::ROOT).map(|(_, id)| id).filter(|&id| seen.insert(id)).collect();
        for id in named {
            if let Kind::File(extent) = &mut self.nodes[id.0].kind {
                *extent = moved(*extent)?;
            }
        }
        Ok(())
    }

    /// Gives `id` a name in `dir`. Returns false if that is not a folder.
    pub(crate) fn name(&mut self, dir: NodeId, name: &[u8], id: NodeId) -> Result<bool, Error> {
        let Kind::Dir(children) = &mut self.nodes[dir.0].kind else { return Ok(false) };
        let old = children.insert(name.to_vec(), Child { id, layer: self.layer });
        if old.is_none_or(|old| old.id != id) {
            self.charge(1, name.len())?;
        }
        Ok(true)
    }

    fn entries(&self, dir: NodeId) -> Option<&BTreeMap<Vec<u8>, Child>> {
        if let Kind::Dir(children) = &self.node(dir).kind { Some(children) } else { None }
    }

    pub(crate) fn child(&self, dir: NodeId, name: &[u8]) -> Option<NodeId> {
        Some(self.entries(dir)?.get(name)?.id)
    }

    /// `names` is `path`, resolved.
    fn attach(&mut self, path: &[u8], names: &[Vec<u8>], id: NodeId) -> Result<(), Error> {
        if names.is_empty() {
            return Err(path_error(path, "is the root, which must be a folder"));
        }
        let mut dir = Self::ROOT;
        let mut length = 0;
        for (depth, name) in names.iter().enumerate() {
            let old = self.child(dir, name);
            let child = match old {
                _ if depth + 1 == names.len() => id,
                Some(existing) => existing,
                None => self.allocate(implied_dir())?,
            };
            // The rest of its path counts too, since a walk holds whole paths.
            self.charge(0, if old == Some(child) { 0 } else { length })?;
            length += name.len() + 1;
            if !self.name(dir, name, child)? {
                return Err(path_error(path, "is under something that is not a folder"));
            }
            dir = child;
        }
        Ok(())
    }

    fn charge(&mut self, names: u64, bytes: usize) -> Result<(), Error> {
        self.names += names;
        self.metadata_bytes += bytes as u64;
        limits::NAMES.check(self.names)?;
        limits::METADATA.check(self.metadata_bytes)?;
        // An image's table has a second copy of the bytes.
        self.memory.grow(names * NAME_BYTES + 2 * bytes as u64)
    }
}

/// Estimates the memory that the xattrs take.
fn xattr_bytes(meta: &Meta) -> usize {
    meta.xattrs.iter().map(|(name, value)| name.len() + value.len() + 128).sum()
}

pub(crate) fn path_error(path: &[u8], why: &str) -> Error {
    Error::Archive(format!("\"{}\" {why}", printable(path)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fifo() -> Node {
        Node { meta: Meta::default(), kind: Kind::Fifo }
    }

    #[test]
    fn a_folder_over_a_folder_keeps_its_children() {
        let mut tree = Tree::new();
        tree.insert(b"./a/b", fifo()).unwrap();
        tree.insert(b"/a/", implied_dir()).unwrap();
        assert!(tree.find(b"a/b").unwrap().is_some());
        tree.insert(b"a", fifo()).unwrap();
        assert!(tree.find(b"a/b").unwrap().is_none());
    }

    #[test]
    fn replacing_one_name_leaves_its_hard_links_alone() {
        let mut tree = Tree::new();
        tree.insert(b"a", fifo()).unwrap();
        tree.link(b"b", b"./a").unwrap();
        let shared = tree.find(b"a").unwrap();
        tree.insert(b"a", fifo()).unwrap();
        assert_eq!(tree.find(b"b").unwrap(), shared);
        assert_ne!(tree.find(b"a").unwrap(), shared);
    }

    #[test]
    fn refuses_what_no_file_system_holds() {
        let mut tree = Tree::new();
        tree.insert(b"dir/fifo", fifo()).unwrap();
        for path in [&b"."[..], b"../a", b"a\0", b"dir/fifo/a", &[b'a'; 256]] {
            assert!(tree.insert(path, fifo()).is_err(), "{}", path.escape_ascii());
        }
        tree.insert(b"circle", Node { kind: Kind::Symlink(b"circle".into()), ..fifo() }).unwrap();
        assert!(tree.insert(b"circle/a", fifo()).is_err());
        assert!(tree.link(b"dir/loop", b"dir").is_err());
        assert!(tree.link(b"a", b"absent").is_err());
    }
}
