//! The options of one build.

use std::collections::BTreeMap;
use std::path::PathBuf;

/// How to follow a [`Recipe`](crate::Recipe).
#[derive(Clone, Debug, Default)]
pub struct Inputs {
    /// The folder that `COPY` reads.
    pub context: PathBuf,
    pub args: BTreeMap<String, String>,
    /// The build ends with this stage, or by default with the last.
    pub target: Option<String>,
    /// Every step runs again, even if it is cached.
    pub no_cache: bool,
}
