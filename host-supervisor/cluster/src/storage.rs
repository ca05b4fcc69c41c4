//! Puts images and sandboxes' files into the bucket, fetches them, and collects its garbage.
//!
//! An upload begins by pinning, in etcd, its own objects, its base and its image. It ends with a record that
//! is written only if the pin still stands. The collector lists the bucket first and reads etcd after, so all
//! that it lists is by then pinned, recorded or abandoned.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use airlock_common::error::{Context, ErrorKind, Result, error};
use airlock_common::home::{Folder, Home};
use airlock_common::ids;
use airlock_common::locks::{KeyedLocks, lock};
use airlock_common::task::blocking;
use airlock_core::records::{SandboxRecord, SnapshotRecord, TemplateRecord, Upload};
use airlock_core::remote::{RemoteStorage, UploadGuard, Uploaded};
use airlock_core::store::Record;
use airlock_core::{image, integrity};
use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::bucket::{Bucket, Key, Manifest, RootKey, is_encrypted};
use super::etcd::{Action, Condition, KeyValue};
use super::format::{self, FINGERPRINT_KEY, NEWEST_FORMAT};
use super::records::{SharedRecords, pin_key, record_key};

const IMAGES: &str = "images/";
/// Each pin rewrites its image's key here, which tells a collector that the image is wanted again.
const WANTED: &str = "wanted/";

#[derive(Serialize, Deserialize)]
struct Pinned {
    image: String,
    base: Option<String>,
    /// Whose key opens the base. A node that can't encrypt leaves it out.
    #[serde(default)]
    owner: String,
}

pub struct Storage {
    home: Home,
    records: Arc<SharedRecords>,
    bucket: Bucket,
    pub(crate) keys: RootKey,
    /// This node's setting. It reads encrypted objects either way.
    pub(crate) encrypt: bool,
    /// Two requests for one folder take turns, so that it is fetched once.
    fetching: KeyedLocks,
    sending_images: KeyedLocks,
}

/// It must be held until a record names what was uploaded.
struct Pin {
    records: Arc<SharedRecords>,
    upload: String,
}

impl Drop for Pin {
    fn drop(&mut self) {
        let records = self.records.clone();
        let key = pin_key(&self.upload);
        lock(&records.uploads).remove(&self.upload);
        // If this fails, it goes with the lease.
        tokio::spawn(async move { records.mirror.transact(&[], vec![Action::Delete(key)]).await });
    }
}

impl Storage {
    pub fn new(home: Home, records: Arc<SharedRecords>, bucket: Bucket, encrypt: bool) -> Result<Self> {
        Ok(Self {
            keys: RootKey::open(&home)?,
            home,
            records,
            bucket,
            encrypt,
            fetching: KeyedLocks::default(),
            sending_images: KeyedLocks::default(),
        })
    }

    /// Returns whether uploads are encrypted now. It starts that, if it is wanted and every node is ready.
    pub(crate) async fn encrypts(&self) -> Result<bool> {
        Ok(self.encrypt && format::start_encryption(&self.records).await?)
    }

