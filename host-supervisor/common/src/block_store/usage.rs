//! Measures what a home's files take, and how much of it they share.

use std::collections::HashSet;
use std::io;
use std::os::unix::fs::MetadataExt;

use airlock_protocol::host::StorageUsage;

use super::store::BlockStore;
use crate::extents::{self, Extent};
use crate::files;
use crate::home::{Folder, Home};

pub fn usage(home: &Home) -> io::Result<StorageUsage> {
    let mut apparent_bytes = 0;
    let mut own_bytes = 0;
    let mut shared = HashSet::new();
    let mut inodes = HashSet::new();
    for folder in Folder::ALL {
        // A VM's folder mostly holds links, by which the VMM reaches files that are counted elsewhere.
        let is_vms = matches!(folder, Folder::Vms);
        let mut count = |path: &std::path::Path, file: &std::fs::Metadata| {
            let is_new = inodes.insert(file.ino());
            if is_vms && !is_new {
                return;
            }
            let whole = || vec![Extent { range: 0..file.blocks() * 512, shared_at: None }];
            for extent in
                files::open_untrusted(path).and_then(|file| extents::of(&file)).unwrap_or_else(|_| whole())
            {
                let len = extent.range.end - extent.range.start;
                apparent_bytes += len;
                match extent.shared_at {
                    Some(start) => drop(shared.insert(start..start + len)),
                    None if is_new => own_bytes += len,
                    None => {}
                }
            }
        };
        files::walk(&home.folder(folder), &mut count);
    }
    let unique_bytes = own_bytes + files::total_len(&extents::union(shared.into_iter().collect()));
    let store = BlockStore(home);
    let (kind, real_bytes) = match store.is_in_use() {
        true => ("store", store.image().metadata()?.blocks() * 512),
        false if files::has_reflinks(&home.folder(Folder::Scratch))? => ("reflinks", unique_bytes),
        false => ("copies", unique_bytes),
    };
    let shared_bytes = apparent_bytes - unique_bytes;
    Ok(StorageUsage {
        kind: kind.into(),
        real_bytes,
        apparent_bytes,
        shared_bytes,
        free_bytes: home.free_space()?,
    })
}
