//! Turns a guest's report into changes that the host can safely take. Nothing here trusts the guest.

use std::collections::{BTreeMap, BTreeSet};

use airlock_common::error::{Error, Result, error, unexpected};
use airlock_common::units::{self, GIB, MIB};
use airlock_protocol::guest::workspace_work::Kind;
use airlock_protocol::guest::{Empty, WorkspaceEntry};
use rustix::fs::FileType;

use crate::Remark;
use crate::ignores::{IGNORE_FILE, Ignores};
use crate::paths;
use crate::project::git_mode;
use crate::store::{LINK, Tree};

const MAX_ENTRIES: usize = 500_000;
/// Git's import takes time by the square of a folder's entries.
const MAX_NEW_IN_FOLDER: usize = 20_000;
const MAX_PATH_BYTES: usize = 64 << 20;
const MAX_FILE_BYTES: u64 = 256 * MIB;
const MAX_TOTAL_BYTES: u64 = GIB;
/// Rules are compiled to automata, which take far more memory than their text.
const MAX_RULE_BYTES: u64 = MIB;
const MAX_RULE_FILES: usize = 5000;

pub type Entries<'a> = Box<dyn Iterator<Item = Result<WorkspaceEntry>> + 'a>;

/// Sends one request to a guest.
pub type Scanner<'a> = dyn Fn(Kind, Vec<Vec<u8>>) -> Result<Entries<'a>> + 'a;

/// A file's new mode and contents, or `None` if it is gone.
pub type Update<'a> = Option<(u32, &'a [u8])>;

/// Returns the name of the guest's index, which is empty if it has lost that, and the changes since.
pub fn scan<'a>(guest: &Scanner<'a>) -> Result<(String, Entries<'a>)> {
    let mut entries = guest(Kind::Scan(Empty {}), Vec::new())?;
    let first = entries.next().ok_or_else(unexpected)??;
    Ok((String::from_utf8_lossy(&first.data).into(), entries))
}

pub struct Selection<'a> {
    base: &'a Tree,
    ignores: Ignores,
    /// The files to read, with their sizes.
    files: BTreeMap<Vec<u8>, u64>,
    gone: BTreeSet<Vec<u8>>,
    left_out: Vec<Remark>,
    /// A new file was left out for its size.
    lacks_new_file: bool,
    entry_count: usize,
    path_bytes: usize,
    rule_files: usize,
    rule_bytes: u64,
}

fn too_many() -> Error {
    error!(
        Exhausted,
        "the workspace has over {MAX_ENTRIES} new or changed files, or over {MAX_NEW_IN_FOLDER} new ones in a \
         folder, or their paths are too long; in the sandbox, delete what is generated or add it to .gitignore"
    )
}

impl<'a> Selection<'a> {
    /// `ignores` has the base's rules. If the guest has no index, each file that it doesn't report is gone.
    pub fn new(base: &'a Tree, ignores: Ignores, has_index: bool) -> Self {
        let gone = if has_index { BTreeSet::new() } else { base.0.keys().cloned().collect() };
        let (files, left_out) = Default::default();
        Self {
            base,
            ignores,
            files,
            gone,
            left_out,
            lacks_new_file: false,
            entry_count: 0,
            path_bytes: 0,
            rule_files: 0,
            rule_bytes: 0,
        }
    }

