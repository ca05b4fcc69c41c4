//! The metrics, in the text form that Prometheus reads.

use airlock_common::config::Config;
use airlock_common::procfs;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;
use serde::Serialize;

use super::registry::Supervisor;
use crate::account::{Resource, memory_limit};
use crate::monitor::Label;

/// What the host has, and what guests take of it.
#[derive(Serialize)]
pub struct Capacity {
    pub guest_cpus: u64,
    pub guest_memory_bytes: u64,
    pub guest_memory_limit_bytes: u64,
    pub host_free_memory_bytes: u64,
    pub host_free_disk_bytes: u64,
}

impl Supervisor {
    pub fn capacity(&self) -> Capacity {
        let (usage, _) = self.ledger.totals();
        Capacity {
            guest_cpus: usage[Resource::Cpus],
            guest_memory_bytes: usage[Resource::Memory],
            guest_memory_limit_bytes: memory_limit(&Config::load(&self.home).unwrap_or_default().limits),
            host_free_memory_bytes: procfs::available_memory(),
            host_free_disk_bytes: self.home.free_space().unwrap_or(0),
        }
    }

    pub fn metrics(&self) -> String {
        let mut registry = Registry::with_prefix("airlock");

        let (_, refusals) = self.ledger.totals();
        let capacity = self.capacity();
        let (spares, pool_memory) = self.pool.size();
        let states = Family::<Label, Gauge>::default();
        for state in ["running", "hung", "stalled", "paused", "lost"] {
            states.get_or_create(&[("state", state)]).set(0);
        }
        for sandbox in self.list() {
            states.get_or_create(&[("state", sandbox.view().state().0)]).inc();
        }
        registry.register("sandboxes", "Sandboxes in each state", states);
        self.monitor.register(&mut registry);
        self.register_accounts(&mut registry);
        self.register_requests(&mut registry);
        registry.register("refusals", "Requests refused for want of room", ConstCounter::new(refusals));
        let descriptors = std::fs::read_dir("/proc/self/fd").map_or(0, Iterator::count);
        for (name, help, value) in [
            ("snapshots", "Checkpoints", self.snapshots.list().len() as u64),
            ("pool_spares", "VMs that are ready for a create", spares as u64),
            ("pool_memory_bytes", "The memory that spares hold of their own", pool_memory),
            ("guest_cpus", "The CPUs of all running guests", capacity.guest_cpus),
            ("guest_memory_bytes", "The sizes of all running guests", capacity.guest_memory_bytes),
            (
                "guest_memory_limit_bytes",
                "The most that those may come to",
                capacity.guest_memory_limit_bytes,
            ),
            ("host_free_memory_bytes", "The host's available memory", capacity.host_free_memory_bytes),
            ("host_free_disk_bytes", "The space left for the home", capacity.host_free_disk_bytes),
            (
                "supervisor_memory_bytes",
                "The supervisor's own memory",
                procfs::private_memory(std::process::id()).unwrap_or(0),
            ),
            ("supervisor_descriptors", "The supervisor's open descriptors", descriptors as u64),
        ] {
            registry.register(name, help, ConstGauge::new(signed(value)));
        }
        let mut text = String::new();
        let _ = prometheus_client::encoding::text::encode(&mut text, &registry);
        text
    }

    fn register_accounts(&self, registry: &mut Registry) {
        let used = Family::<[(&str, String); 2], Gauge>::default();
        let limits = Family::<[(&str, String); 2], Gauge>::default();
        for (owner, lines) in self.accounts() {
            for line in lines {
                let labels = [("owner", owner.clone()), ("resource", line.resource.name().into())];
                used.get_or_create(&labels).set(signed(line.used));
                if let Some(limit) = line.limit {
                    limits.get_or_create(&labels).set(signed(limit));
                }
            }
        }
        registry.register("owner_used", "What each owner of keys uses of each resource", used);
        registry.register("owner_limit", "Each owner's quota for a resource, if it has one", limits);
    }

    fn register_requests(&self, registry: &mut Registry) {
        let received = Family::<[(&str, String); 1], Counter>::default();
        let refused = Family::<[(&str, String); 1], Counter>::default();
        let open = Family::<[(&str, String); 1], Gauge>::default();
        let bytes = Family::<[(&str, String); 1], Gauge>::default();
        for (owner, counts) in self.requests().counts() {
            let labels = [("owner", owner)];
            received.get_or_create(&labels).inc_by(counts.received);
            refused.get_or_create(&labels).inc_by(counts.refused);
            open.get_or_create(&labels).set(signed(counts.open));
            bytes.get_or_create(&labels).set(signed(counts.buffered_bytes));
        }
        registry.register("owner_requests", "The requests that each owner has sent to this host", received);
        registry.register("owner_requests_refused", "Those that a bound on requests refused", refused);
        registry.register("owner_requests_open", "Those that are under way", open);
        registry.register("owner_request_bytes", "What those hold in memory", bytes);
    }
}

fn signed(value: u64) -> i64 {
    value.try_into().unwrap_or(i64::MAX)
}
