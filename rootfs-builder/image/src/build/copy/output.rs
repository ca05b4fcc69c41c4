//! The layer of a step that puts files into a root.

use std::collections::{HashMap, HashSet};
use std::io::{self, Write};
use std::time::SystemTime;

use airlock_protocol::archive::layer::{Body, Writer, split};

use super::filter::Entry;
use super::mode::Mode;
use crate::Error;
use crate::error::{At, invalid, printable};
use crate::root::Root;
use crate::tree::{Files, Kind, Meta, NodeId, Tree, join};

pub(in crate::build) struct LayerOutput<'a> {
    target: &'a Tree,
    layer: Writer<&'a mut dyn Write>,
    owner: Option<(u32, u32)>,
    mode: Option<&'a Mode>,
    /// The folders that this layer has so far.
    folders: HashSet<Vec<u8>>,
}

impl<'a> LayerOutput<'a> {
    pub fn new(
        target: &'a Root,
        layer: Writer<&'a mut dyn Write>,
        owner: Option<(u32, u32)>,
        mode: Option<&'a Mode>,
    ) -> Self {
        Self { target: target.tree(), layer, owner, mode, folders: HashSet::new() }
    }

    pub fn is_folder(&self, path: &[u8]) -> Result<bool, Error> {
        Ok(self.target.follow(path)?.is_some_and(|id| self.target.node(id).is_dir()))
    }

    /// Adds the folders on the way to `path`, and that one, where they are missing.
    pub fn make_folder(&mut self, path: &[u8]) -> Result<(), Error> {
        let mut folder = Vec::new();
        let (uid, gid) = self.owner.unwrap_or_default();
        for name in self.target.resolve(path, true)?.0 {
            folder = join(&folder, &name);
            match self.target.find(&folder)? {
                Some(id) if !self.target.node(id).is_dir() => {
                    return Err(invalid(format!("/{} is not a folder", printable(folder))));
                }
                // Its time is fixed, so that the same step gives the same layer.
                None if self.folders.insert(folder.clone()) => {
                    let meta = Meta { permissions: 0o755, uid, gid, mtime: (1 << 30, 0), ..Meta::default() };
                    layer_result(self.layer.add(&folder, &meta, Body::Dir))?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// Merges `entries`, which are under the folder `top`, into `destination`.
    pub(super) fn copy_contents(
        &mut self,
        files: &dyn Files,
        top: NodeId,
        entries: impl Iterator<Item = Entry>,
        destination: &[u8],
    ) -> Result<(), Error> {
        let mut first_seen = HashMap::<_, Vec<u8>>::new();
        if top != Tree::ROOT
            && self.target.find(destination)?.is_none()
            && !self.folders.contains(destination)
        {
            self.copy_one(files, top, destination)?;
        }
        self.make_folder(destination)?;
        for Entry { path, id, is_implied } in entries {
            let path = join(destination, &path);
            if is_implied && (self.folders.contains(&path) || self.is_folder(&path)?) {
                continue;
            }
            match first_seen.get(&id) {
                Some(first) => layer_result(self.layer.add(&path, &Meta::default(), Body::Link(first)))?,
                None => self.copy_node(files, id, &path).map(|()| drop(first_seen.insert(id, path)))?,
            }
        }
        Ok(())
    }

    /// Copies what is at `id`, without anything under it.
    pub fn copy_one(&mut self, files: &dyn Files, id: NodeId, path: &[u8]) -> Result<(), Error> {
        self.make_folder(split(path).0)?;
        self.copy_node(files, id, path)
    }

    pub fn write_file(&mut self, path: &[u8], mut contents: &[u8]) -> Result<(), Error> {
        self.make_folder(split(path).0)?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as i64;
        let meta = Meta { permissions: 0o644, mtime: (now, 0), ..Meta::default() };
        self.add(path, &meta, Body::File(contents.len() as u64, &mut contents))
    }

    pub fn finish(self) -> Result<(), Error> {
        layer_result(self.layer.finish())
    }

    fn copy_node(&mut self, files: &dyn Files, id: NodeId, path: &[u8]) -> Result<(), Error> {
        let node = files.tree().node(id);
        let existing = self.target.find(path)?.map(|id| &self.target.node(id).kind);
        let body = match (&node.kind, existing) {
            // A link such as /bin stays, and the files go where it leads.
            (Kind::Dir(_), Some(Kind::Symlink(_))) if self.is_folder(path)? => return Ok(()),
            (Kind::Dir(_), _) => {
                self.folders.insert(path.into());
                Body::Dir
            }
            (_, Some(Kind::Dir(_))) => {
                return Err(invalid(format!(
                    "/{} is a folder, and its source is not; remove it first",
                    printable(path)
                )));
            }
            (Kind::File(extent), _) => Body::File(extent.size, &mut files.open(*extent)?),
            (Kind::Symlink(target), _) => Body::Symlink(target),
            (&Kind::Char { major, minor }, _) => Body::Char { major, minor },
            (&Kind::Block { major, minor }, _) => Body::Block { major, minor },
            (Kind::Fifo, _) => Body::Fifo,
        };
        self.add(path, &node.meta, body)
    }

    fn add(&mut self, path: &[u8], meta: &Meta, body: Body) -> Result<(), Error> {
        let (uid, gid) = self.owner.unwrap_or((meta.uid, meta.gid));
        let is_folder = matches!(body, Body::Dir);
        let permissions = self.mode.map_or(meta.permissions, |mode| mode.apply(meta.permissions, is_folder));
        let meta = Meta { uid, gid, permissions, ..meta.clone() };
        layer_result(self.layer.add(path, &meta, body))
    }
}

fn layer_result(outcome: io::Result<()>) -> Result<(), Error> {
    outcome.at("the step's layer")
}
