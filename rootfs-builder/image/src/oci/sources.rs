//! The places that a caller lets images come from.

use std::path::PathBuf;

/// Where images may come from. The default is anonymous HTTPS, and nothing of this host's.
#[derive(Clone, Debug, Default)]
pub struct Sources {
    /// Allows layouts and archives on this host, and registries on its loopback.
    pub this_host: bool,
    /// Docker's `config.json`, for its logins.
    pub docker_config: Option<PathBuf>,
    /// Registries, as `HOST[:PORT]`, that may use plain HTTP.
    pub plain_http: Vec<String>,
    /// PEM files of roots to trust beside the system's.
    pub ca_files: Vec<PathBuf>,
}
