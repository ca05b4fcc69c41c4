//! Groups sandboxes by owner, so that a change wakes only the connections that it could concern.

use std::collections::HashMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, Weak};

use airlock_common::locks::lock;
use tokio::sync::watch;

/// This counts the changes that could alter one sandbox's decisions.
pub type Revision = watch::Sender<u64>;

pub fn revise(revision: &Revision) {
    revision.send_modify(|count| *count += 1);
}

#[derive(Default)]
pub struct Owners(Mutex<HashMap<String, Owner>>);

#[derive(Default)]
struct Owner {
    sandboxes: Vec<Weak<Revision>>,
    reserved_bytes: Arc<AtomicU64>,
}

impl Owner {
    fn revise(&self) {
        self.sandboxes.iter().filter_map(Weak::upgrade).for_each(|revision| revise(&revision));
    }
}

impl Owners {
    /// Returns a new sandbox's revision, and the sum of its owner's reservations.
    pub fn add_sandbox(&self, owner: &str) -> (Arc<Revision>, Arc<AtomicU64>) {
        let mut owners = lock(&self.0);
        if !owners.contains_key(owner) {
            owners.retain(|_, owner| Arc::strong_count(&owner.reserved_bytes) > 1);
        }
        let owner = owners.entry(owner.into()).or_default();
        let revision = Arc::new(Revision::new(0));
        owner.sandboxes.retain(|sandbox| sandbox.strong_count() > 0);
        owner.sandboxes.push(Arc::downgrade(&revision));
        (revision, owner.reserved_bytes.clone())
    }

    pub fn revise(&self, owner: &str) {
        lock(&self.0).get(owner).into_iter().for_each(Owner::revise);
    }

    pub fn revise_all(&self) {
        lock(&self.0).values().for_each(Owner::revise);
    }
}
