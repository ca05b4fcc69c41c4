//! The state that all steps of a build share.

use std::cell::Cell;
use std::io::Write;
use std::path::PathBuf;

use crate::cache::Cache;
use crate::digest::Digest;
use crate::oci::{self, RegistrySettings, Sources};
use crate::{Error, Host};

/// Counts the steps that make layers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Tally {
    pub ran: u32,
    pub cached: u32,
}

pub(super) struct BuildEnv<'a> {
    pub host: &'a dyn Host,
    pub sources: Sources,
    pub registries: RegistrySettings,
    pub cache: Cache,
    pub scratch: PathBuf,
    pub tally: Cell<Tally>,
}

impl BuildEnv<'_> {
    pub(super) fn find(&self, reference: &str) -> Result<oci::Image, Error> {
        oci::find(reference, &self.sources, &self.registries, &self.cache, &self.scratch, self.host)
    }

    /// Makes a layer with `write`, and keeps it as a blob.
    pub(super) fn layer(
        &self,
        write: impl FnOnce(&mut dyn Write) -> Result<(), Error>,
    ) -> Result<Digest, Error> {
        let mut writer = self.cache.blob_writer()?;
        write(&mut writer)?;
        self.cache.commit(writer)
    }
}
