//! The requests that Airlock makes of an S3 store.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use airlock_common::config;
use airlock_common::error::{Context, Error, Result, error};
use airlock_common::task::blocking;
use airlock_common::units::size;
use axum::body::Bytes;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::path::Path;
use object_store::{
    ClientConfigKey, OBJECT_STORE_COALESCE_DEFAULT, ObjectStore, ObjectStoreExt, RetryConfig, coalesce_ranges,
};
use sha2::{Digest, Sha256};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_stream::StreamExt;

use super::cipher::{ENCRYPTED_SUFFIX, Key};
use super::manifest::Manifest;

/// A longer manifest is read twice, and kept only once its hash has been seen to match.
pub(super) const MAX_UNCHECKED: usize = 16 << 20;
/// This would describe some 700 GiB of memory.
const MAX_MANIFEST: usize = 4 << 30;

#[derive(Clone)]
pub struct Bucket {
    pub(super) store: Arc<dyn ObjectStore>,
    pub(super) prefix: String,
}

/// The cause names the bucket, which is not a key's business.
fn failed(cause: object_store::Error) -> Error {
    tracing::warn!("the bucket: {cause}");
    error!(
        Unavailable,
        "a request to the cluster's bucket failed, and supervisor.log says why; try again when it is back"
    )
}

pub(super) fn damaged(object: &str) -> Error {
    error!(Other, "the bucket's object {object} is damaged: its checksum does not match")
}

/// Waits for a request, on a thread that may block.
pub(super) fn finish<T>(task: JoinHandle<Result<T>>) -> Result<T> {
    Handle::current().block_on(task).context("a task failed")?
}

impl Bucket {
    pub fn new(settings: &config::Bucket, cluster: &str) -> Result<Self> {
        let retry =
            RetryConfig { max_retries: 3, retry_timeout: Duration::from_secs(10), ..RetryConfig::default() };
        // Every store has `DELETE`, but some lack `POST ?delete`, which would be used even for one object.
        let mut builder = AmazonS3Builder::from_env()
            .with_bucket_name(&settings.name)
            .with_retry(retry)
            .with_disable_bulk_delete(true);
        let keys = [
            ("endpoint", &settings.endpoint),
            ("region", &settings.region),
            ("access_key_id", &settings.access_key),
            ("secret_access_key", &settings.secret_key),
        ];
        for (key, value) in keys.into_iter().filter_map(|(key, value)| Some((key, value.as_ref()?))) {
            builder = builder.with_config(key.parse().context(key)?, value);
        }
        let plain = AmazonS3ConfigKey::Client(ClientConfigKey::AllowHttp);
        let store = builder.with_config(plain, "true").build().context("setting it up")?;
        Ok(Self { store: Arc::new(store), prefix: format!("{cluster}/uploads/") })
    }

    pub(super) fn path(&self, object: &str) -> Path {
        format!("{}{object}", self.prefix).into()
    }

    /// Every object, with its size.
    pub async fn list(&self) -> Result<Vec<(String, u64)>> {
        let named = self.store.list(Some(&self.path(""))).map(|object| {
            object.map(|object| (object.location.as_ref().replacen(&self.prefix, "", 1), object.size))
        });
        named.collect::<Result<_, _>>().await.map_err(failed)
    }

    /// Tries every object, whatever becomes of the others, and returns the bytes freed.
    pub async fn delete(&self, objects: &[(String, u64)]) -> Result<u64> {
        let sizes: HashMap<Path, u64> = objects.iter().map(|(name, size)| (self.path(name), *size)).collect();
        let paths: Vec<object_store::Result<Path>> = sizes.keys().cloned().map(Ok).collect();
        let mut outcomes = self.store.delete_stream(Box::pin(tokio_stream::iter(paths)));
        let mut freed = 0;
        let mut failures = 0;
        while let Some(outcome) = outcomes.next().await {
            match outcome {
                Ok(path) => freed += sizes.get(&path).copied().unwrap_or_default(),
                // Another node's collector was quicker.
                Err(object_store::Error::NotFound { .. }) => {}
                Err(cause) => {
                    if failures == 0 {
                        tracing::warn!("the bucket: {cause}");
                    }
                    failures += 1;
                }
            }
        }
        match failures {
            0 => Ok(freed),
            _ => Err(error!(
                Unavailable,
                "the bucket freed {}, but did not delete {failures} of {} unused objects; supervisor.log says why",
                size(freed),
                sizes.len()
            )),
        }
    }

    pub(super) fn start_put(&self, object: &str, data: Vec<u8>) -> JoinHandle<Result<()>> {
        let store = self.store.clone();
        let path = self.path(object);
        tokio::spawn(async move { store.put(&path, data.into()).await.map(drop).map_err(failed) })
    }

    pub(super) fn start_get(&self, object: &str, ranges: Vec<Range<u64>>) -> JoinHandle<Result<Vec<Bytes>>> {
        let bucket = self.clone();
        let object = object.to_owned();
        tokio::spawn(async move {
            let get = |range| bucket.get_whole_range(&object, range);
            coalesce_ranges(&ranges, get, OBJECT_STORE_COALESCE_DEFAULT).await
        })
    }

    /// `get_ranges` would panic on an object that has been cut short.
    async fn get_whole_range(&self, object: &str, range: Range<u64>) -> Result<Bytes> {
        let len = range.end - range.start;
        let data = self.store.get_range(&self.path(object), range).await.map_err(failed)?;
        if data.len() as u64 == len { Ok(data) } else { Err(damaged(object)) }
    }

    /// The key is used only if the name says that the manifest is encrypted.
    pub async fn manifest(&self, name: &str, key: &Key) -> Result<Manifest> {
        let (mut object, len) = self.get_checked(name, MAX_UNCHECKED).await?;
        if object.len() < len {
            object = self.get_checked(name, len).await?.0;
        }
        let name = name.to_owned();
        let key = key.clone();
        blocking(move || Manifest::decode(&name, &mut object, &key)).await
    }

    /// Checks an object against the hash in its name. Returns at most `keep` bytes of it, and its length.
    async fn get_checked(&self, name: &str, keep: usize) -> Result<(Vec<u8>, usize)> {
        let mut stream = match self.store.get(&self.path(name)).await {
            Err(object_store::Error::NotFound { .. }) => {
                return Err(error!(Other, "the bucket's object {name} is missing"));
            }
            reply => reply.map_err(failed)?.into_stream(),
        };
        let mut hash = Sha256::new();
        let mut kept = Vec::new();
        let mut len = 0;
        while let Some(data) = stream.next().await.transpose().map_err(failed)? {
            len += data.len();
            if len > MAX_MANIFEST {
                return Err(damaged(name));
            }
            if len <= keep {
                kept.extend_from_slice(&data);
            }
            hash.update(&data);
        }
        let is_intact = name.trim_end_matches(ENCRYPTED_SUFFIX).ends_with(&hex::encode(hash.finalize()));
        if is_intact { Ok((kept, len)) } else { Err(damaged(name)) }
    }
}
