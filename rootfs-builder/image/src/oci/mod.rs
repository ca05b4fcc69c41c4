//! Finds an image: its configuration, and where its layers are.

mod documents;
mod image;
mod layer;
mod local;
mod names;
mod registry;
mod remote;
mod settings;
mod sources;

use std::path::Path;

use airlock_protocol::image_source::split_local;

pub(crate) use self::image::Image;
pub(crate) use self::layer::{Layer, Origin};
use self::local::Local;
pub use self::names::registry_of;
use self::registry::Registry;
use self::remote::Remote;
pub use self::settings::RegistrySettings;
pub use self::sources::Sources;
use crate::cache::Cache;
use crate::error::printable;
use crate::{Error, Host};

pub(crate) fn find(
    reference: &str,
    sources: &Sources,
    settings: &RegistrySettings,
    cache: &Cache,
    scratch: &Path,
    host: &dyn Host,
) -> Result<Image, Error> {
    let found = match split_local(reference) {
        Some(_) if !sources.this_host => Err(Error::Image("files on this host can't be used".into())),
        Some((_, place)) => Local::open(place, scratch).and_then(|(local, tag)| local.image(tag)),
        None => Registry::new(reference, sources, settings)
            .and_then(|registry| Remote { registry, cache, host }.image()),
    };
    found.map_err(|error| match error {
        Error::Image(why) | Error::Archive(why) => Error::Image(format!("{}: {why}", printable(reference))),
        other => other,
    })
}