    /// Returns the manifest's name, and the bytes that were sent.
    async fn send(
        &self,
        pin: &Pin,
        files: Vec<(&'static str, PathBuf)>,
        base: Manifest,
        key: Option<Key>,
    ) -> Result<(String, u64)> {
        let bucket = self.bucket.clone();
        let upload = pin.upload.clone();
        blocking(move || bucket.upload(&upload, &files, &base, key.as_ref())).await
    }

    async fn receive(&self, manifest: &str, key: Key, folder: &Path) -> Result<()> {
        let bucket = self.bucket.clone();
        let manifest = self.bucket.manifest(manifest, &key).await?;
        let folder = folder.to_owned();
        blocking(move || bucket.download(&manifest, &key, &folder)).await
    }

    /// Begins an upload, and sees that the bucket has its image.
    async fn pin(&self, pinned: Pinned, conditions: Vec<Condition>) -> Result<Pin> {
        let pin = Pin { records: self.records.clone(), upload: ids::new() };
        let records = &self.records;
        let image = &pinned.image;
        lock(&records.uploads).insert(pin.upload.clone());
        let put = Action::Put(pin_key(&pin.upload), json!(pinned).to_string(), records.lease.load(SeqCst));
        records
            .write(conditions, vec![put, Action::Put(format!("{WANTED}{image}"), String::new(), 0)])
            .await?;
        self.send_image(&pin, image).await.map(|()| pin)
    }

    /// Sends an image that the bucket lacks, or has only from before encryption started.
    async fn send_image(&self, pin: &Pin, image: &str) -> Result<()> {
        let encrypts = self.encrypts().await?;
        let folder = self.home.entry(Folder::Images, image);
        let will_do = |manifest: String| is_encrypted(&manifest) || !encrypts || !folder.exists();
        if self.manifest_of_image(image).await?.is_some_and(will_do) {
            return Ok(());
        }
        let _sending = self.sending_images.lock(image, || ()).await;
        let entry = format!("{IMAGES}{image}");
        let (stored, modified) = self.records.mirror.get::<String>(&entry);
        if stored.clone().is_some_and(will_do) {
            return Ok(());
        }
        // Damage that reached the bucket would get good checksums there, and might replace a good copy.
        let (home, id) = (self.home.clone(), image.to_owned());
        if let Err(error) = blocking(move || integrity::verify_image(&home, &id)).await {
            tracing::warn!("{error}");
            return stored.map(drop).ok_or(error);
        }
        let files = image::FILES.map(|name| (name, folder.join(name))).into();
        let key = encrypts.then(|| self.keys.of_image(image));
        let (manifest, _) = self.send(pin, files, Manifest::default(), key).await?;
        // Another node may have been quicker.
        let conditions =
            vec![Condition::Exists(pin_key(&pin.upload)), Condition::Modified(entry.clone(), modified)];
        let put = Action::Put(entry, json!(manifest).to_string(), 0);
        self.records.try_write(conditions, vec![put]).await.map(drop)
    }

    async fn manifest_of_image(&self, image: &str) -> Result<Option<String>> {
        let mirror = &self.records.mirror;
        let key = format!("{IMAGES}{image}");
        mirror.refresh(&key).await.map(|()| mirror.get(&key).0)
    }

    /// A damaged or missing base only means that everything is sent again.
    async fn base(&self, manifest: Option<String>, key: &Key) -> Result<Manifest> {
        let Some(manifest) = manifest else { return Ok(Manifest::default()) };
        match self.bucket.manifest(&manifest, key).await {
            Err(error) if error.kind() != ErrorKind::Unavailable => {
                tracing::warn!("{error}");
                Ok(Manifest::default())
            }
            base => base,
        }
    }

    /// Fetches a snapshot's or an image's folder, unless it is here. `keep` moves it into its place.
    async fn fetch(
        &self,
        folder: &Path,
        manifest: impl Future<Output = Result<String>>,
        key: Key,
        keep: impl FnOnce(&Path) -> std::io::Result<()>,
    ) -> Result<()> {
        if folder.exists() {
            return Ok(());
        }
        let _fetching = self.fetching.lock(&folder.to_string_lossy(), || ()).await;
        if !folder.exists() {
            let scratch = self.home.scratch()?;
            self.receive(&manifest.await?, key, scratch.path()).await?;
            tokio::task::block_in_place(|| keep(scratch.path())).context("saving what the bucket gave")?;
        }
        Ok(())
    }
}

#[async_trait]
impl RemoteStorage for Storage {
    async fn upload_image(&self, image: &str) -> Result<UploadGuard> {
        let pinned = Pinned { image: image.into(), base: None, owner: String::new() };
        Ok(Box::new(self.pin(pinned, Vec::new()).await?))
    }

    fn last_upload(&self, sandbox: &str) -> Option<Upload> {
        self.records.mirror.sandbox(sandbox)?.0.last_upload().cloned()
    }

