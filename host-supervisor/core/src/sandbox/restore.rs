//! Resumes and rollbacks. Until the record has changed, a failure leaves the sandbox as it was.

use airlock_common::config::Config;
use airlock_common::error::{Context, Error, Result, error};
use airlock_common::{crash, files, ids, units};
use airlock_egress::names;
use airlock_vmm::StartMode;
use tokio::task::block_in_place;

use super::task::SandboxTask;
use super::view::not_running;
use crate::launcher::{RestoreOptions, StartPlan, memory_unusable};
use crate::layout::{DISK_FILE, disk_path, names_path, remove_stale_files};
use crate::live_vm::LiveVm;
use crate::records::{SandboxRecord, Setup, State};
use crate::snapshot::Snapshot;

impl SandboxTask {
    pub(super) async fn resume(&mut self, options: RestoreOptions) -> Result<()> {
        let mut next = self.record.clone();
        let (saved, folder) = match &self.record.state {
            State::Paused { saved, folder: Some(folder), .. } => (Some(saved), self.folder().join(folder)),
            _ => (None, self.folder()),
        };
        let disk = disk_path(&self.deps.home, &next);
        let planning = self.deps.launcher.plan(&mut next.setup, saved, &folder, &disk, options);
        let plan = self.unless_evicted(planning).await?;
        self.allocation.claim(&self.deps.home, &Config::load(&self.deps.home)?, next.setup.machine)?;
        // A boot leaves no command to hold.
        next.is_held &= !plan.is_cold();
        if plan.is_cold() && saved.is_some() {
            // A boot writes to the disk at once, and the saved memory would no longer match it.
            let state = State::Lost { cause: "its memory was given up for a cold boot".into() };
            self.commit(SandboxRecord { state, ..self.record.clone() }).await?;
        }
        let outcome = self.resume_as(next, &plan).await;
        self.remove_stale_files();
        outcome?;
        self.after_start(&plan).await;
        self.emit_event("resumed", "");
        Ok(())
    }

    async fn after_start(&self, plan: &StartPlan) {
        if let Some(live) = self.live.as_ref().filter(|_| plan.is_cold()) {
            live.wait_for_services(&self.record.setup).await;
        }
    }

    /// Freeing a large VM's memory and disk takes a while, so a rollback leaves it until after the reply.
    pub(super) async fn clean_up_after_rollback(&mut self) {
        if let Some(vm) = self.replaced_vm.take() {
            vm.destroy().await;
            self.remove_stale_files();
        }
    }

    pub(super) async fn roll_back(
        &mut self,
        checkpoint: &Snapshot,
        options: RestoreOptions,
        hold: bool,
    ) -> Result<()> {
        let mut next = self.record.clone();
        let from = checkpoint.record.setup.clone();
        next.setup = Setup {
            env: next.setup.env,
            labels: next.setup.labels,
            idle_pause_ms: next.setup.idle_pause_ms,
            idle_cpu_percent: next.setup.idle_cpu_percent,
            egress: next.setup.egress,
            keep_checkpoints: next.setup.keep_checkpoints,
            trace_commands: next.setup.trace_commands,
            mounts: next.setup.mounts,
            ..from
        };
        next.disk = format!("{DISK_FILE}-{}", ids::new());
        next.parent = checkpoint.as_parent();
        next.rolled_back_to = Some(checkpoint.record.id.clone());
        next.is_held = hold;
        let Snapshot { record, folder, .. } = checkpoint;
        let disk = folder.join(DISK_FILE);
        let planning = self.deps.launcher.plan(&mut next.setup, record.memory(), folder, &disk, options);
        let plan = self.unless_evicted(planning).await?;
        self.allocation.claim(&self.deps.home, &Config::load(&self.deps.home)?, next.setup.machine)?;
        let outcome = self.roll_back_as(next, &plan, checkpoint).await;
        if self.replaced_vm.is_none() {
            self.remove_stale_files();
        }
        outcome?;
        self.after_start(&plan).await;
        self.emit_event("rolled_back", &checkpoint.record.id);
        if hold {
            self.emit_event("held", "");
        }
        Ok(())
    }

