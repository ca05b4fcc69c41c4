//! Assembles an image from its manifests, wherever its blobs are.

use super::documents::{self, Descriptor, ImageConfig, Manifest};
use super::layer::{Layer, Origin};
use crate::config::Config;
use crate::{Error, limits};

const MAX_INDEX_DEPTH: usize = 4;

pub(crate) struct Image {
    pub config: Config,
    pub layers: Vec<Layer>,
    /// Its `ONBUILD` instructions.
    pub triggers: Vec<String>,
}

impl Image {
    pub(super) fn new(config: ImageConfig, layers: Vec<Layer>) -> Result<Self, Error> {
        let triggers = config.triggers();
        limits::SETTINGS.check(triggers.iter().map(|trigger| trigger.len() as u64 + 1).sum())?;
        Ok(Self { config: config.into_config()?, layers, triggers })
    }
}

/// A store of the blobs that descriptors point to. [`read`] checks them against their digests.
pub(super) trait Blobs {
    fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error>;
    fn config(&self, descriptor: &Descriptor) -> Result<Vec<u8>, Error>;
    fn layer(&self, descriptor: &Descriptor) -> Result<Origin, Error>;
}

/// Follows indexes to the image for this platform.
pub(super) fn read(mut manifest: Manifest, blobs: &dyn Blobs) -> Result<Image, Error> {
    for _ in 0..MAX_INDEX_DEPTH {
        let Some(config) = &manifest.config else {
            let chosen = manifest.for_this_platform()?;
            manifest = documents::parse_checked(&blobs.manifest(chosen)?, &chosen.digest)?;
            continue;
        };
        limits::DOCUMENT.check(config.size)?;
        let config: ImageConfig = documents::parse_checked(&blobs.config(config)?, &config.digest)?;
        let descriptors = manifest.layers.unwrap_or_default();
        limits::LAYERS.check(descriptors.len() as u64)?;
        limits::CONTENTS.check(descriptors.iter().fold(0, |sum, layer| layer.size.saturating_add(sum)))?;
        let layer = |descriptor: &Descriptor| {
            descriptor.check_is_layer()?;
            Ok(Layer { digest: descriptor.digest.clone(), origin: blobs.layer(descriptor)? })
        };
        return Image::new(config, descriptors.iter().map(layer).collect::<Result<_, Error>>()?);
    }
    Err(Error::Image("its indexes are nested too deeply".into()))
}
