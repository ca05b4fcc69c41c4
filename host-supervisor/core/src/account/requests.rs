//! What each owner's requests cost: how often they come, what they write, and what they hold while open.
//!
//! `quota.requests` is a rate for the control plane alone. Commands, files and ports have no rate, only a bound
//! on how many are open, so they read no config and take no lock that another owner waits for.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError, RwLock};
use std::time::{Duration, Instant};

use airlock_common::config::Config;
use airlock_common::error::{Error, Result, error};
use airlock_common::home::Home;
use airlock_common::locks::lock;
use airlock_common::refusal::Refusal;
use airlock_common::token_bucket::{Rate, TokenBucket};
use airlock_common::units::{self, MIB};

/// An owner who has been quiet may use this many seconds of its rate at once.
const BURST_SECONDS: u64 = 10;
/// Each request that the quota allows also allows this many bytes of records to be written.
const WRITE_BYTES_PER_REQUEST: u64 = 1 << 10;
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);
/// This is for each owner and [`RequestKind`].
const MAX_OPEN: u64 = 4096;
const MAX_BUFFERED: u64 = 256 * MIB;
/// A request may always hold this much, so an owner whose buffers are full can still kill a sandbox.
pub const SMALL_BUFFER: usize = 16 << 10;

/// Each kind is counted apart, so that a web app's visitors can't lock its owner out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RequestKind {
    Control,
    /// A command, or a call for files.
    Guest,
    Port,
    /// A watch that stays open between polls.
    Watcher,
}

/// One owner's figures, on this node.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct RequestCounts {
    /// This leaves out those that another node passed on.
    pub received: u64,
    pub refused: u64,
    pub open: u64,
    pub buffered_bytes: u64,
}

type CountNodes = Box<dyn Fn() -> usize + Send + Sync>;

/// Where rates come from.
struct Settings {
    home: Home,
    count_nodes: OnceLock<CountNodes>,
}

/// Every owner's requests.
pub struct Requests {
    settings: Arc<Settings>,
    by_owner: RwLock<HashMap<String, Arc<OwnerRequests>>>,
}

impl Requests {
    pub(crate) fn new(home: Home) -> Self {
        let settings = Arc::new(Settings { home, count_nodes: OnceLock::new() });
        Self { settings, by_owner: RwLock::default() }
    }

    /// From now on this node allows an equal share of each rate.
    pub(crate) fn share_among(&self, count_nodes: CountNodes) {
        let _ = self.settings.count_nodes.set(count_nodes);
    }

    /// The caller must know that the owner exists, since its entry stays.
    pub fn of(&self, owner: &str) -> Arc<OwnerRequests> {
        if let Some(known) = self.by_owner.read().unwrap_or_else(PoisonError::into_inner).get(owner) {
            return known.clone();
        }
        let new = || OwnerRequests {
            owner: owner.into(),
            settings: self.settings.clone(),
            rates: Mutex::default(),
            open: Default::default(),
            buffered: AtomicU64::default(),
            received: AtomicU64::default(),
            refused: AtomicU64::default(),
        };
        let mut by_owner = self.by_owner.write().unwrap_or_else(PoisonError::into_inner);
        by_owner.entry(owner.into()).or_insert_with(|| Arc::new(new())).clone()
    }

    pub fn counts(&self) -> BTreeMap<String, RequestCounts> {
        let by_owner = self.by_owner.read().unwrap_or_else(PoisonError::into_inner);
        by_owner.iter().map(|(owner, requests)| (owner.clone(), requests.counts())).collect()
    }
}

#[derive(Default)]
struct Rates {
    loaded_at: Option<Instant>,
    /// This node's share of the quota. The operator has none.
    per_second: Option<u64>,
    requests: TokenBucket,
    written_bytes: TokenBucket,
}

impl Rates {
    fn rate(&self, tokens_per_request: u64) -> Rate {
        let per_second = self.per_second.unwrap_or(0).saturating_mul(tokens_per_request);
        Rate { per_second, burst: per_second.saturating_mul(BURST_SECONDS) }
    }
}

