//! The home's private keys, each made at its first use.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use crate::error::{Context, Result};
use crate::files;
use crate::home::Home;

/// The contents of `keys/NAME`. A new file is whole and durable before anything relies on it.
pub fn load_or_create(home: &Home, name: &str, make: impl FnOnce() -> Result<Vec<u8>>) -> Result<Vec<u8>> {
    load_or_create_in(&folder(home), name, make)
}

pub fn folder(home: &Home) -> PathBuf {
    home.path().join("keys")
}

pub fn load_or_create_in(
    folder: &Path,
    name: &str,
    make: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let path = folder.join(name);
    match fs::read(&path) {
        Err(missing) if missing.kind() == io::ErrorKind::NotFound => {}
        found => return found.context(format_args!("reading {}", path.display())),
    }
    let key = make()?;
    let save = || {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&key)?;
        file.as_file().sync_all()?;
        file.persist_noclobber(&path)?;
        files::sync(folder).and_then(|()| files::sync(folder.parent().unwrap_or(folder)))
    };
    save().context(format_args!("saving {}", path.display())).map(|()| key)
}
