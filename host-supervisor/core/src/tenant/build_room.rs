//! Finds room for a build in its owner's account.
//!
//! A build holds room for one VM from its start to its end. Its steps, and then its template's boot, use that room in
//! turn. It waits only while it holds none, so builds never wait for each other in a circle.

use std::time::{Duration, Instant};

use airlock_common::config::Config;
use airlock_common::error::Result;
use airlock_common::units::size;
use airlock_vmm::{Machine, Size};

use super::build_jobs::BuildJob;
use super::scope::Tenant;
use crate::account::{self, Allocation, Resource, Usage};
use crate::template::{self, BuiltIn};

const MAX_WAIT: Duration = Duration::from_secs(3600);
/// Room also comes from a change of the config, and from other nodes, which nothing here announces.
const RETRY_INTERVAL: Duration = Duration::from_millis(250);

impl Tenant {
    /// Refuses a build that the quota could never hold. Only what `size` specifies counts.
    pub(super) fn check_build_fits(&self, Size { cpus, memory_bytes, disk_bytes }: Size) -> Result<()> {
        let usage = Usage::of_vm(Machine { cpus, memory_bytes, disk_bytes });
        account::check_fits(&self.config()?, &self.owner, usage)
    }

    /// Returns the size that the template will have, which is the least that its build needs.
    pub(super) fn least_size(&self, asked: Size, parent: Option<&str>) -> Result<Size> {
        let record = self.templates()?.into_iter().find(|template| Some(&*template.name) == parent);
        let parent = record.map(|record| record.size).or(parent.and_then(BuiltIn::named).map(BuiltIn::size));
        Ok(template::inherited_size(asked, parent.unwrap_or_default()).or(Size::DEFAULT))
    }

    /// Returns the room, and the size of the VM that it is for. It is safe to cancel.
    pub(super) async fn wait_for_room(&self, job: &BuildJob, least: Size) -> Result<(Allocation, Machine)> {
        let began = Instant::now();
        let supervisor = self.supervisor();
        let on_wait = || job.log("queued behind an earlier build, until that has room".into());
        // Builds get room in order, so small ones can't keep a large one waiting.
        let _first = self.all.builds.admitting.lock(&self.owner, on_wait).await;
        let mut allocation = supervisor.ledger().node_allocation(&self.owner);
        let mut has_waited = false;
        loop {
            supervisor.templates().check_not_stopped().await?;
            let config = self.config()?;
            let machine = self.step_machine(&config, job.size, least)?;
            let refusal = match allocation.poll_usage(supervisor.home(), &config, Usage::of_vm(machine)) {
                Ok(()) => {
                    if machine != self.step_machine(&Config::default(), job.size, least)? {
                        job.log(format!(
                            "to fit the quota, the steps get {} CPUs, {} of memory and {} of disk",
                            machine.cpus,
                            size(machine.memory_bytes),
                            size(machine.disk_bytes)
                        ));
                    }
                    return Ok((allocation, machine));
                }
                Err(refusal) if refusal.retry_after().is_none() => return Err(refusal),
                Err(refusal) => refusal,
            };
            if began.elapsed() > MAX_WAIT {
                return Err(refusal.with_prefix("the build has waited an hour for room"));
            }
            if !std::mem::replace(&mut has_waited, true) {
                // The advice after the cause is for a client that would have to ask again.
                let refusal = refusal.to_string();
                job.log(format!(
                    "queued until there is room: {}",
                    refusal.split("; ").next().unwrap_or_default()
                ));
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    /// Steps get more than the template where the build has not said how much, and always a large disk. That takes
    /// at most half of what is left of a quota.
    fn step_machine(&self, config: &Config, asked: Size, least: Size) -> Result<Machine> {
        let quota = config.quota_of(&self.owner);
        let wanted = Size { disk_bytes: 0, ..asked }.or(template::step_size());
        let pick = |resource: Resource, wanted: u64, least: u64| {
            let left =
                |limit: u64| limit.saturating_sub(self.supervisor().ledger().used(&self.owner, resource));
            resource.limit(&quota).map_or(wanted, |limit| wanted.min(left(limit) / 2)).max(least)
        };
        Machine::new(
            pick(Resource::Cpus, wanted.cpus.into(), least.cpus.into()) as u32,
            pick(Resource::Memory, wanted.memory_bytes, least.memory_bytes),
            pick(Resource::Disk, wanted.disk_bytes, least.disk_bytes),
        )
    }
}