pub struct OwnerRequests {
    owner: String,
    settings: Arc<Settings>,
    rates: Mutex<Rates>,
    open: [AtomicU64; 4],
    buffered: AtomicU64,
    received: AtomicU64,
    refused: AtomicU64,
}

impl OwnerRequests {
    pub fn count_received(&self) {
        self.received.fetch_add(1, Relaxed);
    }

    /// Takes a request from the rate. One whose `cost` is more than is left puts later ones off.
    pub fn take(&self, cost: u64) -> Result<()> {
        let now = Instant::now();
        let mut rates = self.rates(now);
        if rates.per_second == Some(0) {
            self.refused.fetch_add(1, Relaxed);
            let text = "this key's quota for requests is 0; waiting won't help, so ask the operator";
            return Err(Refusal::QuotaFull(text.into()).into_error());
        }
        let rate = rates.rate(1);
        rates.requests.try_take(rate, now).map_err(|wait| {
            let text = format!("this key's quota for requests is {} a second on this host", rate.per_second);
            self.refuse(&text, wait)
        })?;
        rates.requests.reserve(rate, cost.saturating_sub(1), now);
        Ok(())
    }

    /// Refuses a write that can wait, while earlier ones have used the rate up.
    pub(crate) fn check_write_rate(&self) -> Result<()> {
        let now = Instant::now();
        let mut rates = self.rates(now);
        let rate = rates.rate(WRITE_BYTES_PER_REQUEST);
        match rates.written_bytes.reserve(rate, 0, now) {
            Duration::ZERO => Ok(()),
            wait => {
                let text = format!(
                    "this key's quota for requests lets it write {} of records a second on this host, and each \
                     change writes a whole record; use less metadata",
                    units::size(rate.per_second)
                );
                Err(self.refuse(&text, wait))
            }
        }
    }

    pub(crate) fn count_written(&self, bytes: u64) {
        let now = Instant::now();
        let mut rates = self.rates(now);
        let rate = rates.rate(WRITE_BYTES_PER_REQUEST);
        rates.written_bytes.reserve(rate, bytes, now);
    }

    pub fn open(self: &Arc<Self>, kind: RequestKind) -> Result<OpenRequest> {
        let others = self.open[kind as usize].fetch_add(1, Relaxed);
        let request = OpenRequest { owner: self.clone(), kind, bytes: AtomicU64::default() };
        if others < MAX_OPEN {
            return Ok(request);
        }
        let what = match kind {
            RequestKind::Control => "requests to the control plane",
            RequestKind::Guest => "commands, transfers and watches",
            RequestKind::Port => "requests to ports",
            RequestKind::Watcher => "polled watchers",
        };
        Err(self.refuse(&format!("this owner has {MAX_OPEN} {what} open already; end one"), Duration::ZERO))
    }

    fn counts(&self) -> RequestCounts {
        RequestCounts {
            received: self.received.load(Relaxed),
            refused: self.refused.load(Relaxed),
            open: self.open.iter().map(|open| open.load(Relaxed)).sum(),
            buffered_bytes: self.buffered.load(Relaxed),
        }
    }

    /// `Retry-After` is in whole seconds, and a retry must not come early.
    fn refuse(&self, text: &str, wait: Duration) -> Error {
        self.refused.fetch_add(1, Relaxed);
        error!(Exhausted, "{text}").with_retry_after(Duration::from_secs(wait.as_secs() + 1))
    }

    fn rates(&self, now: Instant) -> MutexGuard<'_, Rates> {
        let mut rates = lock(&self.rates);
        if rates.loaded_at.is_some_and(|loaded_at| now < loaded_at + RELOAD_INTERVAL) {
            return rates;
        }
        // While the file has an error, the last rate stays.
        let config = Config::load(&self.settings.home)
            .ok()
            .or_else(|| rates.loaded_at.is_none().then(Config::default));
        if let Some(config) = config {
            let nodes = self.settings.count_nodes.get().map_or(1, |count| count().max(1)) as u64;
            let per_second = config.quota_of(&self.owner).requests.map(|quota| quota.div_ceil(nodes));
            // A bucket holds its debt as time, which means nothing at another rate.
            if per_second != rates.per_second {
                *rates = Rates { per_second, ..Rates::default() };
            }
        }
        rates.loaded_at = Some(now);
        rates
    }
}

