//! Checks `apply` against `git merge` itself. A folder stands in for the guest.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::checkout;
use crate::collect::Outcome;
use crate::ignores::{Filters, Globs};
use crate::import::Import;
use crate::project::Project;
use crate::store::{Change, Store};
use crate::workspace::{Record, Workspaces};

const FILES: [&str; 4] = ["a", "b", "d/x", "d/y"];
/// Some of these are a folder on one side and a file on the other.
const PATHS: [&str; 12] = ["a", "a", "a", "b", "b", "d/x", "d/x", "d/y", "d/z", "d", "new", "b/in"];

#[derive(Clone, Debug)]
enum Edit {
    Replace(usize),
    Insert(usize),
    Delete,
    MakeExecutable,
    Link,
    Binary,
    MoveTo(&'static str),
}

fn edits() -> impl Strategy<Value = Vec<(&'static str, Edit)>> {
    let path = || prop::sample::select(&PATHS[..]);
    let edit = prop_oneof![
        6 => (0..20usize).prop_map(Edit::Replace),
        3 => (0..20usize).prop_map(Edit::Insert),
        1 => Just(Edit::Delete),
        2 => Just(Edit::MakeExecutable),
        1 => Just(Edit::Link),
        1 => Just(Edit::Binary),
        1 => path().prop_map(Edit::MoveTo),
    ];
    prop::collection::vec((path(), edit), 1..5)
}

/// Removes whatever is in the way of a file.
fn clear(dir: &Path, path: &str) -> PathBuf {
    let path = dir.join(path);
    let _ = fs::remove_file(path.parent().unwrap());
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    let _ = fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path));
    path
}

fn make_tree(dir: &Path, side: &str, edits: &[(&str, Edit)]) {
    for file in FILES {
        fs::write(clear(dir, file), (0..20).map(|line| format!("{file} line {line}\n")).collect::<String>())
            .unwrap();
    }
    for (name, edit) in edits {
        let old = fs::read_to_string(dir.join(name)).ok();
        let mut lines: Vec<String> =
            old.iter().flat_map(|text| text.lines()).map(|line| format!("{line}\n")).collect();
        match edit {
            Edit::Replace(at) | Edit::Insert(at) => {
                let at = (*at).min(lines.len());
                let end = (at + usize::from(matches!(edit, Edit::Replace(_)))).min(lines.len());
                lines.splice(at..end, [format!("{side} wrote {at}\n")]);
                fs::write(if old.is_some() { dir.join(name) } else { clear(dir, name) }, lines.concat())
                    .unwrap();
            }
            Edit::Delete => drop(clear(dir, name)),
            Edit::MakeExecutable if old.is_some() => {
                fs::set_permissions(dir.join(name), Permissions::from_mode(0o755)).unwrap()
            }
            Edit::Link => symlink(side, clear(dir, name)).unwrap(),
            Edit::Binary => fs::write(clear(dir, name), [b"\0\xff", side.as_bytes()].concat()).unwrap(),
            Edit::MoveTo(to) if old.is_some() => {
                clear(dir, name);
                fs::write(clear(dir, to), lines.concat()).unwrap();
            }
            Edit::MakeExecutable | Edit::MoveTo(_) => {}
        }
    }
}

/// Returns each file's kind and contents.
fn contents(dir: &Path) -> BTreeMap<PathBuf, (char, Vec<u8>)> {
    let mut all = BTreeMap::new();
    for entry in fs::read_dir(dir).unwrap().map(Result::unwrap).filter(|entry| entry.file_name() != ".git") {
        let (name, metadata) = (PathBuf::from(entry.file_name()), entry.metadata().unwrap());
        if metadata.is_dir() {
            all.extend(contents(&entry.path()).into_iter().map(|(path, file)| (name.join(path), file)));
        } else if let Ok(target) = fs::read_link(entry.path()) {
            all.insert(name, ('l', target.into_os_string().into_encoded_bytes()));
        } else {
            let kind = if metadata.permissions().mode() & 0o100 == 0 { '-' } else { 'x' };
            all.insert(name, (kind, fs::read(entry.path()).unwrap()));
        }
    }
    all
}

fn commit(store: &Store, dir: &Path) -> String {
    let project = Project::open(dir).unwrap();
    let mut import = Import::start(store, None).unwrap();
    project.import(&project.list(&Filters::default()).unwrap().files, &mut import).unwrap();
    import.finish().unwrap()
}

/// `root` has the folders `base`, `host` and `guest`.
fn outcome(root: &Path) -> Outcome {
    let record = Record { dir: root.join("host"), ..Record::default() };
    let workspace = Workspaces { home: root.join("home") }.create(record).unwrap();
    let store = Store::open(workspace.store.path.clone());
    let kept = workspace.recall("id", "", &commit(&store, &root.join("base")));
    let result = commit(&store, &root.join("guest"));
    Outcome { workspace, store, kept, result, left_out: Vec::new(), has_index: true }
}

fn shell(root: &Path, script: &str) -> bool {
    let mut command = Command::new("sh");
    command.current_dir(root).env("GIT_CONFIG_GLOBAL", "/dev/null").args(["-ec", script]);
    command.output().unwrap().status.success()
}

