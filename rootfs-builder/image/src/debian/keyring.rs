//! The keys that may sign a mirror which the operator has named.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Error;
use crate::error::At;

/// Writes `keyring` into `work` in the binary form, which is the only one that the resolver reads.
pub(super) fn to_binary(keyring: &Path, work: &Path) -> Result<PathBuf, Error> {
    let mut keys = fs::read(keyring).at(keyring)?;
    if let Ok(blocks) = irongall::armor::decode_all(keys.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&keys))
    {
        keys = blocks.iter().flat_map(|block| block.data()).copied().collect();
    }
    let path = work.join("mirror.pgp");
    fs::write(&path, keys).at(&path).map(|()| path)
}

/// Lists the keyrings that apt trusts for every source. It ignores a file with another suffix.
pub(super) fn trusted_by_apt(etc_apt: &Path) -> impl Iterator<Item = PathBuf> {
    let files =
        fs::read_dir(etc_apt.join("trusted.gpg.d")).into_iter().flatten().flatten().map(|file| file.path());
    let is_keyring =
        |path: &PathBuf| path.extension().is_some_and(|suffix| suffix == "gpg" || suffix == "asc");
    files.chain([etc_apt.join("trusted.gpg")]).filter(is_keyring).filter(|path| path.exists())
}

#[test]
fn a_key_that_was_retired_by_renaming_is_not_trusted() {
    let etc = tempfile::tempdir().unwrap();
    let folder = etc.path().join("trusted.gpg.d");
    fs::create_dir(&folder).unwrap();
    for name in ["old.gpg~", "old.gpg.disabled", "mirror.asc"] {
        fs::write(folder.join(name), "").unwrap();
    }
    assert_eq!(Vec::from_iter(trusted_by_apt(etc.path())), [folder.join("mirror.asc")]);
}
