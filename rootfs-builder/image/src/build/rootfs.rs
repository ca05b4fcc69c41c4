//! A root file system as a list of layers, which are applied only when its files are wanted.

use std::path::{Path, PathBuf};

use tempfile::{NamedTempFile, TempPath};

use super::env::BuildEnv;
use crate::digest::Digest;
use crate::error::At;
use crate::oci::{Image, Layer, Origin};
use crate::root::Root;
use crate::{Config, Error, Template, limits};

/// This is bumped when the same layers would give another image, or the same step another layer.
const VERSION: u32 = 1;

pub struct Rootfs {
    pub config: Config,
    /// The `ONBUILD` instructions, which run in a build that starts from this root.
    #[doc(hidden)]
    pub triggers: Vec<String>,
    /// A hash of the base and the layers.
    id: Digest,
    base: Option<PathBuf>,
    layers: Vec<Layer>,
    unpacked: Option<Unpacked>,
}

struct Unpacked {
    root: Root,
    file: TempPath,
    applied: usize,
}

impl Rootfs {
    /// Two roots have the same id only if their files are the same.
    pub fn id(&self) -> &str {
        self.id.hex()
    }

    pub(super) fn empty() -> Self {
        let config = Config { workdir: "/".into(), ..Config::default() };
        let id = Digest::of_json(&VERSION);
        Self { config, triggers: Vec::new(), id, base: None, layers: Vec::new(), unpacked: None }
    }

    pub(super) fn from_image(Image { config, layers, triggers }: Image) -> Self {
        let mut rootfs = Self { config, triggers, ..Self::empty() };
        layers.into_iter().for_each(|layer| rootfs.push(layer));
        rootfs
    }

    pub(super) fn from_template(Template { id, root, config }: Template) -> Self {
        Self { config, id: Digest::of_json(&(VERSION, id)), base: Some(root), ..Self::empty() }
    }

    pub(super) fn branch(&self) -> Self {
        let config = self.config.clone();
        let base = self.base.clone();
        let layers = self.layers.clone();
        Self { config, triggers: self.triggers.clone(), id: self.id.clone(), base, layers, unpacked: None }
    }

    pub(super) fn push(&mut self, layer: Layer) {
        self.id = Digest::of_json(&(&self.id, &layer.digest));
        self.layers.push(layer);
    }

    /// Returns the root with every layer applied.
    pub(super) fn files(&mut self, env: &BuildEnv) -> Result<&mut Root, Error> {
        let unpacked = self.unpack(env)?;
        Ok(&mut self.unpacked.insert(unpacked).root)
    }

    pub(super) fn write(mut self, env: &BuildEnv, out: &Path) -> Result<(), Error> {
        let Unpacked { root, file, .. } = self.unpack(env)?;
        root.finish()?;
        file.persist(out).map_err(Into::into).at(out)
    }

    fn unpack(&mut self, env: &BuildEnv) -> Result<Unpacked, Error> {
        let BuildEnv { host, cache, scratch, .. } = env;
        let count = self.layers.len();
        limits::LAYERS.check(count as u64)?;
        let mut unpacked = match self.unpacked.take() {
            Some(unpacked) => unpacked,
            None => {
                let file = NamedTempFile::new_in(scratch).at(scratch)?.into_temp_path();
                let root = match &self.base {
                    Some(base) => Root::copy(base, &file, cache.budget.clone())?,
                    None => Root::create(&file)?.within(cache.budget.clone()),
                };
                Unpacked { root, file, applied: 0 }
            }
        };
        for (index, layer) in self.layers.iter().enumerate().skip(unpacked.applied) {
            if !matches!(layer.origin, Origin::Cache) {
                host.progress(&format!("{}: unpacking", self.describe(index)));
            }
            layer.apply(&mut unpacked.root, cache, *host)?;
        }
        unpacked.applied = count;
        Ok(unpacked)
    }

    fn describe(&self, index: usize) -> String {
        let count = self.layers.iter().filter(|layer| !matches!(layer.origin, Origin::Cache)).count();
        format!("layer {}/{count} {}", index + 1, self.layers[index].digest.short())
    }
}
