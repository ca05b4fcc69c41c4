//! The layers, uploads and cache mounts that builds keep.

use std::collections::HashSet;
use std::path::PathBuf;

use airlock_common::home::{Folder, Home};

use super::cache_mounts;
use crate::records::TemplateRecord;

/// Each owner has a cache, since knowing a layer's digest must not be enough to get it.
pub fn cache_folder(home: &Home, owner: &str) -> PathBuf {
    home.entry(Folder::Cache, &hex::encode(owner))
}

/// The cached files that no template's last build used, and the cache mounts that are long unused.
pub fn stale_cache(home: &Home, templates: &[TemplateRecord]) -> Vec<PathBuf> {
    let files_of = |template: &TemplateRecord| {
        let folder = cache_folder(home, &template.owner);
        template.cache_files.iter().map(|name| folder.join(name)).collect::<Vec<_>>()
    };
    let used: HashSet<PathBuf> = templates.iter().flat_map(files_of).collect();
    let owners = home.ids(Folder::Cache).into_iter();
    let files =
        owners.flat_map(|owner| std::fs::read_dir(home.entry(Folder::Cache, &owner))).flatten().flatten();
    files
        .map(|file| file.path())
        .filter(|file| !used.contains(file) && !cache_mounts::is_fresh(file))
        .collect()
}
