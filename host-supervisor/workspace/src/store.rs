//! A bare repository of our own, which holds bases and results. Only we have written its config.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use airlock_common::error::{Context, Result, unexpected};
use tempfile::TempDir;

use crate::git::{self, Git};

pub const FILE: u32 = 0o100644;
pub const EXECUTABLE: u32 = 0o100755;
pub const LINK: u32 = 0o120000;

/// A merge writes files to a scratch folder, and no link is to be made there. A diff takes some 40 bytes of memory
/// for a line, so a large file counts as binary.
const CONFIG: &str =
    "[core]\n\tbare = true\n\tcompression = 1\n\tsymlinks = false\n\tbigFileThreshold = 8m\n";
/// These outrank any `.gitattributes` in a tree, which could hide a change or a conflict.
const ATTRIBUTES: &str =
    "* -text !eol !diff !merge !filter !ident !working-tree-encoding !conflict-marker-size\n";

#[derive(Clone, Debug, PartialEq)]
pub struct Entry {
    pub mode: u32,
    pub blob: String,
}

impl Entry {
    /// Git writes zeros where there is no file.
    fn parse(mode: &str, blob: &str) -> Option<Self> {
        let mode = u32::from_str_radix(mode, 8).ok().filter(|&mode| mode != 0)?;
        Some(Self { mode, blob: blob.into() })
    }
}

#[derive(Default)]
pub struct Tree(pub BTreeMap<Vec<u8>, Entry>);

impl Tree {
    pub fn has_file(&self, path: &[u8]) -> bool {
        self.0.contains_key(path)
    }

    pub fn has_folder(&self, path: &[u8]) -> bool {
        let folder = [path, b"/"].concat();
        self.0.range(folder.clone()..).next().is_some_and(|(first, _)| first.starts_with(&folder))
    }
}

#[derive(Clone, Debug)]
pub struct Change {
    pub path: Vec<u8>,
    pub old: Option<Entry>,
    pub new: Option<Entry>,
}

pub struct Store {
    pub path: PathBuf,
    _scratch: Option<TempDir>,
}

/// Makes the least that git takes for a repository. It can read the objects in `borrowed`.
pub fn init(path: &Path, config: &str, borrowed: &[PathBuf]) -> std::io::Result<()> {
    for folder in ["objects/info", "objects/pack", "refs/heads", "info"] {
        fs::create_dir_all(path.join(folder))?;
    }
    fs::write(path.join("HEAD"), "ref: refs/heads/main\n")?;
    fs::write(path.join("config"), config)?;
    let lines: Vec<_> = borrowed.iter().map(|objects| objects.as_os_str().as_bytes()).collect();
    fs::write(path.join("objects/info/alternates"), lines.join(&b'\n'))
}

impl Store {
    pub fn open(path: PathBuf) -> Self {
        Self { path, _scratch: None }
    }

    pub fn create(path: PathBuf) -> Result<Self> {
        Self::create_borrowing(path, &[])
    }

    fn create_borrowing(path: PathBuf, others: &[&Self]) -> Result<Self> {
        let borrowed: Vec<_> = others.iter().map(|other| other.path.join("objects")).collect();
        init(&path, CONFIG, &borrowed)
            .and_then(|()| fs::write(path.join("info/attributes"), ATTRIBUTES))
            .context("making the workspace's store")?;
        Ok(Self::open(path))
    }

    /// Returns a store that also has the objects of the others, and is deleted when it is dropped.
    pub fn scratch(stores: &[&Self]) -> Result<Self> {
        let beside = stores.first().and_then(|first| first.path.parent()).ok_or_else(unexpected)?;
        let folder = TempDir::new_in(beside).context("making a scratch folder")?;
        let store = Self::create_borrowing(folder.path().join("store"), stores)?;
        Ok(Self { _scratch: Some(folder), ..store })
    }

    pub fn with_all_files_binary(&self) -> Result<Self> {
        let store = Self::scratch(&[self])?;
        fs::write(store.path.join("info/attributes"), "* binary\n").context("making a scratch store")?;
        Ok(store)
    }

    pub fn git(&self, words: &str) -> Git {
        Git::private(&self.path, words)
    }

    pub fn tree(&self, id: &str) -> Result<Tree> {
        let listing = self.git("ls-tree -r -z").arg(id).run()?;
        let entries = git::records(&listing).filter_map(|record| {
            let (fields, path) = git::fields(record);
            Some((path.into(), Entry::parse(fields.first()?, fields.get(2)?)?))
        });
        Ok(Tree(entries.collect()))
    }

    pub fn changes(&self, from: &str, to: &str) -> Result<Vec<Change>> {
        let listing = self.git("diff-tree -r -z --raw --no-renames").arg(from).arg(to).run()?;
        let records: Vec<_> = git::records(&listing).collect();
        let parse = |[fields, path]: &[&[u8]; 2]| {
            let fields = git::to_line(fields);
            let [old_mode, new_mode, old, new, _] =
                fields.trim_start_matches(':').split(' ').collect::<Vec<_>>()[..]
            else {
                return Err(unexpected());
            };
            Ok(Change {
                path: path.to_vec(),
                old: Entry::parse(old_mode, old),
                new: Entry::parse(new_mode, new),
            })
        };
        records.as_chunks().0.iter().map(parse).collect()
    }

    /// Returns the contents of each blob, in order.
    pub fn read<'a>(&self, entries: impl IntoIterator<Item = &'a Entry>) -> Result<Vec<Vec<u8>>> {
        let wanted: String = entries.into_iter().map(|entry| format!("{}\n", entry.blob)).collect();
        if wanted.is_empty() {
            return Ok(Vec::new());
        }
        let output = self.git("cat-file --batch=%(objectsize)").feed(wanted.as_bytes())?;
        let mut rest = &output[..];
        let mut next = || {
            let (header, after) = rest.split_at(rest.iter().position(|&byte| byte == b'\n')? + 1);
            let (contents, after) = after.split_at_checked(git::to_line(header).parse().ok()?)?;
            rest = after.get(1..)?;
            Some(contents.to_vec())
        };
        wanted.lines().map(|_| next().ok_or_else(unexpected)).collect()
    }
}
