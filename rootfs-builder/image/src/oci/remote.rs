//! An image in a registry, read through the cache.

use std::rc::Rc;

use super::documents::{self, Descriptor};
use super::image::{self, Blobs, Image};
use super::layer::Origin;
use super::registry::{BlobRequest, Registry};
use crate::cache::Cache;
use crate::digest::Digest;
use crate::error::At;
use crate::{Error, Host};

pub(super) struct Remote<'a> {
    pub registry: Rc<Registry>,
    pub cache: &'a Cache,
    pub host: &'a dyn Host,
}

impl Remote<'_> {
    pub(super) fn image(&self) -> Result<Image, Error> {
        if let Some(digest) = self.registry.pinned_digest()? {
            return image::read(documents::parse(&self.manifest_by_digest(&digest)?)?, self);
        }
        let tag = self.registry.image_name();
        if let Some((digest, json)) = self.cache.tag(&tag)
            && self.registry.keeps_cached_tag(&digest, self.host)?
        {
            return image::read(documents::parse(&json)?, self);
        }
        let json = self.registry.manifest(None, self.host)?;
        // An image that can't be read must not replace the one that the tag has in the cache.
        let image = image::read(documents::parse(&json)?, self)?;
        self.cache.commit_tag(&tag, &self.cache.commit_document(&json)?)?;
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
        // The blob counts as used, even if this build never has to read it.
        self.cache.blob(&descriptor.digest);
        Ok(Origin::Registry(self.registry.clone(), descriptor.size))
    }
}
