//! Makes the `.git` that a guest gets: the objects, refs and index, and none of the host's hooks or config.

use std::fs;
use std::path::Path;

use airlock_common::error::{Context, Result};

use crate::git::{self, Git};
use crate::project::Checkout;
use crate::store;

/// The stash is left out, since it can hold untracked files.
const REFS: &str = "refs/heads refs/remotes refs/tags";

/// Writes a new git folder at `out`.
pub fn export(Checkout { repository, index, .. }: &Checkout, out: &Path) -> Result<()> {
    let writing = "copying the project's history";
    let (version, extensions) = match &*repository.object_format {
        "sha1" => (0, String::new()),
        format => (1, format!("[extensions]\n\tobjectformat = {format}\n")),
    };
    // Without a name, every commit in the guest would fail.
    let config = format!(
        "[core]\n\trepositoryformatversion = {version}\n\tfilemode = true\n\tbare = false\n{extensions}\
         [user]\n\tname = Airlock\n\temail = airlock@localhost\n"
    );
    store::init(out, &config, &[repository.common_dir.join("objects")]).context(writing)?;
    let project = |words: &str| Git::project(&repository.work_tree, words);
    // A clone without its old trees can give only the last commit.
    let filters = project("config --get-regexp partialclonefilter$").query()?.unwrap_or_default();
    let only_commit = repository.head.as_ref().filter(|_| filters.contains("tree:"));
    let mut listing = project(&format!("for-each-ref {REFS}")).arg("--format=%(objectname) %(refname)");
    let shallow = repository.common_dir.join("shallow");
    if let Some(commit) = only_commit {
        fs::write(out.join("shallow"), format!("{commit}\n")).context(writing)?;
        listing = listing.arg(format!("--points-at={commit}"));
    } else if shallow.exists() {
        fs::copy(shallow, out.join("shallow")).context(writing)?;
    }
    let refs = listing.run()?;
    let branch = project("symbolic-ref -q HEAD").query()?.map(|branch| format!("ref: {branch}"));
    let head = branch.or(repository.head.clone()).unwrap_or_default();

    // During a merge, a file in conflict has several entries. Ours stands for them.
    let mut entries = Vec::new();
    for (fields, path) in git::records(index).map(git::fields) {
        if let [mode, blob, "0" | "2"] = fields[..] {
            entries.extend([mode.as_bytes(), b" ", blob.as_bytes(), b"\t", path, b"\0"].concat());
        }
    }
    Git::private(out, "update-index -z --index-info").feed(&entries)?;
    let mut tips = vec![Git::private(out, "write-tree --missing-ok").line()?];
    tips.extend(repository.head.clone());
    tips.extend(
        String::from_utf8_lossy(&refs).lines().filter_map(|line| Some(line.split_once(' ')?.0.into())),
    );
    // A search for new deltas would take longer than sending the objects whole. A partial clone lacks some.
    Git::private(
        out,
        "pack-objects -q --revs --delta-base-offset --window=0 --missing=allow-any objects/pack/pack",
    )
    .feed((tips.join("\n") + "\n").as_bytes())?;
    Git::private(out, "prune-packed -q").run()?;

    fs::remove_file(out.join("objects/info/alternates"))
        .and_then(|()| fs::write(out.join("packed-refs"), refs))
        .and_then(|()| fs::write(out.join("HEAD"), head + "\n"))
        .context(writing)
}
