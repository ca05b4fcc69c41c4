//! Answers one guest's requests, for the mounts that its sandbox's record gives it and no others.

use std::path::Path;

use airlock_protocol::volume::{Reply, Request};
use rustix::io::{Errno, Result};

use crate::journal::{Attempt, Journal};
use crate::tree::{Source, Tree};

/// What one mount shows.
#[derive(Clone, Debug)]
pub struct Export {
    pub id: u64,
    pub source: Source,
    pub is_read_only: bool,
}

pub struct Session {
    /// A tree is opened when it is first used, so one that is missing for a while comes back by itself.
    mounts: Vec<(Export, Option<Tree>)>,
    journal: Journal,
}

fn tree_of(mounts: &mut [(Export, Option<Tree>)], id: u64) -> Result<&Tree> {
    match mounts.iter_mut().find(|(export, _)| export.id == id).ok_or(Errno::STALE)? {
        (_, Some(tree)) => Ok(tree),
        (export, unopened) => {
            let opened = Tree::open(&export.source, export.is_read_only);
            Ok(unopened
                .insert(opened.map_err(|error| if error == Errno::NOENT { Errno::STALE } else { error })?))
        }
    }
}

impl Session {
    pub fn new(exports: Vec<Export>, journal: &Path) -> Self {
        Self {
            mounts: exports.into_iter().map(|export| (export, None)).collect(),
            journal: Journal::open(journal),
        }
    }

    pub fn answer(&mut self, Request { number, mount, path, id, kind }: Request) -> Reply {
        let is_change = kind.as_ref().is_some_and(|kind| kind.is_change());
        let tree = tree_of(&mut self.mounts, mount);
        let apply = |attempt: Attempt| {
            let outcome = tree.and_then(|tree| tree.apply(&path, id, kind.ok_or(Errno::NOSYS)?, attempt));
            let failed = |error: Errno| Reply { errno: error.raw_os_error(), ..Reply::default() };
            Reply { number, ..outcome.unwrap_or_else(failed) }
        };
        if is_change { self.journal.once(number, apply) } else { apply(Attempt::default()) }
    }
}
