//! A VM that is booted for one job, and is no sandbox: a build's steps, or a template's snapshot.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use airlock_common::config::Config;
use airlock_common::error::{Context, Error, Result, error};
use airlock_common::home::Home;
use airlock_common::ids;
use airlock_common::locks::KeyedLocks;
use airlock_common::progress::Progress;
use airlock_common::refusal::Refusal;
use airlock_egress::{Egress, Gateway, Rules};
use airlock_image::create_disk;
use airlock_protocol::guest::WakeRequest;
use airlock_vmm::{Launch, Machine, StartMode, Vm, Vmm};
use tempfile::TempDir;
use tokio::task::block_in_place;

use super::cache::Caches;
use crate::account::{Allocation, Ledger, Usage};
use crate::guest;
use crate::launcher::Launcher;
use crate::layout::{DISK_FILE, NAMES_FILE};
use crate::live_vm::{BOOT_DEADLINE, LiveVm};
use crate::records::{self, TemplateRecord};

/// Boots VMs for builds.
#[derive(Clone)]
pub struct BuildVms {
    pub home: Home,
    pub launcher: Arc<Launcher>,
    pub ledger: Ledger,
    pub gateway: Arc<Gateway>,
    pub caches: Arc<Caches>,
    /// Steps take turns at a cache mount whose sharing is `locked`.
    pub cache_locks: Arc<KeyedLocks>,
}

/// Says whose account a VM goes to.
#[derive(Clone, Copy)]
pub struct Payer<'a> {
    pub owner: &'a str,
    /// The create or the build already holds room for a VM of this size, so only what goes beyond it is charged.
    pub reserved: Option<Machine>,
    /// A cluster's other nodes know of a build's room, but of a create's only once it is recorded.
    pub is_create: bool,
}

pub fn build_stopped() -> Error {
    crate::image::from_builder(airlock_image::Error::Stopped)
}

pub struct BuildVm {
    pub live: LiveVm,
    /// This holds its disk and its names.
    pub folder: TempDir,
    gateway: Arc<Gateway>,
    egress: Option<Arc<Egress>>,
    _allocation: Allocation,
}

impl BuildVms {
    /// Boots the image `root` on the kernel in the folder `kernel`, as `template` or else for a build's steps. The
    /// result must go to [`BuildVm::end`].
    pub async fn boot(
        &self,
        vmm: &Vmm,
        kernel: &Path,
        root: PathBuf,
        machine: Machine,
        template: Option<&TemplateRecord>,
        payer: Payer<'_>,
    ) -> Result<BuildVm> {
        let mut allocation = self.ledger.node_allocation(payer.owner);
        let unpaid = Usage::of_vm(machine).beyond(payer.reserved.map(Usage::of_vm).unwrap_or_default());
        allocation.claim_usage(&self.home, &Config::load(&self.home)?, unpaid)?;
        let folder = self.home.scratch()?;
        let disk = folder.path().join(DISK_FILE);
        let source = block_in_place(|| {
            create_disk(&disk, machine.disk_bytes).context("making the disk")?;
            self.launcher.boot_source(kernel, folder.path(), template.is_none())
        })?;
        tracing::info!(root = %root.display(), "booting a VM");
        let launch = Launch { machine, image: root, disk, source, mode: StartMode::Running };
        let live = LiveVm::new(Vm::start(&self.home, vmm, &launch).await?);
        let init = template.is_some_and(|template| template.startup.init);
        // systemd would mount an id of its own over an empty one.
        let machine_id = if init { hex::encode(ids::random::<16>()) } else { String::new() };
        let identity = Some(guest::identity("template", &machine_id, self.gateway.ca_certificate()));
        let environment = template.map(|template| {
            let egress = template.warm.as_ref().map(|warm| warm.egress.clone()).unwrap_or_default();
            records::environment(&template.config, &egress, &Default::default())
        });
        let wake = WakeRequest { identity, environment, init, ..WakeRequest::default() };
        let woken = live.vm.while_alive(live.guest.wake(wake, BOOT_DEADLINE)).await;
        let vm =
            BuildVm { live, folder, gateway: self.gateway.clone(), egress: None, _allocation: allocation };
        match woken {
            Ok(()) => Ok(vm),
            Err(error) => vm.end(Err(error)).await,
        }
    }
}

impl BuildVm {
    pub fn connect(&mut self, owner: &str, rules: &Rules) {
        let egress = Egress::new(&self.gateway, owner, rules.clone(), self.folder.path().into());
        self.live.connect(&egress, self.folder.path().join(NAMES_FILE));
        self.egress = Some(egress);
    }

    /// Ends every connection, and forgets what was looked up or refused.
    pub async fn disconnect(&mut self) {
        self.live.disconnect().await;
        if let Some(egress) = self.egress.take() {
            egress.audit.close();
            let _ = std::fs::remove_file(self.folder.path().join(NAMES_FILE));
        }
    }

    /// Does `work`, unless the VM ends or the client leaves first. After `limit`, it returns `None`.
    pub async fn run_within<T>(
        &self,
        limit: Duration,
        progress: &Progress,
        work: impl Future<Output = Result<T>>,
    ) -> Result<Option<T>> {
        tokio::select! {
            outcome = work => outcome.map(Some),
            cause = self.live.vm.exited() => Err(error!(Unavailable, "{cause}")),
            () = progress.cancelled() => Err(build_stopped()),
            () = tokio::time::sleep(limit) => Ok(None),
        }
    }

    /// Ends the VM. A failure gains a list of what the gateway refused, which is often its cause.
    pub async fn end<T>(self, outcome: Result<T>) -> Result<T> {
        self.live.end(error!(Other, "the build's VM has ended")).await;
        let Some(egress) = self.egress else { return outcome };
        egress.audit.close();
        outcome.map_err(|error| match &egress.audit.blocked()[..] {
            [] => error,
            blocked => {
                let refusal = Refusal::BuildBlocked(blocked.into());
                error.with_suffix(format_args!("\n{refusal}")).with_refusals([refusal])
            }
        })
    }
}
