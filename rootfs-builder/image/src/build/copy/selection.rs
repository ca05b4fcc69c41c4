//! The files that a step's sources match.

use std::io::Write;
use std::iter::once;

use airlock_protocol::archive::layer::{Writer, split};

use super::download::{Download, is_url};
use super::filter::{self, Entry};
use super::output::LayerOutput;
use super::spec::CopySpec;
use crate::Error;
use crate::archive::{Form, compression};
use crate::build::env::BuildEnv;
use crate::build::{content, owner};
use crate::context::patterns::{self, Ignore, is_pattern};
use crate::digest::Digest;
use crate::error::{At, invalid, malformed, printable};
use crate::root::Root;
use crate::tree::{Extent, Files, Kind, NodeId, Tree, clean, join};

pub(in crate::build) struct Selection<'a> {
    spec: &'a CopySpec,
    found: Vec<Found<'a>>,
}

/// One file or folder that a source names.
struct Found<'a> {
    files: &'a dyn Files,
    path: Vec<u8>,
    id: NodeId,
    /// Only this much of a folder is copied.
    filtered: Option<Vec<Entry>>,
    unpack: bool,
}

impl Found<'_> {
    fn entries(&self) -> Box<dyn Iterator<Item = Entry> + '_> {
        match &self.filtered {
            Some(entries) => Box::new(entries.iter().cloned()),
            None => Box::new(filter::all(self.files.tree(), self.id)),
        }
    }

    fn is_archive(&self, file: Extent) -> Result<bool, Error> {
        let head =
            compression::unpack_any(self.files.open(file)?).and_then(|mut tar| compression::head(&mut tar));
        Ok(head.is_ok_and(|head| compression::is_tar(&head)))
    }
}

impl<'a> Selection<'a> {
    /// `downloads` has a file for each URL among the sources.
    pub fn new(spec: &'a CopySpec, files: &'a dyn Files, downloads: &'a [Download]) -> Result<Self, Error> {
        let mut selection = Self { spec, found: Vec::new() };
        let excluded = Ignore::of(&spec.excludes)?;
        let mut downloads = downloads.iter();
        for source in &spec.sources {
            match is_url(source).then(|| downloads.next()).flatten() {
                Some(files) => {
                    selection.found.extend(files.tree().descendants(Tree::ROOT).map(|(path, id)| Found {
                        files,
                        path,
                        id,
                        filtered: None,
                        unpack: spec.unpack_downloads,
                    }))
                }
                None => selection.add(files, source, &excluded)?,
            }
        }
        Ok(selection)
    }

    fn add(&mut self, files: &'a dyn Files, source: &str, excluded: &Ignore) -> Result<(), Error> {
        let tree = files.tree();
        let missing = |why: &str| invalid(format!("\"{}\" is not there to copy; {why}", printable(source)));
        // `--parents` copies the folder before `/./`, and of that only what the rest matches.
        let (top, rest) =
            if self.spec.parents { source.split_once("/./").unwrap_or(("", source)) } else { (source, "") };
        let rest = clean(rest);
        let included = (!rest.is_empty()).then(|| Ignore::of(&[format!("./{rest}")])).transpose()?;
        for path in patterns::matches(tree, top)? {
            let found = tree.follow(&path)?.or(tree.find(&path)?);
            let Some(id) = found.filter(|&id| is_pattern(&rest) || holds(tree, id, &rest)) else {
                match is_pattern(source) {
                    true => continue,
                    false if self.spec.parents && tree.find(clean(source).as_bytes())?.is_some() => {
                        return Err(missing("--parents follows no link, so give its real path"));
                    }
                    false => return Err(missing("check its path, and .dockerignore")),
                }
            };
            if is_pattern(top) && !tree.node(id).is_dir() && excluded.matches(split(&path).1) {
                continue;
            }
            let is_wanted = |path: &[u8]| {
                included.as_ref().is_none_or(|only| only.matches(path)) && !excluded.matches(path)
            };
            let is_filtered = included.is_some() || !self.spec.excludes.is_empty();
            let filtered = is_filtered.then(|| filter::wanted(tree, id, is_wanted));
            self.found.push(Found { files, path, id, filtered, unpack: self.spec.unpack });
        }
        Ok(())
    }

    /// Hashes all that is selected, except for its times.
    pub fn digest(&self) -> Result<Digest, Error> {
        content::digest(self.found.iter().flat_map(|found| {
            let under = found.entries().map(|entry| (found.files, join(&found.path, &entry.path), entry.id));
            once((found.files, found.path.clone(), found.id)).chain(under)
        }))
    }

    /// Writes the layer that puts the selection into `target`.
    pub fn write(&self, target: &Root, layer: &mut dyn Write, env: &BuildEnv) -> Result<(), Error> {
        let scratch = &env.scratch;
        let CopySpec { inline, into_folder, owner, mode, .. } = self.spec;
        let owner = owner.as_ref().map(|owner| owner::find(owner, target, env.host)).transpose()?;
        let mut output = LayerOutput::new(target, Writer::new(layer), owner, mode.as_ref());
        let destination = self.spec.destination.as_bytes();
        let into_folder =
            *into_folder || self.found.len() + inline.len() > 1 || output.is_folder(destination)?;
        let place = |name: &[u8]| if into_folder { join(destination, name) } else { destination.into() };

        for found in &self.found {
            let &Found { files, id, .. } = found;
            match &files.tree().node(id).kind {
                Kind::Dir(_) => {
                    let entries = found.entries().map(|entry| {
                        let is_kept = self.spec.keeps_folders && files.tree().node(entry.id).is_dir();
                        Entry { is_implied: entry.is_implied || is_kept, ..entry }
                    });
                    output.copy_contents(files, id, entries, destination)?;
                }
                Kind::File(file) if found.unpack && found.is_archive(*file)? => {
                    let image = tempfile::NamedTempFile::new_in(scratch).at(scratch)?;
                    let mut unpacked = Root::create(image.path())?.within(env.cache.budget.clone());
                    unpacked.unpack(
                        compression::unpack_any(files.open(*file)?).map_err(malformed)?,
                        Form::Plain,
                    )?;
                    let entries = filter::all(unpacked.tree(), Tree::ROOT);
                    output.copy_contents(&unpacked, Tree::ROOT, entries, destination)?;
                }
                _ => output.copy_one(files, id, &place(split(&found.path).1))?,
            }
        }
        for (name, text) in inline {
            output.write_file(&place(clean(name).as_bytes()), text.as_bytes())?;
        }
        output.finish()
    }
}

/// Says whether the clean `path` is under `top`, by way of no link.
fn holds(tree: &Tree, top: NodeId, path: &str) -> bool {
    let child = |folder, name: &str| tree.child(folder, name.as_bytes());
    path.split_terminator('/').try_fold(top, child).is_some()
}