    /// Passes each change to `apply`, deletions first. Returns the paths that were left out, with the reasons.
    pub fn run(
        mut self,
        guest: &Scanner<'_>,
        scanned: Entries<'_>,
        mut apply: impl FnMut(&[u8], Update<'_>),
    ) -> Result<Vec<Remark>> {
        let mut folders = self.take_level(guest, scanned, None)?;
        while !folders.is_empty() {
            let listed = guest(Kind::List(Empty {}), folders.iter().cloned().collect())?;
            folders = self.take_level(guest, listed, Some(&folders))?;
        }
        self.leave_out_largest();
        for path in &self.gone {
            match self.lacks_new_file {
                true => self
                    .left_out
                    .push(Remark::new(path, "it is gone, but may have moved to a file that is too large")),
                false => apply(path, None),
            }
        }
        read(guest, self.files.into_keys().collect(), MAX_TOTAL_BYTES, |path, update| match update {
            Some((LINK, target)) if let Err(reason) = paths::check_link(path, target) => {
                self.left_out.push(Remark::new(path, reason));
            }
            None if !self.base.has_file(path) => {}
            update => apply(path, update),
        })?;
        Ok(self.left_out)
    }

    /// Sorts the entries of one level, and returns the new folders that are worth listing.
    fn take_level(
        &mut self,
        guest: &Scanner<'_>,
        entries: Entries<'_>,
        asked: Option<&BTreeSet<Vec<u8>>>,
    ) -> Result<BTreeSet<Vec<u8>>> {
        let mut level = Vec::new();
        for entry in entries {
            let WorkspaceEntry { path, mode, size, .. } = entry?;
            self.entry_count += 1;
            self.path_bytes += path.len();
            if self.entry_count > MAX_ENTRIES || self.path_bytes > MAX_PATH_BYTES {
                return Err(too_many());
            }
            // Each level is deeper than the last, so the limit on a path's depth ends the listing.
            let folder = paths::split(&path).0;
            let is_expected = asked.map_or_else(
                || folder.is_empty() || self.base.has_folder(folder),
                |asked| asked.contains(folder),
            );
            match paths::check(&path) {
                Ok(()) if is_expected => level.push((path, mode, size)),
                Ok(()) => return Err(unexpected()),
                Err(reason) => self.leave_out(path, reason),
            }
        }
        self.update_rules(guest, &level)?;

        let mut folders = BTreeSet::new();
        let mut new_in_folder = BTreeMap::<Vec<u8>, usize>::new();
        for (path, mode, size) in level {
            let is_file = git_mode(mode).is_some();
            let is_dir = FileType::from_raw_mode(mode).is_dir();
            if !is_file && self.base.has_file(&path) {
                self.gone.insert(path.clone());
            }
            let was_sent = if is_dir { self.base.has_folder(&path) } else { self.base.has_file(&path) };
            if !is_file && !is_dir || !was_sent && !self.ignores.admits(&path, is_dir) {
                continue;
            }
            let count = new_in_folder.entry(paths::split(&path).0.into()).or_default();
            *count += usize::from(!was_sent);
            if *count > MAX_NEW_IN_FOLDER {
                return Err(too_many());
            } else if is_dir {
                folders.insert(path);
            } else {
                self.gone.remove(&path);
                self.files.insert(path, size);
            }
        }
        Ok(folders)
    }

    fn leave_out(&mut self, path: Vec<u8>, reason: &str) {
        self.gone.remove(&path);
        self.left_out.push(Remark::new(&path, reason));
    }

    /// A `.gitignore` counts even if it ignores itself, as a virtualenv's does.
    fn update_rules(&mut self, guest: &Scanner<'_>, level: &[(Vec<u8>, u32, u64)]) -> Result<()> {
        let room = MAX_RULE_BYTES - self.rule_bytes;
        let mut unclaimed = room;
        let mut wanted = Vec::new();
        for (path, _, size) in level.iter().filter(|(path, ..)| paths::split(path).1 == IGNORE_FILE) {
            if self.rule_files < MAX_RULE_FILES && *size <= unclaimed {
                self.rule_files += 1;
                unclaimed -= size;
                wanted.push(path.clone());
            }
        }
        read(guest, wanted, room, |path, update| {
            let text = update.filter(|&(mode, _)| mode != LINK).unwrap_or_default().1;
            self.rule_bytes += text.len() as u64;
            self.ignores.set_rules(paths::split(path).0, text);
        })
    }

    fn leave_out_largest(&mut self) {
        let mut by_size: Vec<_> = self.files.iter().map(|(path, &size)| (size, path.clone())).collect();
        by_size.sort();
        let mut total = 0u64;
        for (size, path) in by_size {
            total = total.saturating_add(size);
            let reason = match size > MAX_FILE_BYTES {
                true => format!("it is over {}", units::size(MAX_FILE_BYTES)),
                false if total > MAX_TOTAL_BYTES => {
                    format!("the changes are over {} in all", units::size(MAX_TOTAL_BYTES))
                }
                false => continue,
            };
            self.lacks_new_file |= !self.base.has_file(&path);
            self.files.remove(&path);
            self.leave_out(path, &reason);
        }
    }
}

/// The guest must answer with exactly the files that were asked for, in order, and in at most `room` bytes.
fn read(
    guest: &Scanner<'_>,
    paths: Vec<Vec<u8>>,
    mut room: u64,
    mut visit: impl FnMut(&[u8], Update<'_>),
) -> Result<()> {
    if paths.is_empty() {
        return Ok(());
    }
    let mut entries = guest(Kind::Read(Empty {}), paths.clone())?;
    let mut next = || entries.next().ok_or_else(unexpected)?;
    for wanted in paths {
        let WorkspaceEntry { path, mode, size, mut data } = next()?;
        if path != wanted {
            return Err(unexpected());
        }
        room = room.checked_sub(size).filter(|_| size <= MAX_FILE_BYTES).ok_or_else(|| {
            error!(Exhausted, "{} grew while it was being read; try again", Remark::new(&path, "").path)
        })?;
        while (data.len() as u64) < size {
            let more = next()?;
            if !more.path.is_empty() || more.data.is_empty() {
                return Err(unexpected());
            }
            data.extend(more.data);
        }
        if data.len() as u64 != size {
            return Err(unexpected());
        }
        visit(&path, git_mode(mode).map(|mode| (mode, &data[..])));
    }
    entries.next().map_or(Ok(()), |extra| extra.and(Err(unexpected())))
}
