//! What an upload consists of, and where each part is.

use std::collections::BTreeMap;

use airlock_common::error::{Context, Result, error};
use airlock_common::ids;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::cipher::{Key, is_encrypted};

/// Memory changes in scattered pages, and disks in runs.
pub(super) const MEMORY_CHUNK: u64 = 8 << 10;
pub(super) const CHUNK: u64 = 64 << 10;
/// A pack ends with the chunk that brings it to this size.
pub(super) const PACK: u64 = 8 << 20;
pub(super) const PACKS_AT_ONCE: usize = 4;
/// zstd's framing and the tag add far less than this allows.
const MAX_STORED_CHUNK: u64 = CHUNK + 1024;

/// Every index and range in it is valid, since [`Manifest::decode`] refuses any other.
#[derive(Default, Serialize, Deserialize)]
pub struct Manifest {
    pub packs: Vec<String>,
    pub(super) chunks: Vec<Chunk>,
    pub(super) files: BTreeMap<String, Layout>,
}

/// Its hash, its pack's index, and its offset and length there.
#[derive(Serialize, Deserialize)]
pub(super) struct Chunk(pub String, pub usize, pub u64, pub u64);

#[derive(Serialize, Deserialize)]
pub(super) struct Layout {
    pub len: u64,
    /// Offsets in the file, each with its chunk's index. The rest is zero.
    pub parts: Vec<(u64, usize)>,
}

pub(super) fn sha256(data: &[u8]) -> String {
    hex::encode(Sha256::digest(data))
}

impl Manifest {
    pub(super) fn encode(&self, key: Option<&Key>) -> Result<Vec<u8>> {
        let json = serde_json::to_vec(self).context("compressing")?;
        let compressed = zstd::encode_all(&json[..], 3).context("compressing")?;
        match key {
            Some(key) => key.encrypt_manifest(compressed),
            None => Ok(compressed),
        }
    }

    /// The object must have been checked against its name.
    pub(super) fn decode(name: &str, object: &mut [u8], key: &Key) -> Result<Self> {
        let compressed = match is_encrypted(name) {
            true => key.decrypt_manifest(object).ok_or_else(|| {
                error!(Other, "the bucket's object {name} was encrypted with another key; restore keys/")
            })?,
            false => &*object,
        };
        let manifest: Self =
            serde_json::from_slice(&zstd::decode_all(compressed).context(name)?).context(name)?;
        match manifest.is_valid() {
            true => Ok(manifest),
            false => Err(error!(Other, "the bucket's object {name} is not a valid manifest")),
        }
    }

    fn is_valid(&self) -> bool {
        let is_in_a_pack = |&Chunk(_, pack, offset, len): &Chunk| {
            pack < self.packs.len() && offset < PACK && (1..=MAX_STORED_CHUNK).contains(&len)
        };
        let is_a_file = |(name, layout): (&String, &Layout)| {
            ids::check_name(name).is_ok()
                && layout
                    .parts
                    .iter()
                    .all(|&(offset, chunk)| offset < layout.len && chunk < self.chunks.len())
        };
        self.chunks.iter().all(is_in_a_pack) && self.files.iter().all(is_a_file)
    }
}
