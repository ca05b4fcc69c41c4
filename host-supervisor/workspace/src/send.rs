//! Sends a project into a new sandbox.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use airlock_common::error::{Context, Result, error, unexpected};
use airlock_common::text;
use airlock_protocol::guest::workspace_path::State;
use airlock_protocol::host::CreateRequest;
use tar::{Builder, EntryType, Header};
use tempfile::TempDir;

use crate::guest::Guest;
use crate::ignores::{Filters, Globs};
use crate::import::Import;
use crate::paths::{self, as_path};
use crate::project::{Contents, Listing, Project};
use crate::workspace::{LABEL, Record, Workspace, Workspaces};
use crate::{Remark, autorun, history};

/// This many take long enough that the user should hear why.
const MANY_FILES: usize = 2000;

#[derive(Clone)]
pub struct Request {
    pub dir: PathBuf,
    pub guest_dir: PathBuf,
    pub exclude: Vec<String>,
    pub include: Vec<String>,
}

/// A workspace that waits for its sandbox. Unless it is sent, dropping it removes it.
pub struct Prepared {
    workspace: Workspace,
    project: Project,
    listing: Listing,
    head: Option<String>,
    is_part_of_repository: bool,
    is_sent: bool,
}

/// Returns a pattern that matches one path and no other.
pub fn exact_pattern(path: &Path) -> String {
    let escaped = path.to_string_lossy().chars().fold(String::new(), |mut pattern, c| {
        pattern.extend(c.is_ascii_punctuation().then_some('\\').filter(|_| c != '/'));
        pattern.push(c);
        pattern
    });
    format!("/{escaped}")
}

impl Workspaces {
    /// Lists the project's files, so that a mistake shows before any sandbox is made.
    pub(crate) fn prepare(&self, request: Request) -> Result<Prepared> {
        let Request { dir, guest_dir, mut exclude, include } = request;
        let dir = dir.canonicalize().context(format_args!("the workspace {}", dir.display()))?;
        let project = Project::open(&dir)?;
        if paths::is_git_folder(|name| dir.join(name).exists()) {
            return Err(error!(
                Invalid,
                "{} is a git folder; give the folder that has the files",
                dir.display()
            ));
        }
        // The home has the secrets' key, and a config that names programs to run.
        let home = self.home.canonicalize().unwrap_or_else(|_| self.home.clone());
        if dir.starts_with(&home) {
            return Err(error!(Invalid, "{} is part of AIRLOCK_HOME; give another folder", dir.display()));
        }
        exclude.extend(home.strip_prefix(&dir).map(exact_pattern));
        let repository = project.repository()?;
        let filters = Filters { exclude, include, outer: project.outer_rules(repository.as_ref())? };
        let mut listing = project.list(&filters)?;
        let hooks = repository.iter().flat_map(|repository| autorun::hook_paths(repository, &dir));
        let hooks = hooks.map(|path| exact_pattern(&path)).collect();
        let exclude = Globs::new(&filters.exclude)?;
        listing.checkouts.retain(|checkout| !exclude.covers(&paths::join(&checkout.folder, b".git"), true));
        let is_part_of_repository = repository.as_ref().is_some_and(|repository| repository.work_tree != dir);
        let workspace = self.create(Record { dir, guest_dir, filters, hooks, first_base: String::new() })?;
        let head = repository.and_then(|repository| repository.head);
        Ok(Prepared { workspace, project, listing, head, is_part_of_repository, is_sent: false })
    }
}

impl Prepared {
    /// Ties a new sandbox to this workspace.
    pub fn configure(&self, request: &mut CreateRequest) {
        request.labels.insert(LABEL.into(), self.workspace.id.clone());
        request.workdir = self.workspace.record.guest_dir.to_string_lossy().into();
    }

    /// Returns what the user should know before the files are sent.
    pub fn notes(&self) -> Vec<String> {
        let held_back = &self.listing.held_back;
        let mut notes = Vec::new();
        if !held_back.is_empty() {
            notes.push(format!(
                "held back from the workspace (--include GLOB sends a file):{}",
                Remark::list(held_back)
            ));
        }
        if self.is_part_of_repository {
            notes.push("the workspace is only a part of its repository, so it gets no history".into());
        }
        if self.listing.files.len() >= MANY_FILES {
            notes.push(format!("sending {} files", self.listing.files.len()));
        }
        notes
    }

    pub fn send(mut self, guest: &Guest) -> Result<()> {
        let Self { workspace, listing, .. } = &self;
        let staging = TempDir::new_in(&workspace.folder).context("making a scratch folder")?;
        let git_folder = |number: usize| staging.path().join(number.to_string());
        let mut sent = Vec::new();
        std::thread::scope(|scope| {
            let mut base = None;
            let histories = scope.spawn(|| {
                let mut all = listing.checkouts.iter().enumerate();
                all.try_for_each(|(number, checkout)| history::export(checkout, &git_folder(number)))
            });
            guest.unpack(&workspace.record.guest_dir, |out| {
                let mut archive = Builder::new(out);
                let mut import = Import::start(&workspace.store, None)?;
                for path in &listing.files {
                    if self
                        .add_file(path, &mut archive, &mut import)
                        .context(format_args!("sending {}", text::line(path)))?
                    {
                        sent.push((path.clone(), State::Clean));
                    }
                }
                base = Some(scope.spawn(|| import.finish()));
                histories.join().map_err(|_| unexpected())??;
                let mut add_folders = || {
                    // Git takes a submodule with no folder for a deleted one.
                    for folder in &listing.submodules {
                        archive.append_dir(as_path(folder), self.project.dir.join(as_path(folder)))?;
                    }
                    for (number, checkout) in listing.checkouts.iter().enumerate() {
                        archive.append_dir_all(as_path(&checkout.folder).join(".git"), git_folder(number))?;
                    }
                    archive.finish()
                };
                add_folders().context("sending the history")
            })?;
            let commit = base.ok_or_else(unexpected)?.join().map_err(|_| unexpected())??;
            guest.update_index(&workspace.record.guest_dir, &commit, sent)?;
            Ok(commit)
        })
        .and_then(|base| {
            self.workspace.add_base(&base, self.head.as_deref())?;
            self.workspace.record.first_base = base;
            self.workspace.save()?;
            self.is_sent = true;
            Ok(())
        })
    }

    /// The store gets the very bytes that the guest does. Returns false if there is no such file.
    fn add_file(
        &self,
        path: &[u8],
        archive: &mut Builder<impl Write>,
        import: &mut Import,
    ) -> io::Result<bool> {
        let Some(mut source) = self.project.source(path)? else { return Ok(false) };
        let mut header = Header::new_gnu();
        header.set_mode(source.stat.st_mode & 0o777);
        header.set_mtime(source.stat.st_mtime.max(0) as u64);
        if let Contents::Link(target) = &source.contents {
            append_link(archive, header, path, target)?;
            io::copy(&mut source.importing(path, import), &mut io::sink())?;
        } else {
            header.set_size(source.stat.st_size as u64);
            archive.append_data(&mut header, as_path(path), source.importing(path, import))?;
        }
        Ok(true)
    }
}

pub fn append_link(
    archive: &mut Builder<impl Write>,
    mut header: Header,
    path: &[u8],
    target: &[u8],
) -> io::Result<()> {
    header.set_entry_type(EntryType::Symlink);
    header.set_size(0);
    airlock_protocol::archive::append_link(archive, &mut header, as_path(path), as_path(target))
}

impl Drop for Prepared {
    fn drop(&mut self) {
        if !self.is_sent {
            airlock_common::files::discard(&self.workspace.folder);
        }
    }
}
