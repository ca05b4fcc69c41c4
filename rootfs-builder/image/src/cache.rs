//! Blobs by their digest, and the layer that each build step made. Any file here may be deleted.
//!
//! Files appear by a rename, so builds can share a cache. Nothing is synced: a blob is checked whenever
//! it is read, and dropped if it is damaged.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use crate::digest::{Digest, Hashing};
use crate::error::At;
use crate::{Error, limits};

pub(crate) struct Cache {
    folder: PathBuf,
    /// The names of the files that this build has asked for.
    used: RefCell<BTreeSet<String>>,
}

/// A blob that is being written.
pub(crate) type BlobWriter = Hashing<BufWriter<BoundedFile>>;

/// A file whose writes fail at the size limit, or before they fill the disk.
pub(crate) struct BoundedFile {
    pub file: NamedTempFile,
    length: u64,
}

impl BoundedFile {
    pub(crate) fn new_in(folder: &Path) -> Result<Self, Error> {
        Ok(Self { file: NamedTempFile::new_in(folder).at(folder)?, length: 0 })
    }
}

impl Write for BoundedFile {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        limits::CONTENTS.check(self.length).map_err(io::Error::other)?;
        limits::ensure_space(self.file.as_file(), data.len())?;
        self.file.write(data).inspect(|&count| self.length += count as u64)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Cache {
    pub(crate) fn open(folder: &Path) -> Result<Self, Error> {
        fs::create_dir_all(folder).at(folder)?;
        Ok(Self { folder: folder.into(), used: RefCell::default() })
    }

    pub(crate) fn folder(&self) -> &Path {
        &self.folder
    }

    pub(crate) fn used(&self) -> Vec<String> {
        self.used.borrow().iter().cloned().collect()
    }

    fn entry(&self, kind: &str, digest: &Digest) -> PathBuf {
        let name = format!("{kind}-{}", digest.hex());
        self.used.borrow_mut().insert(name.clone());
        self.folder.join(name)
    }

    /// Returns the blob's path, whether or not it exists, and marks it as used.
    pub(crate) fn blob(&self, digest: &Digest) -> PathBuf {
        self.entry("blob", digest)
    }

    pub(crate) fn blob_writer(&self) -> Result<BlobWriter, Error> {
        Ok(Hashing::new(BufWriter::with_capacity(1 << 20, BoundedFile::new_in(&self.folder)?)))
    }

    pub(crate) fn commit(&self, writer: BlobWriter) -> Result<Digest, Error> {
        let digest = writer.digest();
        let path = self.blob(&digest);
        let written = writer.stream.into_inner().map_err(io::Error::from);
        written.and_then(|written| Ok(written.file.persist(&path)?)).at(&path)?;
        Ok(digest)
    }

    /// Returns the layer that the step with this key made, if both are still cached.
    pub(crate) fn step(&self, key: &Digest) -> Option<Digest> {
        let layer = Digest::try_from(fs::read_to_string(self.entry("step", key)).ok()?).ok()?;
        self.blob(&layer).exists().then_some(layer)
    }

    pub(crate) fn commit_step(&self, key: &Digest, layer: &Digest) -> Result<(), Error> {
        let path = self.entry("step", key);
        let mut file = NamedTempFile::new_in(&self.folder).at(&self.folder)?;
        write!(file, "{layer}").and_then(|()| Ok(file.persist(&path)?)).map(drop).at(&path)
    }
}
