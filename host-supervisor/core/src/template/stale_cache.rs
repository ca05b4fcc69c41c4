//! Picks the files that `gc` removes from the owners' caches.

use std::collections::HashSet;
use std::path::PathBuf;

use airlock_common::home::{Folder, Home};

use super::cache::{self, IMAGE_MARKER, cache_folder};
use super::cache_mounts;
use crate::records::TemplateRecord;

/// The cached files that no template's last build used, and the cache mounts that are long unused.
pub fn stale_cache(home: &Home, templates: &[TemplateRecord]) -> Vec<PathBuf> {
    let files_of = |template: &TemplateRecord| {
        let folder = cache_folder(home, &template.owner);
        template.cache_files.iter().map(|name| folder.join(name)).collect::<Vec<_>>()
    };
    let used: HashSet<PathBuf> = templates.iter().flat_map(files_of).collect();
    let mut stale = Vec::new();
    for folder in home.ids(Folder::Cache).iter().map(|owner| home.entry(Folder::Cache, owner)) {
        // A marker goes with its image.
        let names = cache::names(&folder).filter(|name| !name.starts_with(IMAGE_MARKER));
        let files = names.map(|name| folder.join(name));
        stale.extend(files.filter(|file| !used.contains(file) && !cache_mounts::is_fresh(file)));
    }
    stale
}
