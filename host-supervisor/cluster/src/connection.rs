//! Sets a node up from its config, before there is a supervisor.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use airlock_common::config::{Config, Place};
use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;
use airlock_common::{ids, key_files};
use airlock_core::remote::Remote;

use super::bucket::Bucket;
use super::etcd::Etcd;
use super::peers::Peers;
use super::records::SharedRecords;
use super::storage::Storage;

const IDENTITY_FILE: &str = "node-id";
const DEFAULT_NAME: &str = "airlock";
const DEFAULT_LEASE: Duration = Duration::from_secs(20);
const MIN_LEASE: Duration = Duration::from_secs(2);

/// The clients of etcd, the bucket and the other nodes.
pub struct Connection {
    pub(crate) records: Arc<SharedRecords>,
    pub(crate) storage: Arc<Storage>,
    pub(crate) peers: Peers,
    pub(crate) address: SocketAddr,
    /// This tells the home from another that has been given the same node's name.
    pub(crate) identity: String,
    pub(crate) lease: Duration,
}

impl Connection {
    /// Returns `None` if the config names no cluster. It makes no request yet.
    pub fn open(home: &Home) -> Result<Option<Self>> {
        // Elsewhere a bad config fails only what needs it. A node must not start unfenced.
        let settings = match Config::load(home) {
            Err(error) if home.path().join(IDENTITY_FILE).exists() => return Err(error),
            config => config.unwrap_or_default().cluster,
        };
        let Some(settings) = settings else { return Ok(None) };
        let name = settings.name.as_deref().unwrap_or(DEFAULT_NAME);
        ids::check_name(name).context(Place(home, &["cluster", "name"]))?;
        ids::check_name(&settings.node).context(Place(home, &["cluster", "node"]))?;
        if settings.listen.ip().is_unspecified() || settings.listen.port() == 0 {
            let place = Place(home, &["cluster", "listen"]);
            return Err(error!(Invalid, "{place}: give an address and a port that other nodes can reach"));
        }
        let etcd = Etcd::new(home, &settings.etcd, name).context(Place(home, &["cluster", "etcd"]))?;
        let identity = key_files::load_or_create_in(home.path(), IDENTITY_FILE, || Ok(ids::new().into()))?;
        let records = Arc::new(SharedRecords::new(etcd, &settings.node));
        let peers = Peers::open(home)?;
        let bucket = Bucket::new(&settings.bucket, name).context(Place(home, &["cluster", "bucket"]))?;
        let encrypt = settings.bucket.encrypt.unwrap_or(true);
        Ok(Some(Self {
            storage: Arc::new(Storage::new(home.clone(), records.clone(), bucket, encrypt)?),
            records,
            peers,
            address: settings.listen,
            identity: String::from_utf8_lossy(&identity).into(),
            lease: settings.lease.map_or(DEFAULT_LEASE, |lease| lease.0).max(MIN_LEASE),
        }))
    }

    pub fn remote(&self) -> Remote {
        Remote {
            node: self.records.node.clone(),
            records: self.records.clone(),
            storage: self.storage.clone(),
            fence: self.records.fence.clone(),
        }
    }
}
