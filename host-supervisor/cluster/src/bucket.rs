//! Files in the bucket, as compressed chunks that are known by their hashes.
//!
//! An upload packs the chunks that its base lacks into objects, and ends with a manifest. Each object is
//! named `UPLOAD/SHA256`, so no two uploads write the same one, and a manifest's name vouches for it all.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use airlock_common::error::{Context, Error, Result, error};
use airlock_common::{
    config, {files, space},
};
use airlock_vmm::MEMORY_FILE;
use object_store::aws::AmazonS3Builder;
use object_store::{ClientConfigKey, ObjectStore, ObjectStoreExt, RetryConfig};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_stream::StreamExt;

/// Memory changes in scattered pages, and disks in runs.
const MEMORY_CHUNK: u64 = 8 << 10;
const CHUNK: u64 = 64 << 10;
static ZEROS: [u8; CHUNK as usize] = [0; CHUNK as usize];
const PACK: usize = 8 << 20;
const PACKS_AT_ONCE: usize = 4;

#[derive(Default, Serialize, Deserialize)]
pub struct Manifest {
    pub packs: Vec<String>,
    chunks: Vec<Chunk>,
    files: BTreeMap<String, Layout>,
}

/// Its hash, its pack's index, and its offset and length there.
#[derive(Serialize, Deserialize)]
struct Chunk(String, usize, usize, usize);

#[derive(Serialize, Deserialize)]
struct Layout {
    len: u64,
    /// Offsets in the file, each with its chunk's index. The rest is zero.
    parts: Vec<(u64, usize)>,
}

#[derive(Clone)]
pub struct Bucket {
    store: Arc<dyn ObjectStore>,
    prefix: String,
}

fn sha256(data: &[u8]) -> String {
    hex::encode(Sha256::digest(data))
}

/// The cause names the bucket, which is not a key's business.
fn failed(cause: object_store::Error) -> Error {
    tracing::warn!("the bucket: {cause}");
    error!(
        Unavailable,
        "a request to the cluster's bucket failed, and supervisor.log says why; try again when it is back"
    )
}

fn damaged(object: &str) -> Error {
    error!(Other, "the bucket's object {object} is damaged: its checksum does not match")
}

fn finish<T>(task: JoinHandle<Result<T>>) -> Result<T> {
    Handle::current().block_on(task).context("a task failed")?
}

impl Bucket {
    pub fn new(settings: &config::Bucket, cluster: &str) -> Result<Self> {
        let retry =
            RetryConfig { max_retries: 3, retry_timeout: Duration::from_secs(10), ..RetryConfig::default() };
        let mut builder = AmazonS3Builder::from_env().with_bucket_name(&settings.name).with_retry(retry);
        let keys = [
            ("endpoint", &settings.endpoint),
            ("region", &settings.region),
            ("access_key_id", &settings.access_key),
            ("secret_access_key", &settings.secret_key),
        ];
        for (key, value) in keys.into_iter().filter_map(|(key, value)| Some((key, value.as_ref()?))) {
            builder = builder.with_config(key.parse().context(key)?, value);
        }
        let plain = object_store::aws::AmazonS3ConfigKey::Client(ClientConfigKey::AllowHttp);
        let store = builder.with_config(plain, "true").build().context("setting it up")?;
        Ok(Self { store: Arc::new(store), prefix: format!("{cluster}/uploads/") })
    }

    fn path(&self, object: &str) -> object_store::path::Path {
        format!("{}{object}", self.prefix).into()
    }

    /// Every object, with its size.
    pub async fn list(&self) -> Result<Vec<(String, u64)>> {
        let named = self.store.list(Some(&self.path(""))).map(|object| {
            object.map(|object| (object.location.as_ref().replacen(&self.prefix, "", 1), object.size))
        });
        named.collect::<Result<_, _>>().await.map_err(failed)
    }

