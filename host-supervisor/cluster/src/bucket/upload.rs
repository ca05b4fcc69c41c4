//! Splits files into chunks, and sends those that the base lacks.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use airlock_common::error::{Context, Result};
use airlock_common::{files, ids};
use airlock_vmm::MEMORY_FILE;
use tokio::task::JoinHandle;

use super::cipher::{Cipher, ENCRYPTED_SUFFIX, Key, is_encrypted};
use super::client::{Bucket, finish};
use super::manifest::{CHUNK, Chunk, Layout, MEMORY_CHUNK, Manifest, PACK, PACKS_AT_ONCE, sha256};

static ZEROS: [u8; CHUNK as usize] = [0; CHUNK as usize];

impl Bucket {
    /// Returns the manifest's name, and the bytes that were sent. It blocks.
    ///
    /// With a key, which must be the base's, all that the manifest names is encrypted. Without, none of it is.
    pub fn upload(
        &self,
        upload: &str,
        files: &[(&str, PathBuf)],
        base: &Manifest,
        key: Option<&Key>,
    ) -> Result<(String, u64)> {
        let usable = base.chunks.iter().filter(|chunk| is_encrypted(&base.packs[chunk.1]) == key.is_some());
        let mut packer = Packer {
            bucket: self,
            upload,
            key,
            base,
            inherited: usable.map(|chunk| (chunk.0.as_str(), chunk)).collect(),
            inherited_packs: HashMap::new(),
            known: HashMap::new(),
            manifest: Manifest::default(),
            pack: None,
            compressor: zstd::bulk::Compressor::new(1).context("compressing")?,
            sending: VecDeque::new(),
            sent: 0,
        };
        files.iter().try_for_each(|(name, path)| packer.add_file(name, path))?;
        if let Some(pack) = packer.pack.take() {
            packer.send(&pack.name, pack.data)?;
        }
        let manifest = packer.manifest.encode(key)?;
        let name = packer.object_name(&sha256(&manifest));
        packer.send(&name, manifest)?;
        packer.sending.into_iter().try_for_each(finish).map(|()| (name, packer.sent))
    }
}

struct Packer<'a> {
    bucket: &'a Bucket,
    upload: &'a str,
    key: Option<&'a Key>,
    base: &'a Manifest,
    inherited: HashMap<&'a str, &'a Chunk>,
    /// From a pack's index in the base to its index in the new manifest.
    inherited_packs: HashMap<usize, usize>,
    /// The index of each chunk in the new manifest.
    known: HashMap<String, usize>,
    manifest: Manifest,
    pack: Option<OpenPack>,
    compressor: zstd::bulk::Compressor<'static>,
    sending: VecDeque<JoinHandle<Result<()>>>,
    sent: u64,
}

/// The pack that is being filled.
struct OpenPack {
    name: String,
    index: usize,
    cipher: Option<Cipher>,
    data: Vec<u8>,
}

impl Packer<'_> {
    fn object_name(&self, id: &str) -> String {
        format!("{}/{id}{}", self.upload, self.key.map_or("", |_| ENCRYPTED_SUFFIX))
    }

    fn add_file(&mut self, name: &str, path: &Path) -> Result<()> {
        let reading = format!("reading its {name}");
        let size = if name == MEMORY_FILE { MEMORY_CHUNK } else { CHUNK };
        let file = File::open(path).context(&reading)?;
        let len = file.metadata().context(&reading)?.len();
        let ranges = files::data_ranges(&file).context(&reading)?;
        let indexes: BTreeSet<u64> =
            ranges.into_iter().flat_map(|range| range.start / size..range.end.div_ceil(size)).collect();
        let mut parts = Vec::new();
        let mut buffer = vec![0; size as usize];
        for offset in indexes.into_iter().map(|index| index * size) {
            let data = &mut buffer[..size.min(len - offset) as usize];
            file.read_exact_at(data, offset).context(&reading)?;
            if data != &ZEROS[..data.len()] {
                parts.push((offset, self.add_chunk(data)?));
            }
        }
        self.manifest.files.insert(name.into(), Layout { len, parts });
        Ok(())
    }

    fn add_chunk(&mut self, data: &[u8]) -> Result<usize> {
        let hash = sha256(data);
        if let Some(&index) = self.known.get(&hash) {
            return Ok(index);
        }
        let chunk = match self.inherited.get(hash.as_str()) {
            Some(&&Chunk(_, pack, offset, len)) => Chunk(hash.clone(), self.inherit_pack(pack), offset, len),
            None => self.store_chunk(hash.clone(), data)?,
        };
        self.known.insert(hash, self.manifest.chunks.len());
        self.manifest.chunks.push(chunk);
        Ok(self.manifest.chunks.len() - 1)
    }

    fn inherit_pack(&mut self, in_base: usize) -> usize {
        *self.inherited_packs.entry(in_base).or_insert_with(|| {
            self.manifest.packs.push(self.base.packs[in_base].clone());
            self.manifest.packs.len() - 1
        })
    }

    fn open_pack(&mut self) -> OpenPack {
        let name = self.object_name(&hex::encode(ids::random::<32>()));
        let index = self.manifest.packs.len();
        self.manifest.packs.push(name.clone());
        OpenPack { cipher: self.key.map(|key| key.for_pack(&name)), name, index, data: Vec::new() }
    }

    fn store_chunk(&mut self, hash: String, data: &[u8]) -> Result<Chunk> {
        let mut pack = self.pack.take().unwrap_or_else(|| self.open_pack());
        let offset = pack.data.len() as u64;
        let mut stored = self.compressor.compress(data).context("compressing")?;
        if let Some(cipher) = &pack.cipher {
            cipher.encrypt(offset, &mut stored)?;
        }
        pack.data.extend_from_slice(&stored);
        let chunk = Chunk(hash, pack.index, offset, stored.len() as u64);
        if (pack.data.len() as u64) < PACK {
            self.pack = Some(pack);
        } else {
            self.send(&pack.name, pack.data)?;
        }
        Ok(chunk)
    }

    /// The object may still be on its way when this returns.
    fn send(&mut self, name: &str, data: Vec<u8>) -> Result<()> {
        if self.sending.len() == PACKS_AT_ONCE {
            self.sending.pop_front().map(finish).transpose()?;
        }
        self.sent += data.len() as u64;
        self.sending.push_back(self.bucket.start_put(name, data));
        Ok(())
    }
}
