//! The `[cluster]` table.

use std::net::SocketAddr;
use std::path::PathBuf;

use serde::Deserialize;

use super::Time;

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Cluster {
    pub node: String,
    /// Where other nodes reach this one.
    pub listen: SocketAddr,
    /// Tells clusters apart that share an etcd or a bucket.
    pub name: Option<String>,
    pub lease: Option<Time>,
    /// Every node has this folder of a shared file system, and keeps keys' volumes in it.
    pub volumes: Option<PathBuf>,
    pub etcd: Etcd,
    pub bucket: Bucket,
}

#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Etcd {
    pub endpoints: Vec<String>,
    pub ca_file: Option<PathBuf>,
    /// A client certificate and its key.
    pub identity_file: Option<PathBuf>,
    pub user: Option<String>,
    pub password: Option<String>,
}

#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Bucket {
    pub name: String,
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub access_key: Option<String>,
    pub secret_key: Option<String>,
    pub encrypt: Option<bool>,
}
