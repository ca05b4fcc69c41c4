//! `COPY` and `ADD`. They run no code of the image's, so they need no sandbox.

mod output;

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::Path;

use airlock_protocol::archive::layer::{Writer, split};
use serde::Serialize;

pub(super) use self::output::LayerOutput;
use super::owner;
use crate::Error;
use crate::archive::{Form, compression};
use crate::context::patterns;
use crate::digest::{Digest, Hashing};
use crate::error::{At, invalid, malformed, printable};
use crate::root::Root;
use crate::tree::{Extent, Files, Kind, Meta, NodeId, Tree, join};

/// A `COPY` or `ADD` with its variables expanded. Its JSON is part of the step's cache key.
#[derive(Serialize)]
pub(super) struct CopySpec {
    pub sources: Vec<String>,
    pub inline: Vec<(String, String)>,
    pub destination: String,
    /// The destination was written as a folder.
    pub into_folder: bool,
    pub owner: Option<String>,
    pub mode: Option<u16>,
    pub unpack: bool,
}

/// The files that a step's sources match.
pub(super) struct Selection<'a> {
    spec: &'a CopySpec,
    files: &'a dyn Files,
    found: Vec<(Vec<u8>, NodeId)>,
}

impl<'a> Selection<'a> {
    pub(super) fn new(spec: &'a CopySpec, files: &'a dyn Files) -> Result<Self, Error> {
        let tree = files.tree();
        let mut found = Vec::new();
        for source in &spec.sources {
            for path in patterns::matches(tree, source)? {
                match tree.follow(&path)?.or(tree.find(&path)?) {
                    Some(id) => found.push((path, id)),
                    None if patterns::is_pattern(source) => {}
                    None => {
                        let why = "is not there to copy; check its path, and .dockerignore";
                        return Err(invalid(format!("\"{}\" {why}", printable(source))));
                    }
                }
            }
        }
        Ok(Self { spec, files, found })
    }

    /// Hashes all that is selected, except for its times.
    pub(super) fn digest(&self) -> Result<Digest, Error> {
        let tree = self.files.tree();
        let mut hash = Hashing::new(io::sink());
        let mut first_seen = HashMap::new();
        let under = |(top, id): &'_ (Vec<u8>, NodeId)| {
            let top = top.clone();
            [(top.clone(), *id)]
                .into_iter()
                .chain(tree.descendants(*id).map(move |(path, id)| (join(&top, &path), id)))
        };
        for (index, (path, id)) in self.found.iter().flat_map(under).enumerate() {
            let node = tree.node(id);
            let first = *first_seen.entry(id).or_insert(index);
            let Meta { permissions, uid, gid, xattrs, .. } = &node.meta;
            let kind = match &node.kind {
                Kind::Dir(_) => "folder".into(),
                Kind::File(extent) => format!("file {}", extent.size),
                other => format!("{other:?}"),
            };
            let mut hashed = writeln!(hash, "{path:?} {first} {kind} {permissions} {uid} {gid} {xattrs:?}");
            if let (Kind::File(extent), true) = (&node.kind, first == index) {
                hashed = io::copy(&mut self.files.open(*extent)?, &mut hash).map(drop);
            }
            hashed.at(printable(path))?;
        }
        Ok(hash.digest())
    }

    /// Writes the layer that puts the selection into `target`.
    pub(super) fn write(&self, target: &Root, layer: &mut dyn Write, scratch: &Path) -> Result<(), Error> {
        let CopySpec { inline, into_folder, owner, mode, .. } = self.spec;
        let owner = owner.as_ref().map(|owner| owner::find(owner, target)).transpose()?;
        let mut output = LayerOutput::new(target, Writer::new(layer), owner, *mode);
        let destination = self.spec.destination.as_bytes();
        let into_folder =
            *into_folder || self.found.len() + inline.len() > 1 || output.is_folder(destination)?;
        let place = |name: &[u8]| if into_folder { join(destination, name) } else { destination.into() };

        for (path, id) in &self.found {
            match &self.files.tree().node(*id).kind {
                Kind::Dir(_) => output.copy_contents(self.files, *id, destination)?,
                Kind::File(file) if self.spec.unpack && self.is_archive(*file)? => {
                    let image = tempfile::NamedTempFile::new_in(scratch).at(scratch)?;
                    let mut unpacked = Root::create(image.path())?;
                    unpacked.unpack(
                        compression::unpack_any(self.files.open(*file)?).map_err(malformed)?,
                        Form::Plain,
                    )?;
                    output.copy_contents(&unpacked, Tree::ROOT, destination)?;
                }
                _ => output.copy_one(self.files, *id, &place(split(path).1))?,
            }
        }
        for (name, text) in inline {
            output.write_file(&place(crate::tree::clean(name).as_bytes()), text.as_bytes())?;
        }
        output.finish()
    }

    fn is_archive(&self, file: Extent) -> Result<bool, Error> {
        let head =
            compression::unpack_any(self.files.open(file)?).and_then(|mut tar| compression::head(&mut tar));
        Ok(head.is_ok_and(|head| compression::is_tar(&head)))
    }
}
