//! What creates and forks share: starting a new sandbox's VM, and recording it.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use airlock_common::error::{Context, Result};
use airlock_common::home::Folder;
use airlock_common::{OPERATOR, crash, files, ids, units};
use airlock_egress::{Egress, names};
use airlock_vmm::StartMode;

use super::registry::Supervisor;
use crate::account::Allocation;
use crate::guest;
use crate::launcher::StartPlan;
use crate::layout::{DISK_FILE, disk_path, names_path};
use crate::live_vm::{BOOT_DEADLINE, LiveVm};
use crate::pool::Spare;
use crate::records::{Placement, SandboxRecord, Setup, State};
use crate::sandbox::{Hooks, Initial, Origin, Sandbox};

/// A spare that takes longer has gone bad, and a restore will be quicker.
const SPARE_DEADLINE: Duration = Duration::from_secs(10);

/// A sandbox that runs, but has no record yet. The next supervisor would take it for a leftover.
pub(super) struct Started {
    record: SandboxRecord,
    live: LiveVm,
    egress: Arc<Egress>,
    hooks: Hooks,
}

pub(super) fn new_record(owner: String, setup: Setup) -> SandboxRecord {
    SandboxRecord {
        id: ids::new(),
        owner,
        name: String::new(),
        created_ms: units::now_ms(),
        expires_ms: None,
        setup,
        machine_id: hex::encode(ids::random::<16>()),
        ephemeral: false,
        disk: DISK_FILE.into(),
        parent: None,
        rolled_back_to: None,
        forked_from: None,
        is_held: false,
        state: State::Lost { cause: String::new() },
        timeout_policy: None,
        notes: serde_json::Value::Null,
        placement: None,
    }
}

impl Supervisor {
    /// Starts a new sandbox on a copy of the disk in the folder `snapshot`, whose guest knows `names`.
    pub(super) async fn start(
        &self,
        record: &SandboxRecord,
        snapshot: &Path,
        names: &names::Table,
        plan: &StartPlan,
    ) -> Result<Started> {
        let home = &self.home;
        let failing = "the sandbox did not start";
        let folder = home.entry(Folder::Sandboxes, &record.id);
        let disk = disk_path(home, record);
        let disk_bytes = record.setup.machine.disk_bytes;
        let starting = async {
            let copied = tokio::task::block_in_place(|| {
                fs::create_dir(&folder)?;
                names::write(&names_path(home, record), names)?;
                let copy = files::clone(&snapshot.join(DISK_FILE), &disk)?;
                let is_growing = copy.metadata()?.len() < disk_bytes;
                if is_growing {
                    copy.set_len(disk_bytes)?;
                }
                std::io::Result::Ok(is_growing)
            });
            let is_growing = copied.context("copying the disk")?;
            crash::point("create.disk");
            let live = self
                .launcher
                .launch(plan, &record.setup, disk.clone(), StartMode::Running)
                .await
                .context(failing)?;
            crash::point("create.vm");
            let started = self.bind(live, record, BOOT_DEADLINE).await.context(failing)?;
            if is_growing && let Err(error) = started.live.grow_file_system(disk_bytes).await {
                started.live.end(error.clone()).await;
                started.egress.audit.close();
                return Err(error.with_prefix(failing));
            }
            if plan.is_cold() {
                started.live.wait_for_services(&record.setup).await;
            }
            Ok(started)
        };
        starting.await.inspect_err(|_| files::discard(&folder))
    }

    /// Makes a spare the sandbox. If that fails, the spare is gone and nothing else has changed.
    pub(super) async fn start_spare(
        &self,
        spare: Spare,
        record: &SandboxRecord,
        names: &names::Table,
    ) -> Option<Started> {
        let home = &self.home;
        let folder = self.home.entry(Folder::Sandboxes, &record.id);
        let moved =
            fs::rename(&spare.folder, &folder).and_then(|()| names::write(&names_path(home, record), names));
        let started = match moved.context("moving its disk") {
            Ok(()) => self.bind(spare.live, record, SPARE_DEADLINE).await,
            Err(error) => {
                spare.end().await;
                Err(error)
            }
        };
        let give_up = |error| {
            tracing::warn!(sandbox = record.id, "a spare was of no use: {error}");
            files::discard(&folder);
        };
        started.map_err(give_up).ok()
    }

    async fn bind(&self, mut live: LiveVm, record: &SandboxRecord, deadline: Duration) -> Result<Started> {
        let (egress, hooks) = self.new_egress(record);
        let binding = async {
            live.bind(&self.home, record, &egress, false).await?;
            live.check_mounts(&record.setup).await
        };
        let bound = guest::within(deadline, binding).await;
        crash::point("create.bound");
        if let Err(error) = bound {
            live.end(error.clone()).await;
            return Err(error);
        }
        let node = self.node.clone().filter(|_| record.owner != OPERATOR);
        let placement = node.map(|node| Placement { node, ..Placement::default() });
        let state = State::Running { vm: live.vm.metadata.id.clone() };
        Ok(Started { record: SandboxRecord { state, placement, ..record.clone() }, live, egress, hooks })
    }

    /// Records all of the sandboxes in one step. If that fails, or any did not start, it ends them all.
    /// Forks have a `source`, which is the id of a sandbox or a checkpoint.
    pub(super) async fn commit_new(
        self: &Arc<Self>,
        outcomes: Vec<Result<(Started, Allocation)>>,
        source: Option<&str>,
    ) -> Result<Vec<Sandbox>> {
        let failure = outcomes.iter().find_map(|outcome| outcome.as_ref().err().cloned());
        let (started, allocations): (Vec<Started>, Vec<Allocation>) = outcomes.into_iter().flatten().unzip();
        let home = &self.home;
        let records: Vec<_> = started.iter().map(|started| &started.record).collect();
        let recorded = match failure {
            Some(error) => Err(error),
            None => self.store.put_all(&records).await,
        };
        if let Err(error) = recorded {
            for Started { record, live, egress, .. } in started {
                live.end(error.clone()).await;
                egress.audit.close();
                files::discard(&home.entry(Folder::Sandboxes, &record.id));
            }
            return Err(error);
        }
        crash::point("create.recorded");
        for Started { record, .. } in started.iter().filter(|started| !started.record.ephemeral) {
            let _ = self.new_disks.send(disk_path(home, record));
        }
        let origin = if source.is_some() { Origin::Fork } else { Origin::Template };
        let register = |(Started { record, live, egress, hooks }, allocation)| {
            let initial = Initial { record, live: Some(live), egress, hooks, allocation, origin };
            self.emit_event(&initial, "created", &initial.record.setup.template);
            if let Some(source) = source {
                initial.hooks.recorder.event("forked", &format!("from {source}"));
            }
            if initial.record.is_held {
                self.emit_event(&initial, "held", "");
            }
            self.register(initial)
        };
        Ok(started.into_iter().zip(allocations).map(register).collect())
    }
}
