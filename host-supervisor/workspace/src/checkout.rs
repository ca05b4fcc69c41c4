//! Writes changes into the project: all of them, or none.
//!
//! The new files are written to a staging folder first. Each old file is then moved into that folder, and only
//! there is it compared with what the merge read, so an edit at any moment is noticed and put back.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::Path;

use airlock_common::error::{Context, Result, error};
use airlock_common::text;
use rustix::fs::{AtFlags, CWD, FileType, Mode, Stat};
use rustix::io::Errno;

use crate::Remark;
use crate::paths::{self, as_path};
use crate::project::Project;
use crate::store::{Change, EXECUTABLE, LINK, Store};

/// Returns the changes that would destroy something which the merge did not see.
pub fn obstacles(project: &Project, changes: &[Change]) -> Result<Vec<Remark>> {
    let deleted: BTreeSet<&[u8]> = changes.iter().filter(|c| c.new.is_none()).map(|c| &c.path[..]).collect();
    let is_dir = |stat: Stat| FileType::from_raw_mode(stat.st_mode).is_dir();
    let obstacle = |path: &[u8]| {
        for parent in paths::parents(path).skip(1) {
            if project.stat(parent)?.is_some_and(|stat| !is_dir(stat)) && !deleted.contains(parent) {
                return Ok(Some(format!("{} is a file or a link on the host", text::line(parent))));
            }
        }
        let is_taken = match project.stat(path)? {
            Some(stat) if is_dir(stat) => !would_be_empty(project, path, &deleted)?,
            found => found.is_some(),
        };
        io::Result::Ok(is_taken.then(|| "the host has something there that was not sent".into()))
    };
    let mut found = Vec::new();
    for Change { path, .. } in changes.iter().filter(|change| change.old.is_none()) {
        found.extend(obstacle(path).context(text::line(path))?.map(|reason| Remark::new(path, reason)));
    }
    Ok(found)
}

fn would_be_empty(project: &Project, folder: &[u8], deleted: &BTreeSet<&[u8]>) -> io::Result<bool> {
    for entry in fs::read_dir(project.dir.join(as_path(folder)))? {
        let entry = entry?;
        let path = paths::join(folder, entry.file_name().as_bytes());
        let goes = if entry.file_type()?.is_dir() {
            would_be_empty(project, &path, deleted)?
        } else {
            deleted.contains(&path[..])
        };
        if !goes {
            return Ok(false);
        }
    }
    Ok(true)
}

/// `stats` has the state in which the merge found each old file.
pub fn write(
    project: &Project,
    store: &Store,
    changes: &[Change],
    stats: &BTreeMap<Vec<u8>, Stat>,
) -> Result<()> {
    if changes.is_empty() {
        return Ok(());
    }
    let staging = tempfile::Builder::new().prefix(".airlock-apply-").tempdir_in(&project.dir);
    let staging = staging.context(format_args!("writing to {}", project.dir.display()))?;
    let added: Vec<_> = changes.iter().filter_map(|change| Some((change, change.new.as_ref()?))).collect();
    let staged = |number: usize| staging.path().join(number.to_string());
    for (number, contents) in store.read(added.iter().map(|(_, new)| *new))?.into_iter().enumerate() {
        let (change, new) = added[number];
        let was_file = change.old.as_ref().is_some_and(|old| old.mode != LINK);
        let old_mode = stats.get(&change.path).filter(|_| was_file).map(|stat| stat.st_mode);
        stage(&staged(number), new.mode, old_mode, &contents)
            .context(format_args!("writing {}", text::line(&change.path)))?;
    }
    // An old file must not go before its replacement would survive a power cut.
    File::open(staging.path())
        .and_then(|folder| Ok(rustix::fs::syncfs(folder)?))
        .context("writing the new files")?;

    let mut journal = Journal { project, old: &staging.path().join("old"), steps: Vec::new() };
    let mut swap = || {
        for Change { path, .. } in changes.iter().filter(|change| change.old.is_some()) {
            journal.set_aside(path, stats.get(path)).context(text::line(path))?;
        }
        for (number, (Change { path, .. }, _)) in added.iter().enumerate() {
            journal.place(&staged(number), path).context(text::line(path))?;
        }
        Result::<()>::Ok(())
    };
    match swap().map_err(|failure| (failure, journal.undo())) {
        Ok(()) => {}
        Err((failure, Ok(()))) => return Err(failure.with_suffix("; nothing was changed")),
        Err((failure, Err(cause))) => {
            let old = staging.keep().join("old");
            return Err(error!(
                Other,
                "{failure}; undoing failed too ({cause}), and the old files are in {}",
                old.display()
            ));
        }
    }
    // As git does, this removes each folder that a deletion has emptied.
    for change in changes.iter().filter(|change| change.new.is_none()) {
        let _ = paths::parents(&change.path)
            .rev()
            .filter(|dir| !dir.is_empty())
            .try_for_each(|dir| unlink(project, dir, AtFlags::REMOVEDIR));
    }
    Ok(())
}

