//! The step cache. A step's key is a hash of the root that it starts from, and of all else that it reads.

use airlock_protocol::archive::layer::Writer;
use serde::Serialize;

use super::copy::LayerOutput;
use super::env::{BuildEnv, Tally};
use super::owner;
use super::rootfs::Rootfs;
use crate::Error;
use crate::digest::Digest;
use crate::oci::{Layer, Origin};

pub(super) fn key(rootfs: &Rootfs, inputs: &impl Serialize) -> Digest {
    Digest::of_json(&(rootfs.id(), inputs))
}

/// A step that makes a layer.
pub(super) struct CachedStep<'a> {
    pub env: &'a BuildEnv<'a>,
    pub title: &'a str,
    pub no_cache: bool,
}

impl CachedStep<'_> {
    /// Adds the layer that is cached under `key`, if there is one.
    pub(super) fn reuse(&self, rootfs: &mut Rootfs, key: &Digest) -> Option<Digest> {
        let digest = self.env.cache.step(key).filter(|_| !self.no_cache)?;
        self.env.host.progress(&format!("{} (cached)", self.title));
        self.env.tally.update(|tally| Tally { cached: tally.cached + 1, ..tally });
        rootfs.push(Layer { digest: digest.clone(), origin: Origin::Cache });
        Some(digest)
    }

    /// Adds the step's layer: the cached one, or else what `make` gives.
    pub(super) fn step(
        &self,
        rootfs: &mut Rootfs,
        inputs: &impl Serialize,
        make: impl FnOnce(&mut Rootfs) -> Result<Digest, Error>,
    ) -> Result<Digest, Error> {
        let key = key(rootfs, inputs);
        if let Some(digest) = self.reuse(rootfs, &key) {
            return Ok(digest);
        }
        self.env.host.progress(self.title);
        self.env.tally.update(|tally| Tally { ran: tally.ran + 1, ..tally });
        let digest = make(rootfs)?;
        commit(self.env, rootfs, &key, &digest).map(|()| digest)
    }
}

/// The layer is applied first, so that one that can't be is never cached.
fn commit(env: &BuildEnv, rootfs: &mut Rootfs, key: &Digest, digest: &Digest) -> Result<(), Error> {
    rootfs.push(Layer { digest: digest.clone(), origin: Origin::Cache });
    rootfs.files(env)?;
    env.cache.commit_step(key, digest)
}

/// Makes the working folder if it is missing: for the root's user, or else for root.
pub(super) fn make_workdir(env: &BuildEnv, rootfs: &mut Rootfs, for_user: bool) -> Result<(), Error> {
    let folder = rootfs.config.workdir.clone();
    let user = if for_user { rootfs.config.user.clone() } else { "".into() };
    if folder == "/" {
        return Ok(());
    }
    let key = key(rootfs, &("workdir", &folder, &user));
    if let Some(digest) = env.cache.step(&key) {
        rootfs.push(Layer { digest, origin: Origin::Cache });
        return Ok(());
    }
    let target = rootfs.files(env)?;
    let owner = owner::find(&user, target, env.host)?;
    let digest = env.layer(|layer| {
        let mut output = LayerOutput::new(target, Writer::new(layer), Some(owner), None);
        output.make_folder(folder.as_bytes())?;
        output.finish()
    })?;
    commit(env, rootfs, &key, &digest)
}
