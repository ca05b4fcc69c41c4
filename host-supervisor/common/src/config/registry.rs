//! The `[registry]` table: how images are pulled.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Registry {
    pub ca_files: Vec<PathBuf>,
    pub plain_http: Vec<String>,
    /// These are by registry, in the order that they are tried.
    pub mirrors: BTreeMap<String, Vec<String>>,
    pub mirrors_only: bool,
    /// A key's pull may reach only public addresses.
    pub block_private: bool,
    /// A key's pull may reach these hosts, whatever their addresses are.
    pub open_to_keys: Vec<String>,
    /// Any pull may use the operator's login for these hosts, if it has none of its own.
    pub shared_logins: Vec<String>,
    /// The Docker config that has the shared logins, if not the supervisor's own.
    pub docker_config: Option<PathBuf>,
}
