//! Blobs by their digest, the manifest that each tag last named, and the layer that each build step made. Any
//! file here may be deleted.
//!
//! Files appear by a rename, so builds can share a cache. Nothing is synced: a blob is checked whenever
//! it is read, and dropped if it is damaged.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use tempfile::NamedTempFile;

use crate::budget::{self, Budget};
use crate::digest::{Digest, Hashing};
use crate::error::At;
use crate::{Error, limits};

pub(crate) struct Cache {
    folder: PathBuf,
    /// The names of the files that this build has asked for.
    used: RefCell<BTreeSet<String>>,
    /// All that the build writes, here and in scratch, is charged to this.
    pub budget: Option<Arc<dyn Budget>>,
}

/// A blob that is being written.
pub(crate) type BlobWriter = Hashing<BufWriter<BoundedFile>>;

/// A file whose writes fail at the size limit, or before they fill the disk.
pub(crate) struct BoundedFile {
    pub file: NamedTempFile,
    length: u64,
    budget: Option<Arc<dyn Budget>>,
}

impl BoundedFile {
    pub(crate) fn new_in(folder: &Path) -> Result<Self, Error> {
        Ok(Self { file: NamedTempFile::new_in(folder).at(folder)?, length: 0, budget: None })
    }
}

impl Write for BoundedFile {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        limits::CONTENTS.check(self.length).map_err(io::Error::other)?;
        budget::admit(self.budget.as_ref(), self.file.as_file(), data.len())?;
        self.file.write(data).inspect(|&count| self.length += count as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Cache {
    pub(crate) fn open(folder: &Path) -> Result<Self, Error> {
        fs::create_dir_all(folder).at(folder)?;
        Ok(Self { folder: folder.into(), used: RefCell::default(), budget: None })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn used(&self) -> Vec<String> {
        self.used.borrow().iter().cloned().collect()
    }

    fn entry(&self, kind: &str, digest: &Digest) -> PathBuf {
        let name = format!("{kind}-{}", digest.hex());
        self.budget.iter().for_each(|budget| budget.uses(&name));
        self.used.borrow_mut().insert(name.clone());
        self.folder.join(name)
    }

    /// Returns the blob's path, whether or not it exists, and marks it as used.
    pub(crate) fn blob(&self, digest: &Digest) -> PathBuf {
        self.entry("blob", digest)
    }

    pub(crate) fn blob_writer(&self) -> Result<BlobWriter, Error> {
        let file = BoundedFile { budget: self.budget.clone(), ..BoundedFile::new_in(&self.folder)? };
        Ok(Hashing::new(BufWriter::with_capacity(1 << 20, file)))
    }

    pub(crate) fn commit(&self, writer: BlobWriter) -> Result<Digest, Error> {
        let digest = writer.digest();
        let path = self.blob(&digest);
        let written = writer.stream.into_inner().map_err(io::Error::from);
        written.and_then(|written| Ok(written.file.persist(&path)?)).at(&path)?;
        Ok(digest)
    }

    /// Returns a manifest or a configuration, if it is cached and whole.
    pub(crate) fn document(&self, digest: &Digest) -> Option<Vec<u8>> {
        let mut json = Vec::new();
        fs::File::open(self.blob(digest)).ok()?.take(limits::DOCUMENT.max).read_to_end(&mut json).ok()?;
        (Digest::of(&json) == *digest).then_some(json)
    }

    pub(crate) fn commit_document(&self, json: &[u8]) -> Result<Digest, Error> {
        let mut writer = self.blob_writer()?;
        writer.write_all(json).at(&self.folder)?;
        self.commit(writer)
    }

    /// Returns the manifest that the tag last named, if both are still cached.
    pub(crate) fn tag(&self, name: &str) -> Option<(Digest, Vec<u8>)> {
        let digest = self.link("tag", &Digest::of(name.as_bytes()))?;
        self.document(&digest).map(|json| (digest, json))
    }

    pub(crate) fn commit_tag(&self, name: &str, manifest: &Digest) -> Result<(), Error> {
        self.commit_link("tag", &Digest::of(name.as_bytes()), manifest)
    }

    /// Returns the layer that the step with this key made, if both are still cached.
    pub(crate) fn step(&self, key: &Digest) -> Option<Digest> {
        self.link("step", key).filter(|layer| self.blob(layer).exists())
    }

    pub(crate) fn commit_step(&self, key: &Digest, layer: &Digest) -> Result<(), Error> {
        self.commit_link("step", key, layer)
    }

    /// Reads a file that holds a blob's digest.
    fn link(&self, kind: &str, key: &Digest) -> Option<Digest> {
        Digest::try_from(fs::read_to_string(self.entry(kind, key)).ok()?).ok()
    }

    fn commit_link(&self, kind: &str, key: &Digest, blob: &Digest) -> Result<(), Error> {
        let path = self.entry(kind, key);
        let mut file = NamedTempFile::new_in(&self.folder).at(&self.folder)?;
        write!(file, "{blob}").and_then(|()| Ok(file.persist(&path)?)).map(drop).at(&path)
    }
}
