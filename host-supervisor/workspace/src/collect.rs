//! Reads a guest's changes into a commit.

use std::path::Path;

use airlock_common::error::{Result, error, unexpected};

use crate::Remark;
use crate::guest::Guest;
use crate::ignores::{IGNORE_FILE, Ignores};
use crate::import::Import;
use crate::paths;
use crate::select::{Selection, scan};
use crate::store::{LINK, Store};
use crate::workspace::{Kept, Workspace, Workspaces};

const MAX_KEPT_REMARKS: usize = 100;

/// A sandbox's workspace as it was at one moment.
pub struct Outcome {
    pub(crate) workspace: Workspace,
    /// This has the result, and all that the workspace's store has.
    pub(crate) store: Store,
    pub(crate) kept: Kept,
    pub(crate) result: String,
    /// The files whose changes are not in the result.
    pub left_out: Vec<Remark>,
    pub(crate) has_index: bool,
}

impl Workspaces {
    /// Reads the result for this command alone, so that a guest can't fill the host's disk by many diffs.
    pub fn look(&self, guest: &Guest) -> Result<Outcome> {
        let workspace = self.open(guest.workspace_id())?;
        let store = Store::scratch(&[&workspace.store])?;
        collect(workspace, store, guest)
    }

    /// Reads the result, and keeps it for when the sandbox is gone.
    pub fn keep(&self, guest: &Guest) -> Result<Outcome> {
        let workspace = self.open(guest.workspace_id())?;
        let store = Store::open(workspace.store.path.clone());
        let mut outcome = collect(workspace, store, guest)?;
        outcome.kept.result = Some(outcome.result.clone());
        outcome.kept.left_out = outcome.left_out.iter().take(MAX_KEPT_REMARKS).cloned().collect();
        outcome.workspace.remember(&outcome.kept)?;
        Ok(outcome)
    }

    pub fn reopen(&self, kept: Kept) -> Result<Outcome> {
        let workspace = self.open(&kept.workspace)?;
        let store = Store::open(workspace.store.path.clone());
        let result = kept.result.clone().ok_or_else(unexpected)?;
        let left_out = kept.left_out.clone();
        Ok(Outcome { workspace, store, kept, result, left_out, has_index: true })
    }
}

fn collect(workspace: Workspace, store: Store, guest: &Guest) -> Result<Outcome> {
    let record = &workspace.record;
    let scanner = guest.scanner(&record.guest_dir);
    let (name, scanned) = scan(&scanner)?;
    let has_index = !name.is_empty();
    let base = if has_index { name } else { record.first_base.clone() };
    if !workspace.has_base(&base) {
        return Err(error!(
            Refused,
            "the sandbox has no workspace that this host sent; take its files with `airlock cp`"
        ));
    }
    let tree = store.tree(&base)?;
    let mut ignores = Ignores::new(&record.filters)?;
    let rules: Vec<_> = tree
        .0
        .iter()
        .filter(|(path, entry)| {
            path.ends_with(IGNORE_FILE) && paths::split(path).1 == IGNORE_FILE && entry.mode != LINK
        })
        .collect();
    for ((path, _), text) in rules.iter().zip(store.read(rules.iter().map(|(_, entry)| *entry))?) {
        ignores.set_rules(paths::split(path).0, &text);
    }

    let mut import = Import::start(&store, Some(&base))?;
    let left_out =
        Selection::new(&tree, ignores, has_index).run(&scanner, scanned, |path, update| match update {
            Some((mode, contents)) => import.file(path, mode, contents),
            None => import.set(path, None),
        })?;
    let result = import.finish()?;
    let kept = workspace.recall(&guest.about.id, &guest.about.name, &base);
    drop(scanner);
    Ok(Outcome { workspace, store, kept, result, left_out, has_index })
}

impl Outcome {
    /// Returns the sandbox's name, or else its id.
    pub fn sandbox(&self) -> &str {
        if self.kept.name.is_empty() { &self.kept.id } else { &self.kept.name }
    }

    /// Returns an id that is the same only for the same files.
    pub fn result(&self) -> &str {
        &self.result
    }

    pub fn dir(&self) -> &Path {
        &self.workspace.record.dir
    }

    /// Records that the user has seen this result, so that `apply` takes no other in its place.
    pub fn mark_reviewed(&self) -> Result<()> {
        self.workspace.remember(&Kept { reviewed: Some(self.result.clone()), ..self.kept.clone() })
    }
}
