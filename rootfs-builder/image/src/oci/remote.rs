//! An image in a registry, read through the cache.

use std::collections::HashSet;

use super::documents::{self, Descriptor};
use super::image::{self, Blobs, Image};
use super::layer::{Layer, Origin};
use super::registry::{BlobRequest, Registry};
use crate::cache::Cache;
use crate::digest::Digest;
use crate::error::At;
use crate::{Error, Host};

pub(super) struct Remote<'a> {
    pub registry: Registry,
    pub cache: &'a Cache,
    pub host: &'a dyn Host,
}

impl Remote<'_> {
    pub(super) fn image(&self) -> Result<Image, Error> {
        if let Some(digest) = self.registry.pinned_digest()? {
            return self.pull(&self.manifest_by_digest(&digest)?);
        }
        let tag = self.registry.image_name();
        if let Some((digest, json)) = self.cache.tag(&tag)
            && self.registry.keeps_cached_tag(&digest, self.host)?
        {
            return self.pull(&json);
        }
        let json = self.registry.manifest(None, self.host)?;
        // An image that can't be pulled whole must not replace the one that the tag has in the cache.
        let image = self.pull(&json)?;
        self.cache.commit_tag(&tag, &self.cache.commit_document(&json)?)?;
        Ok(image)
    }

    /// Every layer is pulled, even if the build will not read it. A root is known by its layers' digests, so
    /// otherwise a manifest that merely lists them would get the root that another owner built.
    fn pull(&self, manifest: &[u8]) -> Result<Image, Error> {
        let image = image::read(documents::parse(manifest)?, self)?;
        let mut missing = Vec::new();
        let mut seen = HashSet::new();
        for (index, Layer { digest, origin }) in image.layers.iter().enumerate() {
            if let Origin::Registry(size) = *origin
                && seen.insert(digest)
                && !self.cache.blob(digest).exists()
            {
                let name = format!("layer {}/{} {}", index + 1, image.layers.len(), digest.short());
                missing.push(BlobRequest { digest, size, name });
            }
        }
        self.registry.download(&missing, self.cache, self.host)?;
        Ok(image)
    }

    fn manifest_by_digest(&self, digest: &Digest) -> Result<Vec<u8>, Error> {
        if let Some(cached) = self.cache.document(digest) {
            return Ok(cached);
        }
        let json = self.registry.manifest(Some(digest), self.host)?;
        self.cache.commit_document(&json).map(|_| json)
    }
}

impl Blobs for Remote<'_> {
    fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error> {
        self.manifest_by_digest(&descriptor.digest)
    }

    fn config(&self, Descriptor { digest, size, .. }: &Descriptor) -> Result<Vec<u8>, Error> {
        if let Some(cached) = self.cache.document(digest) {
            return Ok(cached);
        }
        let blob = BlobRequest { digest, size: *size, name: "the configuration".into() };
        self.registry.download(&[blob], self.cache, self.host)?;
        let path = self.cache.blob(digest);
        std::fs::read(&path).at(&path)
    }

    fn layer(&self, descriptor: &Descriptor) -> Result<Origin, Error> {
        Ok(Origin::Registry(descriptor.size))
    }
}