    async fn upload(&self, sandbox: &SandboxRecord, files: Vec<(&'static str, PathBuf)>) -> Result<Uploaded> {
        self.records.fence.check()?;
        let (recorded, modified) = self
            .records
            .mirror
            .sandbox(&sandbox.id)
            .ok_or_else(|| error!(NotFound, "sandbox {} was removed", sandbox.id))?;
        let base = recorded.last_upload().map(|upload| upload.manifest.clone());
        let still_recorded = Condition::Modified(record_key(SandboxRecord::KIND, &sandbox.id), modified);
        let pinned =
            Pinned { image: sandbox.setup.image.clone(), base: base.clone(), owner: sandbox.owner.clone() };
        let pin = self.pin(pinned, vec![still_recorded]).await?;
        let key = self.keys.of_owner(&sandbox.owner);
        let base = self.base(base, &key).await?;
        let key = self.encrypts().await?.then_some(key);
        let (manifest, bytes_sent) = self.send(&pin, files, base, key).await?;
        Ok(Uploaded { guard: Box::new(pin), manifest, bytes_sent })
    }

    async fn download(&self, owner: &str, manifest: &str, folder: &Path) -> Result<()> {
        self.receive(manifest, self.keys.of_owner(owner), folder).await
    }

    async fn fetch_image(&self, image: &str) -> Result<()> {
        let manifest = async {
            self.manifest_of_image(image)
                .await?
                .ok_or_else(|| error!(NotFound, "the bucket has no image {image}"))
        };
        self.fetch(&self.home.entry(Folder::Images, image), manifest, self.keys.of_image(image), |fetched| {
            image::add(&self.home, fetched).map(drop)
        })
        .await
    }

    async fn fetch_snapshot(&self, owner: &str, manifest: &str, folder: &Path) -> Result<()> {
        self.fetch(folder, async { Ok(manifest.into()) }, self.keys.of_owner(owner), |fetched| {
            integrity::add_checksums(fetched)?;
            airlock_common::files::commit(fetched, folder)
        })
        .await
    }

    async fn collect_garbage(&self) -> Result<u64> {
        let mut objects = self.bucket.list().await?;
        let (pairs, _) = self.records.mirror.etcd.read(None).await?;
        let Roots { uploads, images, mut manifests } = Roots::of(&pairs, &self.keys)?;
        for (image, KeyValue { key, value, modified }) in under(&pairs, IMAGES) {
            let wanted = format!("{WANTED}{image}");
            let wanted_at = pairs.iter().find(|pair| pair.key == wanted).map_or(0, |pair| pair.modified);
            let unchanged = vec![
                Condition::Modified(key.clone(), *modified),
                Condition::Modified(wanted.clone(), wanted_at),
            ];
            if images.contains(image)
                || !self
                    .records
                    .try_write(unchanged, vec![Action::Delete(key.clone()), Action::Delete(wanted)])
                    .await?
            {
                let manifest = serde_json::from_str(value.as_deref().unwrap_or_default()).context(key)?;
                manifests.insert(manifest, self.keys.of_image(image));
            }
        }
        let mut needed = HashSet::new();
        for (manifest, key) in manifests {
            needed.extend(self.bucket.manifest(&manifest, &key).await?.packs);
            needed.insert(manifest);
        }
        objects.retain(|(object, _)| {
            !needed.contains(object) && !uploads.contains(object.split('/').next().unwrap_or_default())
        });
        self.bucket.delete(&objects).await
    }
}

fn under<'a>(pairs: &'a [KeyValue], prefix: &str) -> impl Iterator<Item = (&'a str, &'a KeyValue)> {
    pairs.iter().filter_map(move |pair| Some((pair.key.strip_prefix(prefix)?, pair)))
}

#[derive(Default)]
struct Roots {
    uploads: HashSet<String>,
    images: HashSet<String>,
    manifests: HashMap<String, Key>,
}

impl Roots {
    /// A record that can't be read fails it, since that might name anything. So does a newer format.
    fn of(pairs: &[KeyValue], keys: &RootKey) -> Result<Self> {
        fn parsed<T: serde::de::DeserializeOwned>(pairs: &[KeyValue], prefix: &str) -> Result<Vec<T>> {
            under(pairs, prefix)
                .map(|(_, pair)| {
                    serde_json::from_str(pair.value.as_deref().unwrap_or_default()).context(&pair.key)
                })
                .collect()
        }
        if parsed::<(u32, String)>(pairs, FINGERPRINT_KEY)?.iter().any(|(format, _)| *format > NEWEST_FORMAT)
        {
            return Err(format::too_new());
        }
        let mut roots = Self {
            uploads: under(pairs, &pin_key("")).map(|(upload, _)| upload.into()).collect(),
            ..Self::default()
        };
        let mut add = |image: &str, owner: &str, manifest: Option<&String>| {
            roots.images.insert(image.into());
            roots.manifests.extend(manifest.map(|manifest| (manifest.clone(), keys.of_owner(owner))));
        };
        for pin in parsed::<Pinned>(pairs, &pin_key(""))? {
            add(&pin.image, &pin.owner, pin.base.as_ref());
        }
        for template in parsed::<TemplateRecord>(pairs, &record_key(TemplateRecord::KIND, ""))? {
            add(&template.image, &template.owner, None);
        }
        for snapshot in parsed::<SnapshotRecord>(pairs, &record_key(SnapshotRecord::KIND, ""))? {
            add(&snapshot.setup.image, &snapshot.owner, snapshot.manifest.as_ref());
        }
        for sandbox in parsed::<SandboxRecord>(pairs, &record_key(SandboxRecord::KIND, ""))? {
            add(&sandbox.setup.image, &sandbox.owner, None);
            sandbox
                .last_upload()
                .iter()
                .for_each(|upload| add(&upload.image, &sandbox.owner, Some(&upload.manifest)));
        }
        Ok(roots)
    }
}
