//! Merges the project's newer changes into a sandbox, and makes them its new base.

use std::collections::BTreeSet;

use airlock_common::error::{Context, Result, error};
use airlock_common::{text, units};
use airlock_protocol::guest::workspace_path::State;
use tar::{Builder, Header};

use crate::Remark;
use crate::git::Git;
use crate::guest::Guest;
use crate::ignores::Globs;
use crate::import::{Import, commit};
use crate::merge::{Merge, merge};
use crate::paths::as_path;
use crate::project::Project;
use crate::send::append_link;
use crate::store::{Change, LINK, Store};
use crate::workspace::{Workspace, Workspaces};

pub struct Synced {
    /// How many of the guest's files changed.
    pub files: usize,
    pub notes: Vec<String>,
}

impl Workspaces {
    pub fn sync(&self, guest: &Guest) -> Result<Synced> {
        let outcome = self.look(guest)?;
        let (workspace, store) = (&outcome.workspace, &outcome.store);
        let (dir, old_base) = (&workspace.record.guest_dir, &outcome.kept.base);
        let project = Project::open(&workspace.record.dir)?;
        let listing = project.list(&workspace.record.filters)?;
        let mut import = Import::start(&workspace.store, None)?;
        project.import(&listing.files, &mut import)?;
        let base = import.finish()?;

        let refusal = |remarks: &[Remark]| {
            error!(
                Refused,
                "nothing was changed, because of these paths:{}\nMake the two sides agree there first",
                Remark::list(remarks)
            )
        };
        let common = commit(store, old_base, &outcome.already_applied(store, &base)?)?;
        let changes = match merge(store, &common, &outcome.result, &base, ["the sandbox", "the host"])? {
            Merge::Clean(tree) => store.changes(&outcome.result, &tree)?,
            Merge::Conflicts(conflicts) => return Err(refusal(&conflicts)),
        };
        let written: BTreeSet<_> = changes.iter().map(|change| text::line(&change.path)).collect();
        let unread: Vec<_> =
            outcome.left_out.iter().filter(|file| written.contains(&file.path)).cloned().collect();
        if !unread.is_empty() {
            return Err(refusal(&unread));
        }

        // The index keeps its old name until the end, so a sync that is cut short can be run again.
        let deleted = changes
            .iter()
            .filter(|change| change.new.is_none())
            .map(|change| (change.path.clone(), State::Deleted));
        guest.update_index(dir, if outcome.has_index { old_base } else { "" }, deleted.collect())?;
        send_files(guest, workspace, store, &changes)?;

        let tree = store.tree(&base)?;
        let is_clean =
            |change: &&Change| change.new.is_some() && change.new.as_ref() == tree.0.get(&change.path);
        let clean: BTreeSet<_> = changes.iter().filter(is_clean).map(|change| &change.path).collect();
        let others = [store.changes(old_base, &base)?, store.changes(old_base, &outcome.result)?].concat();
        let mut touched: BTreeSet<_> = changes.iter().chain(&others).map(|change| &change.path).collect();
        if !outcome.has_index {
            touched.extend(tree.0.keys());
        }
        let state = |path: &Vec<u8>| match (tree.has_file(path), clean.contains(path)) {
            (false, _) => State::Untracked,
            (true, true) => State::Clean,
            (true, false) => State::Modified,
        };
        let old_head = workspace.head_of(old_base)?;
        let head = project.repository()?.and_then(|repository| repository.head);
        workspace.add_base(&base, head.as_deref())?;
        guest.update_index(
            dir,
            &base,
            touched.into_iter().map(|path| (path.clone(), state(path))).collect(),
        )?;

        let mut notes = Vec::new();
        if !listing.held_back.is_empty() {
            notes.push(format!("held back from the workspace:{}", Remark::list(&listing.held_back)));
        }
        let has_history = listing.checkouts.iter().any(|checkout| checkout.folder.is_empty())
            && !Globs::new(&workspace.record.filters.exclude)?.covers(b".git", true);
        if let Some(head) = head.filter(|head| has_history && Some(head) != old_head.as_ref())
            && !send_commits(guest, workspace, old_head.as_deref(), &head).unwrap_or(false)
        {
            notes.push("the files are in, but the sandbox's git did not take the new commits".into());
        }
        Ok(Synced { files: changes.len(), notes })
    }
}

fn send_files(guest: &Guest, workspace: &Workspace, store: &Store, changes: &[Change]) -> Result<()> {
    let written: Vec<_> =
        changes.iter().filter_map(|change| Some((&change.path, change.new.as_ref()?))).collect();
    let contents = store.read(written.iter().map(|(_, new)| *new))?;
    guest.unpack(&workspace.record.guest_dir, |out| {
        let mut archive = Builder::new(out);
        let sent = written.iter().zip(contents).try_for_each(|((path, new), contents)| {
            let mut header = Header::new_gnu();
            header.set_mode(new.mode & 0o777);
            header.set_mtime(units::now_ms() / 1000);
            header.set_size(contents.len() as u64);
            match new.mode {
                LINK => append_link(&mut archive, header, path, &contents),
                _ => archive.append_data(&mut header, as_path(path), &contents[..]),
            }
        });
        sent.and_then(|()| archive.finish()).context("sending the files")
    })
}

/// The commits arrive as the branch `host/latest`. The guest's own branch follows only if it has not moved.
fn send_commits(guest: &Guest, workspace: &Workspace, old: Option<&str>, new: &str) -> Result<bool> {
    let revisions = old.map_or(format!("{new}\n"), |old| format!("{new}\n^{old}\n"));
    let pack =
        Git::project(&workspace.record.dir, "pack-objects -q --revs --stdout").feed(revisions.as_bytes())?;
    let script = format!(
        "test -d .git && git index-pack --stdin && git update-ref refs/remotes/host/latest {new} && \
         if [ \"$(git rev-parse -q --verify HEAD)\" = '{}' ]; then git reset -q {new}; fi",
        old.unwrap_or_default()
    );
    guest.run(&workspace.record.guest_dir, &script, pack)
}
