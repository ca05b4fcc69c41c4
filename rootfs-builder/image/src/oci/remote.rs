//! The blobs of an image in a registry, read through the cache.

use std::rc::Rc;

use super::documents::Descriptor;
use super::image::Blobs;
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

impl Blobs for Remote<'_> {
    fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error> {
        self.registry.manifest(&descriptor.digest, self.host)
    }

    fn config(&self, Descriptor { digest, size, .. }: &Descriptor) -> Result<Vec<u8>, Error> {
        let path = self.cache.blob(digest);
        if let Some(cached) = std::fs::read(&path).ok().filter(|bytes| Digest::of(bytes) == *digest) {
            return Ok(cached);
        }
        let blob = BlobRequest { digest, size: *size, name: "the configuration".into() };
        self.registry.download(&[blob], self.cache, self.host)?;
        std::fs::read(&path).at(&path)
    }

    fn layer(&self, descriptor: &Descriptor) -> Result<Origin, Error> {
        // The blob counts as used, even if this build never has to read it.
        self.cache.blob(&descriptor.digest);
        Ok(Origin::Registry(self.registry.clone(), descriptor.size))
    }
}
