//! A Dockerfile: a recipe, and what its instructions say that a recipe has no place for.
//!
//! Programs match on [`Action`](super::Action) and write [`Copy`](super::Copy) as a literal, so neither can grow.

use std::collections::BTreeMap;

use super::model::Recipe;
use super::mount::MountFlag;
use super::word::Word;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Dockerfile {
    pub recipe: Recipe,
    /// The key is a step's line. Most steps have no entry.
    pub(crate) extras: BTreeMap<usize, Extras>,
    /// The `ONBUILD` steps of its bases are left out.
    pub(crate) skips_triggers: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Extras {
    /// `RUN --mount`.
    pub mounts: Vec<MountFlag>,
    /// `RUN --network=none`.
    pub offline: bool,
    /// `COPY --parents`.
    pub parents: bool,
    /// `--exclude`, which takes no variables.
    pub excludes: Vec<String>,
    /// `ADD --checksum`.
    pub checksum: Option<Word>,
    /// `ADD --unpack`. Without it, only an archive in the context is unpacked.
    pub unpack: Option<bool>,
    /// The instruction after `ONBUILD`, as `parse::trigger` reads it.
    pub trigger: Option<String>,
    /// The step runs again, even if it is cached.
    pub no_cache: bool,
    /// A `COPY` leaves the owner and mode of each folder that exists.
    pub keeps_folders: bool,
}

impl Dockerfile {
    /// Takes an SDK's steps, which have no context that an `ONBUILD` could expect, and copy as E2B's builder does.
    /// From the line `forced` on, they don't use the cache.
    pub fn of_sdk(recipe: Recipe, forced: Option<usize>) -> Self {
        let lines = recipe.stages.iter().flat_map(|stage| &stage.steps).map(|step| step.line);
        let extras = lines.map(|line| {
            let no_cache = forced.is_some_and(|first| line >= first);
            (line, Extras { no_cache, keeps_folders: true, ..Extras::default() })
        });
        Self { extras: extras.collect(), recipe, skips_triggers: true }
    }
}
