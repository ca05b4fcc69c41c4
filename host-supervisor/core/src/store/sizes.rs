//! The bytes of the records that only this host has, kept up to date so that no write needs a scan.

use std::collections::HashMap;

#[derive(Default)]
pub(super) struct Sizes {
    /// Each record's owner and size, by its kind and id.
    records: HashMap<(String, String), (String, u64)>,
    by_owner: HashMap<String, u64>,
}

impl Sizes {
    pub fn insert(&mut self, kind: &str, id: &str, owner: &str, bytes: u64) {
        self.remove(kind, id);
        self.records.insert((kind.into(), id.into()), (owner.into(), bytes));
        *self.by_owner.entry(owner.into()).or_default() += bytes;
    }

    pub fn remove(&mut self, kind: &str, id: &str) {
        if let Some((owner, bytes)) = self.records.remove(&(kind.into(), id.into())) {
            *self.by_owner.entry(owner).or_default() -= bytes;
        }
    }

    pub fn size(&self, kind: &str, id: &str) -> u64 {
        self.records.get(&(kind.into(), id.into())).map_or(0, |(_, bytes)| *bytes)
    }

    pub fn bytes_of(&self, owner: &str) -> u64 {
        self.by_owner.get(owner).copied().unwrap_or(0)
    }
}
