//! Rebuilds files from a manifest, reading only the ranges of each pack that it needs.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use airlock_common::error::{Context, Result};
use airlock_common::{files, space};
use zstd::bulk::Decompressor;

use super::cipher::{Cipher, Key, is_encrypted};
use super::client::{Bucket, damaged, finish};
use super::manifest::{CHUNK, Chunk, Manifest, PACKS_AT_ONCE, sha256};

/// Returns nothing if the chunk is damaged.
fn unpack(
    &Chunk(ref hash, _, offset, _): &Chunk,
    stored: &mut [u8],
    cipher: Option<&Cipher>,
    decompressor: &mut Decompressor,
) -> Option<Vec<u8>> {
    let compressed = match cipher {
        Some(cipher) => cipher.decrypt(offset, stored)?,
        None => &*stored,
    };
    decompressor.decompress(compressed, CHUNK as usize).ok().filter(|data| sha256(data) == *hash)
}

impl Bucket {
    /// Writes a manifest's files into a folder. It blocks.
    pub fn download(&self, manifest: &Manifest, key: &Key, folder: &Path) -> Result<()> {
        let saving = "saving what the bucket gave";
        let mut uses = vec![Vec::new(); manifest.chunks.len()];
        for (name, layout) in &manifest.files {
            let file = Arc::new(File::create_new(folder.join(name)).context(saving)?);
            file.set_len(layout.len).context(saving)?;
            layout.parts.iter().for_each(|&(offset, chunk)| uses[chunk].push((file.clone(), offset)));
        }
        let mut by_pack = BTreeMap::<&str, Vec<_>>::new();
        for used in manifest.chunks.iter().zip(&uses) {
            by_pack.entry(&manifest.packs[used.0.1]).or_default().push(used);
        }
        let mut decompressor = Decompressor::new().context(saving)?;
        for batch in Vec::from_iter(by_pack).chunks(PACKS_AT_ONCE) {
            let mut fetches = Vec::new();
            for (pack, chunks) in batch {
                let ranges = chunks.iter().map(|(Chunk(.., offset, len), _)| *offset..offset + len);
                fetches.push(self.start_get(pack, ranges.collect()));
            }
            for ((pack, chunks), fetching) in batch.iter().zip(fetches) {
                space::ensure_room(&File::open(folder).context(saving)?, chunks.len() as u64 * CHUNK)
                    .context(saving)?;
                let cipher = is_encrypted(pack).then(|| key.for_pack(pack));
                for ((chunk, uses), stored) in chunks.iter().zip(finish(fetching)?) {
                    let data = unpack(chunk, &mut stored.to_vec(), cipher.as_ref(), &mut decompressor)
                        .ok_or_else(|| damaged(pack))?;
                    uses.iter()
                        .try_for_each(|(file, offset)| files::write_sparsely(file, &data, *offset))
                        .context(saving)?;
                }
            }
        }
        Ok(())
    }
}
