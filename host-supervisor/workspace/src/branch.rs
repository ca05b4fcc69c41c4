//! Commits a result to a new branch of the user's repository, and leaves the tree and the index alone.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;

use airlock_common::error::{Context, Result, error};
use tempfile::TempDir;

use crate::Remark;
use crate::collect::Outcome;
use crate::git::{self, Git};
use crate::ignores::Globs;
use crate::paths::{self, as_path};
use crate::project::{Project, SUBMODULE};
use crate::store::{Change, LINK};
use crate::workspace::Kept;

impl Outcome {
    /// The commit has the sandbox's version of each changed file, on top of the commit that was checked out when
    /// they were sent. Returns its id.
    pub fn commit_to_branch(&self, name: &str, exclude: &Globs) -> Result<String> {
        let dir = self.dir();
        let repository = Project::open(dir)?.repository()?.ok_or_else(|| {
            error!(
                Refused,
                "{} is not in a git repository, so it has no branches; leave out --branch",
                dir.display()
            )
        })?;
        let git = |words: &str| Git::project(&repository.work_tree, words);
        let reference = format!("refs/heads/{name}");
        if name.starts_with('-')
            || name == "HEAD"
            || git("check-ref-format").arg(&reference).query()?.is_none()
        {
            return Err(error!(Invalid, "{name:?} can't be a branch's name; give one such as fix-tests"));
        }
        if git("rev-parse -q --verify").arg(&reference).query()?.is_some() {
            return Err(error!(AlreadyExists, "the branch {name} exists; give another name"));
        }
        if git("symbolic-ref -q HEAD").query()?.as_ref() == Some(&reference) {
            return Err(error!(Refused, "{name} is checked out; give another name"));
        }
        let changes = self.approved(exclude)?;
        if changes.is_empty() {
            return Err(error!(Refused, "the sandbox has changed nothing, so no branch was made"));
        }
        let parent = self.workspace.head_of(&self.kept.base)?;
        let prefix = dir.strip_prefix(&repository.work_tree).unwrap_or(dir).as_os_str().as_bytes();
        let scratch = TempDir::new_in(&self.workspace.folder).context("making a scratch folder")?;
        let indexed = |words: &str| git(words).env("GIT_INDEX_FILE", scratch.path().join("index"));
        indexed("-c index.sparse=false read-tree").arg(parent.as_deref().unwrap_or("--empty")).run()?;
        self.check_committable(&changes, prefix, &indexed("ls-files -s -z").run()?)?;

        let no_object = "0".repeat(if repository.object_format == "sha1" { 40 } else { 64 });
        let mut entries = Vec::new();
        let mut add = |mode: u32, blob: &str, path: &[u8]| {
            entries.extend([format!("{mode:o} {blob}\t").as_bytes(), path, b"\0"].concat())
        };
        for change in changes.iter().filter(|change| change.new.is_none()) {
            add(0, &no_object, &paths::join(prefix, &change.path));
        }
        let written: Vec<_> =
            changes.iter().filter_map(|change| Some((&change.path, change.new.as_ref()?))).collect();
        for ((path, new), contents) in
            written.iter().zip(self.store.read(written.iter().map(|(_, new)| *new))?)
        {
            let path = paths::join(prefix, path);
            // The user's own filters apply, such as LFS's, as they would to `git add`.
            let hash = git("hash-object -w --stdin");
            let hash =
                if new.mode == LINK { hash } else { hash.arg(as_path(&[b"--path=", &path[..]].concat())) };
            add(new.mode, &git::to_line(&hash.feed(&contents)?), &path);
        }
        indexed("update-index -z --index-info").feed(&entries)?;

        let tree = indexed("write-tree --missing-ok").line()?;
        let mut commit =
            git("commit-tree -m").arg(format!("Changes from sandbox {}", self.sandbox())).arg(tree);
        if let Some(parent) = parent {
            commit = commit.arg("-p").arg(parent);
        }
        if git("var GIT_COMMITTER_IDENT").query()?.is_none() {
            commit = commit
                .env("GIT_AUTHOR_NAME", "Airlock")
                .env("GIT_COMMITTER_NAME", "Airlock")
                .env("EMAIL", "airlock@localhost");
        }
        let commit = commit.line()?;
        git("update-ref").arg(&reference).arg(&commit).arg("").run()?;
        self.workspace.remember(&Kept { reviewed: None, ..self.kept.clone() })?;
        Ok(commit)
    }

    /// `tracked` is the parent commit, as `ls-files -s -z` gives it.
    fn check_committable(&self, changes: &[Change], prefix: &[u8], tracked: &[u8]) -> Result<()> {
        let include = Globs::new(&self.workspace.record.filters.include)?;
        let entries: BTreeMap<_, _> =
            git::records(tracked).map(git::fields).map(|(fields, path)| (path, fields)).collect();
        let entry = |path: &[u8]| entries.get(&paths::join(prefix, path)[..]);
        let is_submodule = |path: &[u8]| {
            entry(path).is_some_and(|fields| fields.first() == Some(&SUBMODULE))
                || self.dir().join(as_path(path)).join(".git").exists()
        };
        let remark = |Change { path, old, .. }: &Change| {
            if paths::parents(path).skip(1).chain([&path[..]]).any(is_submodule) {
                return Some(Remark::new(path, "it belongs to a submodule"));
            }
            (old.is_some() && include.covers(path, false) && entry(path).is_none())
                .then(|| Remark::new(path, "it was sent only by --include, and may hold credentials"))
        };
        let remarks: Vec<_> = changes.iter().filter_map(remark).collect();
        if remarks.is_empty() {
            return Ok(());
        }
        Err(error!(
            Refused,
            "no branch was made, because of these paths:{}\nLeave one out with --exclude GLOB, or apply without --branch",
            Remark::list(&remarks)
        ))
    }
}
