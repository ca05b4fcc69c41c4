//! Answers `doctor` from the supervisor's own process, whose user, groups, PATH and cgroup are what count.

use airlock_common::config::{BackendChoice, Config};
use airlock_common::error::Result;
use airlock_vmm::Finding;

use super::registry::Supervisor;

impl Supervisor {
    /// It must run to its end, since it starts a VM.
    pub async fn examine(&self, choice: Option<BackendChoice>) -> Result<Vec<(&'static str, Finding)>> {
        let _working = self.begin_work().await?;
        // `doctor` reports a broken config itself.
        let config = Config::load(&self.home).unwrap_or_default();
        airlock_vmm::examine(self.launcher.backends(), &self.home, &config, choice.unwrap_or(config.backend))
            .await
    }
}
