//! Lays a [`Tree`] out as a table of inodes.

use std::collections::HashMap;

use super::format::{self, BLOCK, Data, Dirent, INODE_SIZE, SLOT};
use crate::Error;
use crate::tree::{Extent, Kind, NodeId, Store, Tree};

/// A nid is an inode's slot in the table, and also its `st_ino`. Programs take 0 to mean deleted.
pub(super) const ROOT_NID: u16 = 2;

/// What the table knows of a node beyond what the tree does.
#[derive(Default)]
struct Placement {
    parent: Option<NodeId>,
    links: u32,
    offset: usize,
    inline: bool,
}

type Placements = HashMap<NodeId, Placement>;

/// Returns the table and its count of inodes. Folders and links too long for it go to `store`.
pub(super) fn table(tree: &Tree, store: &mut impl Store) -> Result<(Vec<u8>, u64), Error> {
    let (order, mut places) = walk(tree);

    // Folders name their children by nid, so every inode is placed before any is written.
    let mut end = usize::from(ROOT_NID) * SLOT;
    for &id in &order {
        let head = INODE_SIZE + format::xattrs(&tree.node(id).meta)?.len();
        let body = body(tree, id, &places).len();
        let inline = body > 0 && head + body <= BLOCK;
        let size = if inline { head + body } else { head };
        // Inline data must not cross a block. The root stays put, since its nid has only 16 bits.
        let crosses = end % BLOCK + size > BLOCK;
        let place = places.get_mut(&id).expect("the walk placed it");
        (place.offset, place.inline) = match (crosses, id == Tree::ROOT) {
            (true, true) => (end, false),
            (true, false) => (end.next_multiple_of(BLOCK), inline),
            (false, _) => (end, inline),
        };
        end = (place.offset + size).next_multiple_of(SLOT);
    }

    let mut table = Vec::with_capacity(end);
    for (number, &id) in (1..).zip(&order) {
        let node = tree.node(id);
        let place = &places[&id];
        let body = body(tree, id, &places);
        let data = match node.kind {
            Kind::File(extent) => Data::Blocks(extent),
            Kind::Char { major, minor } | Kind::Block { major, minor } => Data::Device { major, minor },
            Kind::Fifo => Data::Blocks(Extent::default()),
            Kind::Dir(_) | Kind::Symlink(_) if place.inline => Data::Inline(&body),
            Kind::Dir(_) | Kind::Symlink(_) => Data::Blocks(store.store(&mut &body[..], body.len() as u64)?),
        };
        table.resize(place.offset, 0);
        table.extend(format::inode(node, number, place.links, data)?);
    }
    Ok((table, order.len() as u64))
}

/// Returns the extents of the reachable files.
pub(super) fn extents(tree: &Tree) -> Vec<Extent> {
    let extent = |id| if let Kind::File(extent) = tree.node(id).kind { Some(extent) } else { None };
    walk(tree).0.into_iter().filter_map(extent).collect()
}

/// Lists the reachable nodes and counts their links. The walk is breadth first, so that siblings share
/// blocks.
fn walk(tree: &Tree) -> (Vec<NodeId>, Placements) {
    let mut order = vec![Tree::ROOT];
    let mut places = Placements::from([(Tree::ROOT, Placement { links: 1, ..Placement::default() })]);
    let mut next = 0;
    while let Some(&id) = order.get(next) {
        next += 1;
        if !tree.node(id).is_dir() {
            continue;
        }
        // A folder is also named by its own `.`, and by the `..` of each folder in it.
        let folders = tree.children(id).filter(|&(_, child)| tree.node(child).is_dir()).count();
        places.entry(id).or_default().links += 1 + folders as u32;
        for (_, child) in tree.children(id) {
            let place = places.entry(child).or_insert_with(|| {
                order.push(child);
                Placement { parent: Some(id), ..Placement::default() }
            });
            place.links += 1;
        }
    }
    (order, places)
}

/// The contents of a folder or a symbolic link. Their length doesn't depend on any nid.
fn body(tree: &Tree, id: NodeId, places: &Placements) -> Vec<u8> {
    match &tree.node(id).kind {
        Kind::Symlink(target) => target.clone(),
        Kind::Dir(_) => {
            let dots = [(&b"."[..], id), (&b".."[..], places[&id].parent.unwrap_or(id))];
            let named = tree.children(id).chain(dots);
            let dirent = |(name, id)| Dirent {
                name,
                nid: (places[&id].offset / SLOT) as u64,
                kind: &tree.node(id).kind,
            };
            format::directory(named.map(dirent).collect())
        }
        _ => Vec::new(),
    }
}
