//! Picks the files that `gc` removes from the owners' caches.

use std::collections::HashSet;
use std::path::PathBuf;

use airlock_common::home::Home;

use super::cache::{self, Caches, IMAGE_MARKER, cache_folder};
use super::cache_mounts;
use crate::records::TemplateRecord;

/// The cached files that no template's last build used, and the cache mounts that are long unused.
pub fn stale_cache(home: &Home, caches: &Caches, templates: &[TemplateRecord]) -> Vec<PathBuf> {
    let files_of = |template: &TemplateRecord| {
        let folder = cache_folder(home, &template.owner);
        template.cache_files.iter().map(|name| folder.join(name)).collect::<Vec<_>>()
    };
    let used: HashSet<PathBuf> = templates.iter().flat_map(files_of).collect();
    let mut stale = Vec::new();
    for cache in cache::owners(home).map(|owner| caches.of(&owner)) {
        let folder = &cache.folder;
        // A marker goes with its image, and a queued build has pinned its uploads.
        let names =
            cache::names(folder).filter(|name| !name.starts_with(IMAGE_MARKER) && !cache.is_pinned(name));
        let files = names.map(|name| folder.join(name));
        stale.extend(files.filter(|file| !used.contains(file) && !cache_mounts::is_fresh(file)));
    }
    stale
}
