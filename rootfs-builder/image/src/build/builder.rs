//! The entry point for building a root from an image or a recipe.

use std::cell::Cell;
use std::path::Path;
use std::sync::Arc;

use super::env::{BuildEnv, Tally};
use super::inputs::Inputs;
use super::rootfs::Rootfs;
use super::{layers, stages};
use crate::cache::Cache;
use crate::{Budget, Dockerfile, Error, Host, Recipe, RegistrySettings, Sources, kernel};

pub struct Builder<'a> {
    pub(super) env: BuildEnv<'a>,
}

impl<'a> Builder<'a> {
    /// Builds may share the folder `cache`. The folder `scratch` must exist.
    pub fn new(host: &'a dyn Host, sources: Sources, cache: &Path, scratch: &Path) -> Result<Self, Error> {
        let env = BuildEnv {
            host,
            sources,
            registries: RegistrySettings::default(),
            cache: Cache::open(cache)?,
            scratch: scratch.into(),
            tally: Cell::default(),
        };
        Ok(Self { env })
    }

    /// Takes `REGISTRY/NAME:TAG`, `NAME@DIGEST`, or `oci:`, `oci-archive:` or `docker-archive:` and a path.
    pub fn image(&self, reference: &str) -> Result<Rootfs, Error> {
        let mut rootfs = Rootfs::from_image(self.env.find(reference)?);
        layers::make_workdir(&self.env, &mut rootfs, false)?;
        Ok(rootfs)
    }

    pub fn recipe(&self, recipe: &Recipe, inputs: &Inputs) -> Result<Rootfs, Error> {
        self.dockerfile(&Dockerfile { recipe: recipe.clone(), ..Dockerfile::default() }, inputs)
    }

    #[doc(hidden)]
    pub fn dockerfile(&self, dockerfile: &Dockerfile, inputs: &Inputs) -> Result<Rootfs, Error> {
        stages::build(&self.env, dockerfile, inputs)
    }

    /// Writes the root image. `out` must be on the file system that `scratch` is on.
    pub fn write(&self, rootfs: Rootfs, out: &Path) -> Result<(), Error> {
        rootfs.write(&self.env, out)
    }

    pub fn tally(&self) -> Tally {
        self.env.tally.get()
    }

    /// Returns the names of the cache's files that the same build would look for again.
    pub fn cache_files(&self) -> Vec<String> {
        self.env.cache.used()
    }
}

/// Gives the builder mirrors and shared logins. It is no method, since those are part of the public API.
pub fn set_registries(builder: &mut Builder, settings: RegistrySettings) {
    builder.env.registries = settings;
}

/// Charges all that the builder writes to a budget.
pub fn set_budget(builder: &mut Builder, budget: Arc<dyn Budget>) {
    builder.env.cache.budget = Some(budget);
}

/// Does what [`Builder::write`] does, and adds the kernel's modules from the root image `modules`.
pub fn write_with_modules(
    builder: &Builder,
    mut rootfs: Rootfs,
    modules: &Path,
    out: &Path,
) -> Result<(), Error> {
    kernel::add_modules(rootfs.files(&builder.env)?, modules)?;
    builder.write(rootfs, out)
}