    /// The new VM is loaded and recorded before it runs, so no record ever pairs a disk with stale memory.
    async fn resume_as(&mut self, next: SandboxRecord, plan: &StartPlan) -> Result<()> {
        let live = self.launch(&next, plan, StartMode::Stopped).await?;
        self.switch_to(next, live).await?;
        if let Err(error) = self.start_guest(!plan.is_cold(), false).await {
            self.mark_lost(error.to_string()).await;
            return Err(not_running(&self.record));
        }
        Ok(())
    }

    /// The new VM has a disk of its own, and no network yet. So it can show that it works before the old one goes.
    async fn roll_back_as(
        &mut self,
        next: SandboxRecord,
        plan: &StartPlan,
        checkpoint: &Snapshot,
    ) -> Result<()> {
        let copying = "copying the disk";
        let names = names_path(&self.deps.home, &next);
        let copy = || {
            names::write(&names, &checkpoint.record.names)?;
            files::clone(&checkpoint.folder.join(DISK_FILE), &disk_path(&self.deps.home, &next))
        };
        let disk = block_in_place(copy).context(copying)?;
        let folder = self.folder();
        let syncing =
            tokio::task::spawn_blocking(move || disk.sync_all().and_then(|()| files::sync(&folder)));
        self.hide_guest();
        let live = self.launch(&next, plan, StartMode::Running).await?;
        let ready = async {
            live.wake_as(&next, &self.egress, false).await.map_err(|error| start_failed(plan, error))?;
            syncing.await.context(copying)?.context(copying)
        };
        if let Err(error) = ready.await {
            live.end(error.clone()).await;
            return Err(error.with_prefix("the sandbox was not rolled back"));
        }
        self.switch_to(next, live).await?;
        self.live.iter_mut().for_each(|live| live.connect_as(&self.deps.home, &self.record, &self.egress));
        Ok(())
    }

    async fn launch(&self, next: &SandboxRecord, plan: &StartPlan, mode: StartMode) -> Result<LiveVm> {
        let launcher = &self.deps.launcher;
        launcher.check_open()?;
        let launched = launcher.launch(plan, &next.setup, disk_path(&self.deps.home, next), mode).await;
        launched.map_err(|error| start_failed(plan, error))
    }

    /// Records the new VM, and cuts the old one off.
    async fn switch_to(&mut self, mut next: SandboxRecord, live: LiveVm) -> Result<()> {
        crash::point("switch.loaded");
        self.hide_guest();
        next.state = State::Running { vm: live.vm.metadata.id.clone() };
        if let Some(policy) = next.timeout_policy.as_mut().filter(|policy| policy.is_suspended) {
            policy.is_suspended = false;
            next.expires_ms = Some(units::now_ms() + policy.renewal_ms);
        }
        if let Err(error) = self.commit(next).await {
            live.end(error.clone()).await;
            return Err(error);
        }
        crash::point("switch.recorded");
        self.view.send_modify(|view| view.kill_switch = live.vm.kill_switch());
        if let Some(mut old) = self.live.replace(live) {
            old.guest.close(error!(Refused, "sandbox {} was rolled back", self.record.id));
            old.disconnect().await;
            self.replaced_vm = Some(old.vm);
        }
        Ok(())
    }

    /// Wakes a VM that an earlier supervisor left. A guest that is slow to answer is left to run.
    pub(super) async fn adopt(&mut self) {
        if self.live.is_none() {
            return;
        }
        match self.start_guest(true, true).await {
            Ok(()) => self.emit_event("adopted", ""),
            Err(error) => tracing::warn!(sandbox = self.record.id, "waking the adopted guest: {error}"),
        }
    }

    /// Lets the VM run, and binds the identity.
    async fn start_guest(&mut self, is_stopped: bool, is_adopted: bool) -> Result<()> {
        let Some(live) = &mut self.live else { return Ok(()) };
        if is_adopted {
            live.vm.recover().await?;
        }
        if is_stopped {
            live.vm.resume().await?;
        }
        live.bind(&self.deps.home, &self.record, &self.egress, is_adopted).await
    }

    fn remove_stale_files(&self) {
        block_in_place(|| remove_stale_files(&self.deps.home, &self.record));
    }
}

fn start_failed(plan: &StartPlan, error: Error) -> Error {
    if plan.is_cold() { error } else { memory_unusable(error) }
}
