//! Git's own three-way merge, in a scratch store.

use std::collections::BTreeMap;
use std::fs;

use airlock_common::error::{Context, Result};
use tempfile::TempDir;

use crate::paths::as_path;
use crate::store::Store;
use crate::{Remark, git};

pub enum Merge {
    /// The merged tree's id.
    Clean(String),
    Conflicts(Vec<Remark>),
}

/// `sides` names `ours` and `theirs` for the user.
pub fn merge(store: &Store, base: &str, ours: &str, theirs: &str, sides: [&str; 2]) -> Result<Merge> {
    // `merge-tree` needs no folder, but only from git 2.38. This writes just the files that the merge changes.
    let folder = TempDir::new_in(&store.path).context("making a scratch folder")?;
    let work_tree = folder.path().join("tree");
    fs::create_dir(&work_tree).context("making a scratch folder")?;
    let git = |words: &str| {
        store.git(words).work_tree(&work_tree).env("GIT_INDEX_FILE", folder.path().join("index"))
    };
    git("read-tree").arg(ours).run()?;
    let mut merging = git(&format!("merge-recursive --histogram {base} -- {ours} {theirs}"));
    let merged = merging.attempt(&[])?;
    if merged.status.success() {
        return git("write-tree").line().map(Merge::Clean);
    }

    let unmerged = git("ls-files -u -z").run()?;
    let mut stages: BTreeMap<&[u8], String> = BTreeMap::new();
    for (fields, path) in git::records(&unmerged).map(git::fields) {
        stages.entry(path).or_default().extend(fields.last().copied());
    }
    if merged.status.code() != Some(1) {
        return Err(merging.failure(&merged));
    } else if stages.is_empty() {
        return Ok(Merge::Conflicts(vec![Remark::new(
            b".",
            "the two sides moved a folder's files to different places",
        )]));
    }
    let [here, there] = sides;
    let describe = |(path, stages): (&[u8], String)| {
        let marked = fs::read(work_tree.join(as_path(path))).unwrap_or_default();
        let line = marked.split(|&byte| byte == b'\n').position(|line| line.starts_with(b"<<<<<<< "));
        let reason = match (&*stages, line) {
            ("123", Some(line)) => format!("both changed it, near line {}", line + 1),
            ("123", None) => "both changed it".into(),
            ("23", _) => "both have a new file here, and the two differ".into(),
            ("12", _) => format!("{there} deleted it, and {here} changed it"),
            ("13", _) => format!("{here} deleted it, and {there} changed it"),
            _ => "one side moved it, or has a folder in its place".into(),
        };
        Remark::new(path, reason)
    };
    Ok(Merge::Conflicts(stages.into_iter().map(describe).collect()))
}
