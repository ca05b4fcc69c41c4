//! Lists what is copied from a folder, for `--parents` and `--exclude`.

use crate::tree::{NodeId, Tree};

#[derive(Clone)]
pub(super) struct Entry {
    /// The path is relative to the folder.
    pub path: Vec<u8>,
    pub id: NodeId,
    /// It is a folder that is listed only for what it holds, so it changes none that the target has.
    pub is_implied: bool,
}

pub(super) fn all(tree: &Tree, top: NodeId) -> impl Iterator<Item = Entry> {
    tree.descendants(top).map(|(path, id)| Entry { path, id, is_implied: false })
}

/// Lists what is wanted under `top`, and the folders that lead to it.
pub(super) fn wanted(tree: &Tree, top: NodeId, is_wanted: impl Fn(&[u8]) -> bool) -> Vec<Entry> {
    let mut listed = Vec::new();
    // These folders are above the present entry, and are not listed yet.
    let mut above = Vec::<Entry>::new();
    for entry in all(tree, top) {
        above.retain(|folder| {
            entry.path.strip_prefix(&folder.path[..]).is_some_and(|rest| rest.starts_with(b"/"))
        });
        if is_wanted(&entry.path) {
            listed.append(&mut above);
            listed.push(entry);
        } else if tree.node(entry.id).is_dir() {
            above.push(Entry { is_implied: true, ..entry });
        }
    }
    listed
}
