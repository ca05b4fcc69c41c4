//! The kernel that an image gets: Debian's, or one that the operator names.

use std::path::{Path, PathBuf};
use std::{fs, io};

use airlock_common::error::{Context, Result};
use airlock_common::files;
use airlock_common::home::{Folder, Home};
use airlock_image::{self as builder, KERNEL_FILE, MODULES_FILE, ROOT_FILE};
use tempfile::TempDir;

use super::builtin::BuiltIn;
use super::debian::DebianBuilder;
use crate::image;

const KERNEL_RECIPE: &str = "kernel-2";
/// This image has the kernel and its modules too, while something else keeps it.
const OLDER_BASE_RECIPE: &str = "base-1";

/// The images that have Debian's kernel. They are slow to make, and need no record.
pub fn debian_images(home: &Home) -> impl Iterator<Item = String> {
    let recipes = [KERNEL_RECIPE.into()].into_iter().chain(BuiltIn::ALL.map(BuiltIn::recipe));
    recipes.filter_map(|recipe: String| image::find_by_recipe(home, &recipe))
}

/// A folder with a kernel and its modules.
pub struct Kernel {
    pub id: String,
    pub folder: PathBuf,
    /// This root image has the modules that load on demand.
    pub modules: Option<PathBuf>,
    _scratch: Option<TempDir>,
}

impl Kernel {
    /// Finds Debian's, or fetches it into an image whose root has only the modules.
    pub fn debian(debian: &DebianBuilder) -> Result<Self> {
        let home = &debian.vms.home;
        let fetch = || {
            let out = home.scratch()?;
            let scratch = home.scratch()?;
            let fetching = "fetching the kernel";
            debian.with_build(|build| build.kernel(out.path(), scratch.path())).context(fetching)?;
            image::add_built(home, out.path(), KERNEL_RECIPE).context(fetching)
        };
        let found = debian_images(home).next().or_else(|| image::find_by_recipe(home, OLDER_BASE_RECIPE));
        let id = found.map_or_else(fetch, Ok)?;
        let folder = home.entry(Folder::Images, &id);
        Ok(Self { modules: Some(folder.join(ROOT_FILE)), folder, id, _scratch: None })
    }

    pub fn copy(home: &Home, path: &Path) -> Result<Self> {
        let scratch = home.scratch()?;
        let copying = "--kernel";
        builder::copy_kernel(path, scratch.path()).context(copying)?;
        files::share_all(scratch.path()).context(copying)?;
        let id = image::hash(scratch.path(), &[KERNEL_FILE, MODULES_FILE]).context(copying)?;
        Ok(Self { id, folder: scratch.path().into(), modules: None, _scratch: Some(scratch) })
    }

    pub fn link_into(&self, folder: &Path) -> io::Result<()> {
        let link = |file| fs::hard_link(self.folder.join(file), folder.join(file));
        [KERNEL_FILE, MODULES_FILE].into_iter().try_for_each(link)
    }
}
