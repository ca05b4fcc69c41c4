//! An image: a kernel, its boot modules and a read-only root. Its id is a hash of the three.

use std::path::{Path, PathBuf};
use std::{fs, io};

use airlock_common::error::{Error, ErrorKind};
use airlock_common::files;
use airlock_common::home::{Folder, Home};
use airlock_image::{KERNEL_FILE, MODULES_FILE, ROOT_FILE};
use sha2::{Digest, Sha256};

pub const FILES: [&str; 3] = [KERNEL_FILE, MODULES_FILE, ROOT_FILE];
/// This file names the recipe of an image that was built here.
const RECIPE_FILE: &str = "recipe";

pub(crate) fn root(home: &Home, image: &str) -> PathBuf {
    home.entry(Folder::Images, image).join(ROOT_FILE)
}

/// The image that was made by this recipe, if it is still here.
pub(crate) fn find_by_recipe(home: &Home, recipe: &str) -> Option<String> {
    let stated = |id: &String| fs::read_to_string(home.entry(Folder::Images, id).join(RECIPE_FILE));
    home.ids(Folder::Images).into_iter().find(|id| stated(id).is_ok_and(|stated| stated == recipe))
}

/// Adds an image that was built here, with a note of its recipe.
pub(crate) fn add_built(home: &Home, folder: &Path, recipe: &str) -> io::Result<String> {
    fs::write(folder.join(RECIPE_FILE), recipe).and_then(|()| add(home, folder))
}

/// Moves a folder with an image's files into the home, unless that image is there already.
pub fn add(home: &Home, folder: &Path) -> io::Result<String> {
    let id = hash(folder, &FILES)?;
    let destination = home.entry(Folder::Images, &id);
    match (!destination.exists()).then(|| files::commit(folder, &destination)) {
        // Otherwise another build has just added it.
        Some(Err(error)) if error.kind() != io::ErrorKind::DirectoryNotEmpty => Err(error),
        _ => Ok(id),
    }
}

pub(crate) fn hash(folder: &Path, names: &[&str]) -> io::Result<String> {
    let hashes =
        names.iter().map(|name| files::sha256(&folder.join(name))).collect::<io::Result<String>>()?;
    Ok(hex::encode(&Sha256::digest(hashes)[..16]))
}

pub fn from_builder(error: airlock_image::Error) -> Error {
    use airlock_image::Error::*;
    let kind = match &error {
        DiskFull { .. } => ErrorKind::Exhausted,
        Stopped => ErrorKind::Refused,
        Image(_) | Recipe(_) | Line { .. } | Archive(_) | Kernel(_) => ErrorKind::Invalid,
        _ => ErrorKind::Other,
    };
    Error::new(kind, error.to_string())
}
