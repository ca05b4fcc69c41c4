//! Finds an image: its configuration, and where its layers are.

mod credentials;
mod documents;
mod image;
mod layer;
mod local;
mod registry;
mod remote;
mod sources;

use std::path::Path;
use std::rc::Rc;

use airlock_protocol::image_source::split_local;

pub(crate) use self::image::Image;
pub(crate) use self::layer::{Layer, Origin};
use self::local::Local;
pub(crate) use self::registry::BlobRequest;
use self::registry::Registry;
pub use self::registry::registry_of;
use self::remote::Remote;
pub use self::sources::Sources;
use crate::cache::Cache;
use crate::error::printable;
use crate::{Error, Host};

pub(crate) fn find(
    reference: &str,
    sources: &Sources,
    cache: &Cache,
    scratch: &Path,
    host: &dyn Host,
) -> Result<Image, Error> {
    let found = match split_local(reference) {
        Some(_) if !sources.this_host => Err(Error::Image("files on this host can't be used".into())),
        Some((_, place)) => Local::open(place, scratch).and_then(|(local, tag)| local.image(tag)),
        None => Registry::connect(reference, sources, host).and_then(|(registry, manifest)| {
            image::read(manifest, &Remote { registry: Rc::new(registry), cache, host })
        }),
    };
    found.map_err(|error| match error {
        Error::Image(why) | Error::Archive(why) => Error::Image(format!("{}: {why}", printable(reference))),
        other => other,
    })
}
