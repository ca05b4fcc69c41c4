//! Reads a Dockerfile from the disk.

use std::path::Path;

use super::dockerfile::Dockerfile;
use super::model::Recipe;
use super::parse;
use super::text::read_text;
use crate::Error;
use crate::error::{invalid, printable};

impl Dockerfile {
    /// Reads a Dockerfile, and the ignore file that is named after it.
    pub fn read(path: &Path) -> Result<Self, Error> {
        let text = read_text(path)?.ok_or_else(|| {
            Error::Recipe(format!("there is no {}; name the Dockerfile with -f", path.display()))
        })?;
        let name = printable(path.file_name().unwrap_or_default().as_encoded_bytes());
        let mut dockerfile = parse::dockerfile(&name, &text)?;
        dockerfile.recipe.ignore = read_text(&path.with_added_extension("dockerignore"))?;
        Ok(dockerfile)
    }
}

impl Recipe {
    /// Reads a Dockerfile, and the ignore file that is named after it. It refuses what a [`Step`](super::Step)
    /// can't hold, such as `RUN --mount` and `ONBUILD`.
    pub fn read(dockerfile: &Path) -> Result<Self, Error> {
        let Dockerfile { recipe, extras, .. } = Dockerfile::read(dockerfile)?;
        match extras.first_key_value() {
            Some((&line, _)) => Err(recipe.error_at(line)(invalid(
                "a Recipe can't hold this step; build the file with `airlock template build`",
            ))),
            None => Ok(recipe),
        }
    }
}
