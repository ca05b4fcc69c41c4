//! The limits on what an image may cost the host. docs/limits.md states them.

use std::fs::File;
use std::io;

use crate::Error;

pub(crate) const LAYERS: Limit = Limit { max: 1000, what: "1,000 layers" };
/// These three count all layers together, with what later ones remove.
pub(crate) const CONTENTS: Limit = Limit { max: 256 << 30, what: "256 GiB of files" };
pub(crate) const NAMES: Limit = Limit { max: 5_000_000, what: "5,000,000 files" };
pub(crate) const METADATA: Limit = Limit { max: 512 << 20, what: "512 MiB of paths, links and xattrs" };
pub(crate) const DOCUMENT: Limit = Limit { max: 16 << 20, what: "16 MiB in a manifest or configuration" };
pub(crate) const SETTINGS: Limit = Limit { max: 1 << 20, what: "1 MiB of variables and commands" };
/// Each substitution counts as its value's length times its pattern's.
pub(crate) const MATCHING: Limit =
    Limit { max: 1 << 25, what: "32 million steps of matching patterns in a stage" };

/// This much stays free on the host's disk, where running guests would otherwise meet errors.
const HEADROOM: u64 = 32 << 20;

pub(crate) struct Limit {
    pub max: u64,
    what: &'static str,
}

impl Limit {
    pub(crate) fn check(&self, amount: u64) -> Result<(), Error> {
        if amount > self.max {
            return Err(Error::Image(format!("the image is over the limit of {}", self.what)));
        }
        Ok(())
    }
}

pub(crate) fn ensure_space(beside: &File, bytes: usize) -> io::Result<()> {
    let space = rustix::fs::fstatvfs(beside)?;
    // Some file systems report no size at all.
    let full = space.f_blocks > 0 && space.f_bavail.saturating_mul(space.f_frsize) < bytes as u64 + HEADROOM;
    if full { Err(rustix::io::Errno::NOSPC.into()) } else { Ok(()) }
}