/// Merges with git's porcelain, in the folder `oracle`, and says whether that was clean.
fn git_merges(root: &Path) -> bool {
    let script = r#"git init -q --template= oracle; cd oracle; export GIT_DIR=$PWD/.git
        printf '[user]\nname=a\nemail=a@example.com\n[gc]\nauto=0\n[maintenance]\nauto=false\n' >>.git/config
        commit() { (cd ../$1; rm -f $GIT_DIR/index; git add -A; git commit-tree -m $1 $2 $(git write-tree)); }
        base=$(commit base); commit guest "-p $base" >../theirs; ours=$(commit host "-p $base")
        rm -f .git/index; git reset -q --hard $ours"#;
    assert!(shell(root, script));
    shell(root, "cd oracle; git merge -q --no-edit $(cat ../theirs)")
}

fn nothing() -> Globs {
    Globs::new([""; 0]).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        cases: std::env::var("PROPTEST_CASES").map_or(48, |cases| cases.parse().unwrap()),
        ..Default::default()
    })]

    #[test]
    fn apply_agrees_with_git_and_loses_nothing(host in edits(), guest in edits()) {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        for (side, edits) in [("base", &[][..]), ("host", &host), ("guest", &guest)] {
            make_tree(&root.join(side), side, edits);
        }
        let [before, theirs] = ["host", "guest"].map(|side| contents(&root.join(side)));
        let is_clean = git_merges(root);
        let applied = outcome(root).apply(&nothing());
        let after = contents(&root.join("host"));
        prop_assert_eq!(applied.is_ok(), is_clean, "{:?}", applied);
        prop_assert_eq!(&after, &if is_clean { contents(&root.join("oracle")) } else { before.clone() });
        let lines = |tree: &BTreeMap<_, (char, Vec<u8>)>| -> Vec<String> {
            tree.values().flat_map(|(_, bytes)| String::from_utf8_lossy(bytes).lines().map(String::from).collect::<Vec<_>>()).collect()
        };
        let written = lines(&before).into_iter().chain(lines(&theirs).into_iter().filter(|_| is_clean));
        for line in written.filter(|line| !line.contains(" line ")) {
            prop_assert!(lines(&after).contains(&line), "{line:?} was lost");
        }
    }
}

/// Runs the scripts in copies of one tree, and returns why `apply` refused. It must have changed nothing.
fn refusal(host: &str, guest: &str) -> String {
    let root = tempfile::tempdir().unwrap();
    let root = root.path();
    let script = format!(
        "mkdir -p outside base/d; echo 1 >base/d/f; echo '*.local' >base/.gitignore; cp -a base host; cp -a base guest
         (cd host; {host}); (cd guest; {guest})"
    );
    assert!(shell(root, &script));
    let mut outcome = outcome(root);
    // A guest's report can have what a walk of the host would hold back.
    let mut import = Import::start(&outcome.store, None).unwrap();
    let files: Vec<_> = contents(&root.join("guest"))
        .into_keys()
        .map(|path| path.into_os_string().into_encoded_bytes())
        .collect();
    Project::open(&root.join("guest")).unwrap().import(&files, &mut import).unwrap();
    outcome.result = import.finish().unwrap();
    let before = contents(&root.join("host"));
    let error = outcome.apply(&nothing()).unwrap_err().to_string();
    assert_eq!(contents(&root.join("host")), before);
    assert!(contents(&root.join("outside")).is_empty());
    error
}

#[test]
fn a_hostile_tree_changes_nothing() {
    let cases = [
        ("echo key >.env", "echo x >.env", "both have a new file"),
        (": >empty.local", "echo x >empty.local", "that was not sent"),
        (
            "ln -s ../outside out.local",
            "mkdir out.local; echo x >out.local/f",
            "is a file or a link on the host",
        ),
        ("rm -r d; ln -s ../outside d", "echo x >d/new", "nothing was changed"),
        ("echo mine >d/a.local", "rm -r d; echo x >d", "that was not sent"),
        (
            "git init -q --bare .bare",
            "mkdir -p .bare/hooks; echo x >.bare/hooks/pre-commit",
            "for a repository",
        ),
        (":", "mkdir -p d/objects d/refs; touch d/HEAD d/objects/a d/refs/a d/config", "for a repository"),
        ("echo 2 >d/f", "echo '* merge=union' >.gitattributes; echo 3 >d/f", "both changed it, near line 1"),
    ];
    for (host, guest, reason) in cases {
        let error = refusal(host, guest);
        assert!(error.contains(reason), "{guest}: {error}");
    }
}

#[test]
fn an_edit_during_the_write_undoes_all_of_it() {
    let root = tempfile::tempdir().unwrap();
    let root = root.path();
    for (side, edits) in
        [("base", vec![]), ("host", vec![]), ("guest", FILES.map(|file| (file, Edit::Binary)).into())]
    {
        make_tree(&root.join(side), side, &edits);
    }
    let outcome = outcome(root);
    let project = Project::open(&root.join("host")).unwrap();
    let changes: Vec<Change> = outcome.store.changes(&outcome.kept.base, &outcome.result).unwrap();
    let stats = changes
        .iter()
        .map(|change| (change.path.clone(), project.stat(&change.path).unwrap().unwrap()))
        .collect();
    fs::write(root.join("host/d/y"), "typed just now").unwrap();
    let before = contents(&root.join("host"));
    let error = checkout::write(&project, &outcome.store, &changes, &stats).unwrap_err();
    assert_eq!(error.to_string(), "d/y: it changed on the host just now; nothing was changed");
    assert_eq!(contents(&root.join("host")), before);
}