/// A file that was there keeps its permissions, apart from the one bit that git records.
fn stage(path: &Path, mode: u32, old_mode: Option<u32>, contents: &[u8]) -> io::Result<()> {
    if mode == LINK {
        return symlink(as_path(contents), path);
    }
    let is_executable = mode == EXECUTABLE;
    let mut file = File::options()
        .write(true)
        .create_new(true)
        .mode(if is_executable { 0o777 } else { 0o666 })
        .open(path)?;
    file.write_all(contents)?;
    let Some(old) = old_mode.map(|mode| mode & 0o777) else { return Ok(()) };
    let bits = match (old & 0o100 != 0, is_executable) {
        (false, true) => old | 0o100 | (old & 0o044) >> 2,
        (true, false) => old & 0o666,
        _ => old,
    };
    file.set_permissions(<Permissions as std::os::unix::fs::PermissionsExt>::from_mode(bits))
}

fn unlink(project: &Project, path: &[u8], flags: AtFlags) -> Result<(), Errno> {
    let (folder, name) = paths::split(path);
    rustix::fs::unlinkat(project.open_folder(folder)?, name, flags)
}

fn make_folder(project: &Project, path: &[u8]) -> Result<(), Errno> {
    let (folder, name) = paths::split(path);
    rustix::fs::mkdirat(project.open_folder(folder)?, name, Mode::from(0o777))
}

fn move_in(project: &Project, from: &Path, path: &[u8]) -> io::Result<()> {
    let (folder, name) = paths::split(path);
    if project.stat(path)?.is_some() {
        return Err(io::Error::other("it appeared on the host just now"));
    }
    Ok(rustix::fs::renameat(CWD, from, project.open_folder(folder)?, name)?)
}

enum Step {
    SetAside(Vec<u8>),
    Placed(Vec<u8>),
    MadeFolder(Vec<u8>),
    RemovedFolder(Vec<u8>),
}

struct Journal<'a> {
    project: &'a Project,
    /// Old files keep their paths under this folder, so that a user can find them after a crash.
    old: &'a Path,
    steps: Vec<Step>,
}

impl Journal<'_> {
    fn set_aside(&mut self, path: &[u8], expected: Option<&Stat>) -> io::Result<()> {
        let (folder, name) = paths::split(path);
        let aside = self.old.join(as_path(path));
        fs::create_dir_all(self.old.join(as_path(folder)))?;
        rustix::fs::renameat(self.project.open_folder(folder)?, name, CWD, &aside)?;
        self.steps.push(Step::SetAside(path.into()));
        let version =
            |stat: &Stat| (stat.st_ino, stat.st_mode, stat.st_size, stat.st_mtime, stat.st_mtime_nsec);
        if expected.map(version) != Some(version(&rustix::fs::lstat(aside)?)) {
            return Err(io::Error::other("it changed on the host just now"));
        }
        Ok(())
    }

    fn place(&mut self, staged: &Path, path: &[u8]) -> io::Result<()> {
        for folder in paths::parents(path).skip(1) {
            match make_folder(self.project, folder) {
                Ok(()) => self.steps.push(Step::MadeFolder(folder.into())),
                Err(Errno::EXIST) => {}
                Err(error) => return Err(error.into()),
            }
        }
        if self.project.open_folder(path).is_ok() {
            self.remove_empty_tree(path)?;
        }
        move_in(self.project, staged, path)?;
        self.steps.push(Step::Placed(path.into()));
        Ok(())
    }

    fn remove_empty_tree(&mut self, folder: &[u8]) -> io::Result<()> {
        for entry in fs::read_dir(self.project.dir.join(as_path(folder)))? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                self.remove_empty_tree(&paths::join(folder, entry.file_name().as_bytes()))?;
            }
        }
        unlink(self.project, folder, AtFlags::REMOVEDIR)?;
        self.steps.push(Step::RemovedFolder(folder.into()));
        Ok(())
    }

    fn undo(&mut self) -> io::Result<()> {
        self.steps.drain(..).rev().try_for_each(|step| match step {
            Step::SetAside(path) => move_in(self.project, &self.old.join(as_path(&path)), &path),
            Step::Placed(path) => Ok(unlink(self.project, &path, AtFlags::empty())?),
            Step::MadeFolder(path) => Ok(unlink(self.project, &path, AtFlags::REMOVEDIR)?),
            Step::RemovedFolder(path) => Ok(make_folder(self.project, &path)?),
        })
    }
}
