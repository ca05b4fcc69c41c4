//! The paths that a request for an image takes from the client's process.
//!
//! The supervisor has another working folder and environment, so a client resolves these before it asks.

use std::path::{Path, PathBuf};

const LOCAL_PREFIXES: [&str; 3] = ["oci:", "oci-archive:", "docker-archive:"];

/// Resolves the path in a reference to a layout or an archive against `folder`. Other references are unchanged.
pub fn anchor_reference(reference: &str, folder: &Path) -> String {
    match split_local(reference) {
        Some((prefix, path)) => format!("{prefix}{}", folder.join(path.trim_start_matches("./")).display()),
        None => reference.into(),
    }
}

/// Splits a reference to a layout or an archive into its prefix and the rest.
pub fn split_local(reference: &str) -> Option<(&str, &str)> {
    LOCAL_PREFIXES.into_iter().find_map(|prefix| Some((prefix, reference.strip_prefix(prefix)?)))
}

/// Returns where Docker would look for its `config.json`, given this process's environment.
pub fn docker_config() -> Option<PathBuf> {
    let named = std::env::var_os("DOCKER_CONFIG").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    std::path::absolute(named.or_else(|| Some(std::env::home_dir()?.join(".docker")))?.join("config.json"))
        .ok()
}