    pub async fn delete(&self, object: &str) -> Result<()> {
        self.store.delete(&self.path(object)).await.map_err(failed)
    }

    pub async fn manifest(&self, name: &str) -> Result<Manifest> {
        let packed = async { self.store.get(&self.path(name)).await?.bytes().await }.await.map_err(failed)?;
        if !name.ends_with(&sha256(&packed)) {
            return Err(damaged(name));
        }
        serde_json::from_slice(&zstd::decode_all(&packed[..]).context(name)?).context(name)
    }

    /// Returns the manifest's name, and the bytes that were sent. It blocks.
    pub fn upload(&self, upload: &str, files: &[(&str, PathBuf)], base: &Manifest) -> Result<(String, u64)> {
        let mut packer = Packer {
            bucket: self,
            upload,
            base,
            inherited: base.chunks.iter().map(|chunk| (chunk.0.as_str(), chunk)).collect(),
            known: HashMap::new(),
            manifest: Manifest::default(),
            pack: None,
            compressor: zstd::bulk::Compressor::new(1).context("compressing")?,
            sending: VecDeque::new(),
            sent: 0,
        };
        files.iter().try_for_each(|(name, path)| packer.add_file(name, path))?;
        packer.close_pack()?;
        let manifest = zstd::encode_all(&serde_json::to_vec(&packer.manifest).context("compressing")?[..], 3);
        let name = packer.send(manifest.context("compressing")?)?;
        packer.sending.into_iter().try_for_each(finish).map(|()| (name, packer.sent))
    }

    /// Writes a manifest's files into a folder. It blocks.
    pub fn download(&self, manifest: &Manifest, folder: &Path) -> Result<()> {
        let saving = "saving what the bucket gave";
        let mut uses = vec![Vec::new(); manifest.chunks.len()];
        for (name, layout) in &manifest.files {
            airlock_common::ids::check_name(name)?;
            let file = Arc::new(File::create_new(folder.join(name)).context(saving)?);
            file.set_len(layout.len).context(saving)?;
            layout.parts.iter().for_each(|&(offset, chunk)| uses[chunk].push((file.clone(), offset)));
        }
        let mut by_pack = BTreeMap::<usize, Vec<_>>::new();
        manifest.chunks.iter().zip(&uses).for_each(|used| by_pack.entry(used.0.1).or_default().push(used));
        let by_pack = Vec::from_iter(by_pack);
        let mut decompressor = zstd::bulk::Decompressor::new().context(saving)?;
        for batch in by_pack.chunks(PACKS_AT_ONCE) {
            let fetch = |(pack, chunks): &(usize, Vec<(&Chunk, _)>)| {
                let ranges: Vec<_> = chunks
                    .iter()
                    .map(|(Chunk(.., offset, len), _)| *offset as u64..(offset + len) as u64)
                    .collect();
                let store = self.store.clone();
                let path = self.path(&manifest.packs[*pack]);
                tokio::spawn(async move { store.get_ranges(&path, &ranges).await.map_err(failed) })
            };
            for ((pack, chunks), fetching) in batch.iter().zip(batch.iter().map(fetch).collect::<Vec<_>>()) {
                space::ensure_room(&File::open(folder).context(saving)?, chunks.len() as u64 * CHUNK)
                    .context(saving)?;
                for ((Chunk(hash, ..), uses), packed) in chunks.iter().zip(finish(fetching)?) {
                    let data = decompressor
                        .decompress(&packed, CHUNK as usize)
                        .ok()
                        .filter(|data| sha256(data) == *hash);
                    let data = data.ok_or_else(|| damaged(&manifest.packs[*pack]))?;
                    uses.iter()
                        .try_for_each(|(file, offset)| files::write_sparsely(file, &data, *offset))
                        .context(saving)?;
                }
            }
        }
        Ok(())
    }
}

