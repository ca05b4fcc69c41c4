//! The `[registry]` table: how images are pulled.

use std::path::PathBuf;

use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Registry {
    pub ca_files: Vec<PathBuf>,
    pub plain_http: Vec<String>,
}
