//! The files, folders and links of a tree.

use std::collections::BTreeMap;

use airlock_protocol::archive::layer::Meta;

/// Where a store put a file's contents.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Extent {
    pub block: u32,
    pub size: u64,
}

#[derive(Debug, PartialEq)]
pub(crate) enum Kind {
    Dir(BTreeMap<Vec<u8>, Child>),
    File(Extent),
    Symlink(Vec<u8>),
    Char { major: u32, minor: u32 },
    Block { major: u32, minor: u32 },
    Fifo,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Child {
    pub(super) id: NodeId,
    /// The last layer that wrote this name, or a name under it.
    pub(super) layer: u32,
}

#[derive(Debug, PartialEq)]
pub(crate) struct Node {
    pub meta: Meta,
    pub kind: Kind,
}

/// Hard links are names that share one of these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct NodeId(pub(super) usize);

impl Node {
    pub(crate) fn is_dir(&self) -> bool {
        matches!(self.kind, Kind::Dir(_))
    }
}

/// A folder that has no entry of its own.
pub(crate) fn implied_dir() -> Node {
    Node { meta: Meta { permissions: 0o755, ..Meta::default() }, kind: Kind::Dir(BTreeMap::new()) }
}