/// Counts a request as open, with what it has in memory, until this is dropped.
pub struct OpenRequest {
    owner: Arc<OwnerRequests>,
    kind: RequestKind,
    bytes: AtomicU64,
}

impl OpenRequest {
    pub fn owner(&self) -> &Arc<OwnerRequests> {
        &self.owner
    }

    /// Raises what the request has in memory to `bytes`, if the owner has room.
    pub fn buffer(&self, bytes: usize) -> Result<()> {
        let growth = (bytes as u64).saturating_sub(self.bytes.load(Relaxed));
        if growth > 0 && bytes > SMALL_BUFFER && self.owner.buffered.load(Relaxed) + growth > MAX_BUFFERED {
            let max = units::size(MAX_BUFFERED);
            let text = format!("this owner's open requests hold {max} of bodies already; send fewer at once");
            return Err(self.owner.refuse(&text, Duration::ZERO));
        }
        self.buffer_anyway(bytes);
        Ok(())
    }

    /// This is for a reply that could not be had again.
    pub fn buffer_anyway(&self, bytes: usize) {
        let before = self.bytes.fetch_max(bytes as u64, Relaxed);
        self.owner.buffered.fetch_add((bytes as u64).saturating_sub(before), Relaxed);
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.owner.open[self.kind as usize].fetch_sub(1, Relaxed);
        self.owner.buffered.fetch_sub(*self.bytes.get_mut(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn configured(config: &str) -> (Requests, tempfile::TempDir) {
        let folder = tempfile::tempdir().unwrap();
        let home = Home::at(folder.path()).unwrap();
        std::fs::write(Config::path(&home), config).unwrap();
        (Requests::new(home), folder)
    }

    #[test]
    fn a_node_allows_its_share_of_the_rate_and_costs_put_later_requests_off() {
        let (requests, _folder) = configured("quota.a.requests = 6\nquota.none.requests = 0");
        requests.share_among(Box::new(|| 3));
        let own = requests.of("a");
        own.take(2020).unwrap();
        let refusal = own.take(1).unwrap_err();
        assert!(refusal.to_string().contains("is 2 a second"), "{refusal}");
        assert!((900..=1001).contains(&refusal.retry_after().unwrap().as_secs()));
        own.check_write_rate().unwrap();
        own.count_written(2 * MIB);
        assert!(own.check_write_rate().unwrap_err().retry_after().is_some());
        assert_eq!(requests.counts()["a"].refused, 2);
        requests.of("b").take(1).unwrap();
        assert_eq!(requests.of("none").take(1).unwrap_err().retry_after(), None);
    }

    #[test]
    fn open_requests_are_bounded_for_each_owner_and_kind_and_leak_nothing() {
        let (requests, _folder) = configured("");
        let own = requests.of("a");
        let ports: Vec<_> = (0..MAX_OPEN + 9).filter_map(|_| own.open(RequestKind::Port).ok()).collect();
        assert_eq!(ports.len() as u64, MAX_OPEN);
        let control = own.open(RequestKind::Control).unwrap();
        ports[0].buffer(MAX_BUFFERED as usize).unwrap();
        control.buffer(SMALL_BUFFER).unwrap();
        assert!(control.buffer(SMALL_BUFFER + 1).is_err());
        requests.of("b").open(RequestKind::Port).unwrap().buffer(MAX_BUFFERED as usize).unwrap();
        drop((ports, control));
        assert_eq!(requests.counts()["a"], RequestCounts { refused: 10, ..RequestCounts::default() });
    }
}
