//! Knows whether keys are served beyond loopback, and what `doctor` then recommends.

use std::net::SocketAddr;
use std::sync::Arc;

use airlock_common::config::Config;
use airlock_vmm::Finding;

/// Each listener beyond loopback holds a clone.
#[derive(Clone, Default)]
pub struct Exposure(Arc<()>);

impl Exposure {
    /// The result must be kept for as long as `address` is served.
    pub fn note(&self, address: SocketAddr) -> Option<Self> {
        (!address.ip().to_canonical().is_loopback()).then(|| self.clone())
    }

    pub fn findings(&self, config: &Config) -> Vec<(&'static str, Finding)> {
        if Arc::strong_count(&self.0) == 1 {
            return Vec::new();
        }
        let warn = |risk: &str| Finding::Warning(format!("keys are served beyond loopback, and {risk}"));
        let pulls = match config.registry.block_private {
            true => {
                Finding::Good("keys can pull only from public addresses and the hosts that you list".into())
            }
            false => warn("can pull from your private network; set block_private = true under [registry]"),
        };
        let quota = config.quota.get("default").copied().unwrap_or_default();
        let quotas = match quota.memory.and(quota.disk).and(quota.storage) {
            Some(_) => Finding::Good("each owner's memory, disks and storage are bounded".into()),
            None => warn("one can fill this host; set memory, disk and storage under [quota.default]"),
        };
        vec![("pulls", pulls), ("quotas", quotas)]
    }
}
