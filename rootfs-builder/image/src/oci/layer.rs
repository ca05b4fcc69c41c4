//! A layer, which is checked against its digest as it is applied.

use std::io::{self, Read};

use super::documents;
use crate::archive::{Form, compression};
use crate::cache::Cache;
use crate::digest::{Digest, Hashing};
use crate::error::{At, malformed};
use crate::region::Region;
use crate::root::Root;
use crate::{Error, Host, limits};

#[derive(Clone)]
pub(crate) struct Layer {
    pub digest: Digest,
    pub origin: Origin,
}

#[derive(Clone)]
pub(crate) enum Origin {
    /// A build step made it.
    Cache,
    /// The layer has this size, and its pull put it in the cache.
    Registry(u64),
    File(Region),
    /// The layer is from `docker save`, so its digest is of the uncompressed stream.
    Saved(Region),
}

impl Layer {
    pub(crate) fn apply(&self, root: &mut Root, cache: &Cache, host: &dyn Host) -> Result<(), Error> {
        let mut cached = None;
        let stream: Box<dyn Read> = match &self.origin {
            Origin::File(region) => Box::new(region.clone()),
            Origin::Saved(region) => compression::unpack(region.clone()).map_err(malformed)?,
            Origin::Cache | Origin::Registry(..) => {
                let path = cached.insert(cache.blob(&self.digest));
                Box::new(Region::open(path).at(path)?)
            }
        };
        let mut stream = Hashing::new(CancellableReader { inner: stream.take(limits::CONTENTS.max), host });
        let applied = compression::unpack(&mut stream).map_err(malformed);
        let applied = applied.and_then(|tar| root.unpack(tar, Form::Layer));
        // Damage explains a malformed stream better than the parser can.
        let is_whole = io::copy(&mut stream, &mut io::sink()).is_ok() && stream.digest() == self.digest;
        match (applied, cached) {
            _ if host.stopped() => Err(Error::Stopped),
            (Err(Error::Archive(why)), _) if is_whole => {
                Err(Error::Image(format!("the layer {} can't be applied: {why}", self.digest.short())))
            }
            (applied, _) if is_whole => applied,
            (_, None) => Err(documents::mismatch(&self.digest)),
            (_, Some(path)) => {
                std::fs::remove_file(&path).at(&path)?;
                let layer = self.digest.short();
                Err(Error::Image(format!(
                    "the cached layer {layer} was damaged, and is now gone; build again"
                )))
            }
        }
    }
}

/// A reader that fails once the build is stopped.
struct CancellableReader<'a, R> {
    inner: R,
    host: &'a dyn Host,
}

impl<R: Read> Read for CancellableReader<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.host.stopped() { Err(io::Error::other(Error::Stopped)) } else { self.inner.read(buffer) }
    }
}
