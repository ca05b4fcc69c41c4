//! The `egress` table of `config.toml`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

/// The gateway checks these further.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Egress {
    pub ca_files: Vec<PathBuf>,
    pub deny: Vec<String>,
    pub private: Vec<String>,
    pub plain: Vec<String>,
    pub dns: Vec<String>,
    pub proxy: Option<String>,
    pub hosts: BTreeMap<String, String>,
    pub profiles: BTreeMap<String, Vec<String>>,
}
