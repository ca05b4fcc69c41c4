//! Hashes the files that a step reads, for its cache key.

use std::collections::HashMap;
use std::io::{self, Write};

use crate::Error;
use crate::digest::{Digest, Hashing};
use crate::error::{At, printable};
use crate::tree::{Files, Kind, Meta, NodeId};

/// Hashes the path, kind, contents and metadata of each node, except for its time.
pub(super) fn digest<'a>(
    nodes: impl Iterator<Item = (&'a dyn Files, Vec<u8>, NodeId)>,
) -> Result<Digest, Error> {
    let mut hash = Hashing::new(io::sink());
    let mut first_seen = HashMap::new();
    for (index, (files, path, id)) in nodes.enumerate() {
        let node = files.tree().node(id);
        let first = *first_seen.entry(std::ptr::from_ref(node)).or_insert(index);
        let Meta { permissions, uid, gid, xattrs, .. } = &node.meta;
        let kind = match &node.kind {
            Kind::Dir(_) => "folder".into(),
            Kind::File(extent) => format!("file {}", extent.size),
            other => format!("{other:?}"),
        };
        let mut hashed = writeln!(hash, "{path:?} {first} {kind} {permissions} {uid} {gid} {xattrs:?}");
        if let (Kind::File(extent), true) = (&node.kind, first == index) {
            hashed = io::copy(&mut files.open(*extent)?, &mut hash).map(drop);
        }
        hashed.at(printable(path))?;
    }
    Ok(hash.digest())
}
