//! The files that the guest's kernel knows on one mount, and the paths that lead to them. No I/O happens here.

use std::collections::HashMap;

use airlock_protocol::volume::{Attributes, MAX_PATH};
use fuser::Errno;

pub const ROOT: u64 = 1;

/// This is a folder's node, and a name in it.
pub type Name = (u64, Box<[u8]>);

#[derive(Default)]
pub struct Node {
    /// The kernel was last given these.
    pub attributes: Attributes,
    /// The kernel's cached pages are from when the file had this time of change, and no later change can have it too.
    pub cached_at: Option<i64>,
    /// The newest comes last. A file that has none has been removed, as far as this guest knows.
    names: Vec<Name>,
    lookups: u64,
}

/// A node's number is its inode's number in the guest. It is the host's id for the file, unless that is taken.
pub struct Nodes {
    by_number: HashMap<u64, Node>,
    by_name: HashMap<Name, u64>,
    by_id: HashMap<u64, u64>,
}

impl Default for Nodes {
    fn default() -> Self {
        Self { by_number: [(ROOT, Node::default())].into(), by_name: HashMap::new(), by_id: HashMap::new() }
    }
}

impl Nodes {
    pub fn get(&mut self, number: u64) -> Result<&mut Node, Errno> {
        self.by_number.get_mut(&number).ok_or(Errno::ESTALE)
    }

    pub fn at(&self, name: &Name) -> Option<u64> {
        self.by_name.get(name).copied()
    }

    pub fn names(&self, number: u64) -> &[Name] {
        self.by_number.get(&number).map_or(&[], |node| &node.names)
    }

    pub fn is_removed(&self, number: u64) -> bool {
        number != ROOT && self.names(number).is_empty()
    }

    /// Returns the number that [`Self::insert`] would give.
    pub fn number_for(&self, file: &Attributes) -> u64 {
        let is_free = |number: &u64| !self.by_number.contains_key(number);
        self.by_id.get(&file.id).copied().or_else(|| (file.id..).find(is_free)).unwrap_or(file.id)
    }

    /// Counts one lookup by the kernel.
    pub fn insert(&mut self, name: Name, file: Attributes) -> u64 {
        let number = self.number_for(&file);
        self.by_id.insert(file.id, number);
        let node = self.by_number.entry(number).or_default();
        node.attributes = file;
        node.lookups += 1;
        if self.at(&name) != Some(number) {
            // Another sandbox has moved it, if it can have only one name.
            if file.links == 1 || file.mode & libc::S_IFMT == libc::S_IFDIR {
                self.names(number).to_vec().iter().for_each(|old| _ = self.unname(old));
            }
            self.unname(&name);
            self.name(name, number);
        }
        number
    }

    fn name(&mut self, name: Name, number: u64) {
        self.by_number.entry(number).or_default().names.push(name.clone());
        self.by_name.insert(name, number);
    }

    /// Notes that a name no longer leads to its node.
    pub fn unname(&mut self, name: &Name) -> Option<u64> {
        let number = self.by_name.remove(name)?;
        self.get(number).ok()?.names.retain(|own| own != name);
        Some(number)
    }

    /// Notes that this guest has removed a name. If that was the last, the host may give the id to a new file.
    pub fn remove(&mut self, name: &Name) {
        if let Some(number) = self.unname(name).filter(|&number| self.is_removed(number)) {
            self.retire_id(number);
        }
    }

    fn retire_id(&mut self, number: u64) {
        let id = self.by_number.get(&number).map_or(0, |node| node.attributes.id);
        if self.by_id.get(&id) == Some(&number) {
            self.by_id.remove(&id);
        }
    }

    pub fn rename(&mut self, from: Name, to: Name, is_exchange: bool) {
        let moved = self.unname(&from);
        match self.at(&to).filter(|_| is_exchange) {
            Some(other) => {
                self.unname(&to);
                self.name(from, other);
            }
            None if self.at(&to) == moved => _ = self.unname(&to),
            None => self.remove(&to),
        }
        moved.into_iter().for_each(|moved| self.name(to.clone(), moved));
    }

    pub fn forget(&mut self, number: u64, lookups: u64) {
        let Ok(node) = self.get(number) else { return };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups == 0 && number != ROOT {
            node.names.clone().iter().for_each(|name| _ = self.by_name.remove(name));
            self.retire_id(number);
            self.by_number.remove(&number);
        }
    }

    /// Returns the path by the node's newest name.
    pub fn path(&self, number: u64) -> Result<Vec<u8>, Errno> {
        if number == ROOT {
            Ok(Vec::new())
        } else {
            self.path_to(self.names(number).last().ok_or(Errno::ESTALE)?)
        }
    }

    pub fn path_to<'a>(&'a self, mut name: &'a Name) -> Result<Vec<u8>, Errno> {
        let mut parts = Vec::new();
        let mut len = 0;
        // Another sandbox's renames can make the names seem to go round in a circle.
        while len < MAX_PATH {
            parts.push(&*name.1);
            len += name.1.len() + 1;
            if name.0 == ROOT {
                parts.reverse();
                return Ok(parts.join(&b'/'));
            }
            name = self.names(name.0).last().ok_or(Errno::ESTALE)?;
        }
        Err(Errno::ENAMETOOLONG)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(parent: u64, name: &str) -> Name {
        (parent, name.as_bytes().into())
    }

    fn file(id: u64, links: u32) -> Attributes {
        Attributes { id, links, ..Attributes::default() }
    }

    #[test]
    fn paths_follow_renames_links_and_removals() {
        let mut nodes = Nodes::default();
        let folder = nodes.insert(name(ROOT, "a"), file(10, 1));
        let inner = nodes.insert(name(folder, "b"), file(20, 1));
        nodes.rename(name(ROOT, "a"), name(ROOT, "c"), false);
        assert_eq!(nodes.path(inner).unwrap(), b"c/b");
        assert_eq!(nodes.insert(name(ROOT, "twin"), file(20, 2)), inner);
        nodes.remove(&name(ROOT, "twin"));
        assert_eq!(nodes.path(inner).unwrap(), b"c/b");
        let other = nodes.insert(name(ROOT, "d"), file(30, 1));
        nodes.rename(name(ROOT, "d"), name(folder, "b"), true);
        assert_eq!([inner, other].map(|node| nodes.path(node).unwrap()), [&b"d"[..], b"c/b"]);
        nodes.forget(inner, 2);
        assert!(nodes.at(&name(ROOT, "d")).is_none() && nodes.get(inner).is_err());
    }

    #[test]
    fn a_new_file_with_a_removed_ones_id_is_another_node() {
        let mut nodes = Nodes::default();
        let removed = nodes.insert(name(ROOT, "a"), file(10, 1));
        nodes.remove(&name(ROOT, "a"));
        let new = nodes.insert(name(ROOT, "a"), file(10, 1));
        nodes.forget(removed, 1);
        assert!(new != removed && nodes.number_for(&file(10, 1)) == new);
    }

    #[test]
    fn names_in_a_circle_give_an_error() {
        let mut nodes = Nodes::default();
        let outer = nodes.insert(name(ROOT, "a"), file(10, 1));
        let inner = nodes.insert(name(outer, "b"), file(20, 1));
        nodes.insert(name(inner, "a"), file(10, 1));
        assert_eq!(nodes.path(inner), Err(Errno::ENAMETOOLONG));
    }
}
