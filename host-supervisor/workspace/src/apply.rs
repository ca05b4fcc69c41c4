//! Merges a result into the project.

use std::collections::BTreeSet;

use airlock_common::error::{Error, Result, error};

use crate::collect::Outcome;
use crate::ignores::Globs;
use crate::import::{Import, commit};
use crate::merge::{Merge, merge};
use crate::paths::{self, as_path};
use crate::project::Project;
use crate::store::{Change, Store};
use crate::workspace::Kept;
use crate::{Remark, checkout};

const SIDES: [&str; 2] = ["the host", "the sandbox"];

#[derive(Debug)]
pub struct Applied {
    /// How many of the project's files changed.
    pub files: usize,
    /// The files that keep a change which the sandbox has since undone.
    pub stale: Vec<Remark>,
}

impl Outcome {
    /// Returns the changes that `exclude` leaves. Fails unless they are safe to take.
    pub(crate) fn approved(&self, exclude: &Globs) -> Result<Vec<Change>> {
        let sandbox = self.sandbox();
        if self.kept.reviewed.as_ref().is_some_and(|reviewed| *reviewed != self.result) {
            return Err(error!(
                Refused,
                "the workspace has changed since you saw its diff; look again with `airlock workspace diff {sandbox}`, then apply"
            ));
        }
        let mut changes = self.store.changes(&self.kept.base, &self.result)?;
        changes.retain(|change| !exclude.covers(&change.path, false));

        // Names are compared as a file system that ignores case would.
        let added = changes.iter().filter(|change| change.new.is_some()).map(|change| &change.path[..]);
        let new: BTreeSet<_> = added
            .flat_map(|path| paths::parents(path).chain([path]))
            .map(<[u8]>::to_ascii_lowercase)
            .collect();
        let exists = |path: Vec<u8>| {
            new.contains(&path.to_ascii_lowercase())
                || self.dir().join(as_path(&path)).symlink_metadata().is_ok()
        };
        let folders: BTreeSet<_> = changes.iter().flat_map(|change| paths::parents(&change.path)).collect();
        let git_folders = folders
            .into_iter()
            .filter(|folder| paths::is_git_folder(|name| exists(paths::join(folder, name.as_bytes()))));
        let remarks: Vec<_> = git_folders
            .map(|folder| {
                Remark::new(
                    &paths::join(b".", folder),
                    "git would take this folder for a repository, and obey its config",
                )
            })
            .collect();
        if remarks.is_empty() { Ok(changes) } else { Err(self.refusal(&remarks)) }
    }

    fn refusal(&self, remarks: &[Remark]) -> Error {
        error!(
            Refused,
            "nothing was changed, because of these paths:{}\nLeave one out with --exclude GLOB, or take the work \
             with --branch NAME and merge that yourself",
            Remark::list(remarks)
        )
    }

    /// Returns the earlier applies' changes that the host has not undone. `host` is a commit of the project.
    pub(crate) fn already_applied(&self, store: &Store, host: &str) -> Result<Vec<Change>> {
        let Some(applied) = &self.kept.applied else { return Ok(Vec::new()) };
        let host = store.tree(host)?;
        let mut changes = store.changes(&self.kept.base, applied)?;
        changes.retain(|change| host.0.get(&change.path) != change.old.as_ref());
        Ok(changes)
    }

    pub fn apply(&self, exclude: &Globs) -> Result<Applied> {
        let changes = self.approved(exclude)?;
        let project = Project::open(self.dir())?;
        let store = Store::scratch(&[&self.store])?;

        // An ignored file takes part if it was sent, or is in the way of the result.
        let listed = project.list(&self.workspace.record.filters)?.files;
        let sent = store.tree(&self.kept.base)?;
        let files: BTreeSet<_> =
            listed.iter().chain(sent.0.keys()).chain(changes.iter().map(|change| &change.path)).collect();
        let mut import = Import::start(&store, None)?;
        let stats = project.import(files, &mut import)?;
        let ours = import.finish()?;

        // A file that was applied before is merged from that version, or further edits of its lines would conflict.
        // Only the files in the diff take part, so nothing is undone that the user could not see there.
        let in_diff: BTreeSet<_> = changes.iter().map(|change| &change.path).collect();
        let (again, dropped): (Vec<_>, Vec<_>) = self
            .already_applied(&store, &ours)?
            .into_iter()
            .partition(|change| in_diff.contains(&change.path));
        let base = commit(&store, &self.kept.base, &again)?;
        let theirs = commit(&store, &self.kept.base, &changes)?;
        let merged = match merge(&store, &base, &ours, &theirs, SIDES)? {
            Merge::Clean(tree) => store.changes(&ours, &tree)?,
            Merge::Conflicts(conflicts) => return Err(self.refusal(&conflicts)),
        };

        let known = store.tree(&base)?;
        let is_private = |change: &&Change| {
            change.old.is_some() && !listed.contains(&change.path) && !known.has_file(&change.path)
        };
        let private = merged.iter().filter(is_private);
        let mut obstacles: Vec<_> = private
            .map(|change| Remark::new(&change.path, "the host has a file there that was not sent"))
            .collect();
        obstacles.extend(checkout::obstacles(&project, &merged)?);
        if !obstacles.is_empty() {
            return Err(self.refusal(&obstacles));
        }
        checkout::write(&project, &store, &merged, &stats)?;
        let applied = commit(&self.store, self.kept.applied.as_ref().unwrap_or(&self.kept.base), &changes)?;
        self.workspace.remember(&Kept { applied: Some(applied), reviewed: None, ..self.kept.clone() })?;
        let dropped = dropped.iter().filter(|change| !exclude.covers(&change.path, false));
        let reason = "it was applied earlier, and the sandbox no longer has that change";
        Ok(Applied {
            files: merged.len(),
            stale: dropped.map(|change| Remark::new(&change.path, reason)).collect(),
        })
    }
}
