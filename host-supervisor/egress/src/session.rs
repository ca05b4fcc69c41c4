//! The state that all of one VM's connections and lookups share.

use std::net::SocketAddrV4;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use airlock_common::locks::lock;
use tokio::sync::Semaphore;

use crate::audit::Entry;
use crate::egress::Egress;
use crate::names::Names;
use crate::policy::{Destination, Target};
use crate::rate_limit::DnsRateLimiter;

pub const MAX_REQUESTS: usize = 512;
pub const MAX_BUFFERED_BYTES: usize = 64 << 20;
/// More connections than this keep a guest busy with small buffers too.
const MAX_LARGE_BUFFERS: usize = 8;

pub struct Session {
    pub egress: Arc<Egress>,
    pub names: Mutex<Names>,
    pub dns_limiter: DnsRateLimiter,
    /// This bounds inspected requests, since one HTTP/2 connection carries many.
    pub requests: Arc<Semaphore>,
    /// This bounds the bytes of bodies that are held to be signed.
    pub buffered: Arc<Semaphore>,
    /// This bounds the connections that have a large send buffer.
    pub large_buffers: Semaphore,
}

impl Session {
    pub fn new(egress: Arc<Egress>, names_file: PathBuf) -> Self {
        let requests = Arc::new(Semaphore::new(MAX_REQUESTS));
        Self {
            egress,
            names: Mutex::new(Names::open(names_file)),
            dns_limiter: DnsRateLimiter::default(),
            requests,
            buffered: Arc::new(Semaphore::new(MAX_BUFFERED_BYTES)),
            large_buffers: Semaphore::new(MAX_LARGE_BUFFERS),
        }
    }

    /// Maps a synthetic IP back to its name.
    pub fn destination(&self, to: SocketAddrV4) -> Destination {
        let name = lock(&self.names).name_at(*to.ip()).map(|name| Target::Name(name.into()));
        Destination { target: name.unwrap_or(Target::Address((*to.ip()).into())), port: to.port() }
    }

    pub fn record(&self, entry: Entry) {
        self.egress.audit.record(entry);
    }
}