struct Packer<'a> {
    bucket: &'a Bucket,
    upload: &'a str,
    base: &'a Manifest,
    inherited: HashMap<&'a str, &'a Chunk>,
    /// The index of each chunk in the new manifest.
    known: HashMap<String, usize>,
    manifest: Manifest,
    /// The pack being filled, with its index.
    pack: Option<(usize, Vec<u8>)>,
    compressor: zstd::bulk::Compressor<'static>,
    sending: VecDeque<JoinHandle<Result<()>>>,
    sent: u64,
}

impl Packer<'_> {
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
        let packs = &mut self.manifest.packs;
        if let Some(&index) = self.known.get(&hash) {
            return Ok(index);
        }
        let mut add_pack = |name: &str| {
            packs.iter().position(|known| known == name).unwrap_or_else(|| {
                packs.push(name.into());
                packs.len() - 1
            })
        };
        let chunk = match self.inherited.get(hash.as_str()) {
            Some(&&Chunk(_, pack, offset, len)) => {
                Chunk(hash.clone(), add_pack(&self.base.packs[pack]), offset, len)
            }
            None => {
                // It gets its name when it is full.
                let (index, pack) = self.pack.get_or_insert_with(|| (add_pack(""), Vec::new()));
                let offset = pack.len();
                pack.extend(self.compressor.compress(data).context("compressing")?);
                Chunk(hash.clone(), *index, offset, pack.len() - offset)
            }
        };
        self.known.insert(hash, self.manifest.chunks.len());
        self.manifest.chunks.push(chunk);
        if self.pack.as_ref().is_some_and(|(_, pack)| pack.len() >= PACK) {
            self.close_pack()?;
        }
        Ok(self.manifest.chunks.len() - 1)
    }

    fn close_pack(&mut self) -> Result<()> {
        if let Some((index, pack)) = self.pack.take() {
            self.manifest.packs[index] = self.send(pack)?;
        }
        Ok(())
    }

    /// Returns the object's name. It may still be on its way.
    fn send(&mut self, data: Vec<u8>) -> Result<String> {
        if self.sending.len() == PACKS_AT_ONCE {
            self.sending.pop_front().map(finish).transpose()?;
        }
        let name = format!("{}/{}", self.upload, sha256(&data));
        let store = self.bucket.store.clone();
        let path = self.bucket.path(&name);
        self.sent += data.len() as u64;
        self.sending.push_back(tokio::spawn(async move {
            store.put(&path, data.into()).await.map(drop).map_err(failed)
        }));
        Ok(name)
    }
}

#[test]
fn only_changes_are_sent_and_damage_is_found() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let folder = tempfile::tempdir().unwrap();
    let bucket = Bucket { store: Arc::new(object_store::memory::InMemory::new()), prefix: "p/".into() };
    let _inside = runtime.enter();
    let path = folder.path().join("file");
    let mut data: Vec<u8> =
        (0..300_000u32).flat_map(|at| Sha256::digest(at.to_le_bytes())).chain([0; 200_001]).collect();
    let upload = |data: &[u8], base| {
        std::fs::write(&path, data).unwrap();
        let (name, sent) =
            bucket.upload(&airlock_common::ids::new(), &[("disk", path.clone())], base).unwrap();
        (runtime.block_on(bucket.manifest(&name)).unwrap(), sent)
    };
    let download = |manifest: &Manifest| {
        let folder = tempfile::tempdir().unwrap();
        bucket.download(manifest, folder.path()).map(|()| std::fs::read(folder.path().join("disk")).unwrap())
    };
    let nothing = Manifest::default();
    let (first, all) = upload(&data, &nothing);
    data[5_000_000] ^= 1;
    let (second, change) = upload(&data, &first);
    assert!(first.packs.len() == 2 && change < all / 100 && download(&second).unwrap() == data);
    runtime.block_on(bucket.store.put(&bucket.path(&first.packs[1]), vec![1; PACK].into())).unwrap();
    assert!(download(&second).unwrap_err().to_string().contains("damaged"));
}
