//! A sandbox's VM together with its agent: starting the pair, and ending it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use airlock_protocol::guest::WakeRequest;
use tempfile::TempDir;

use super::{BOOT_DEADLINE, Restore};
use crate::config::Config;
use crate::egress::audit::LOG_FILES;
use crate::egress::{Egress, Network};
use crate::error::{Error, Result};
use crate::guest::{self, Guest};
use crate::home::{Folder, Home};
use crate::store::{SandboxRecord, Saved, Setup};
use crate::supervisor::{Host, Progress};
use crate::template::{agent_version, image};
use crate::vmm::{Io, Launch, Pace, Source, Vm, Vmm};

pub struct Live {
    pub vm: Vm,
    pub guest: Arc<Guest>,
    /// Set once it is bound to a sandbox.
    pub(super) network: Option<Network>,
    unused_net_link: Option<Box<dyn Io>>,
}

pub fn disk_path(home: &Home, record: &SandboxRecord) -> PathBuf {
    home.entry(Folder::Sandboxes, &record.id).join(&record.disk)
}

/// The table of the addresses that its guest has been given. A rollback switches to another, as with the disk.
pub fn names_path(home: &Home, record: &SandboxRecord) -> PathBuf {
    disk_path(home, record).with_extension("names")
}

pub fn egress_of(host: &Host, record: &SandboxRecord) -> Arc<Egress> {
    let folder = host.home.entry(Folder::Sandboxes, &record.id);
    Egress::new(&host.gateway, &record.owner, record.setup.egress.clone(), folder)
}

/// What VMs start from: saved memory, or a kernel.
pub struct Start {
    vmm: Arc<Vmm>,
    source: Source,
    /// Holds a cold boot's initramfs.
    _scratch: Option<TempDir>,
}

impl Start {
    pub fn from_memory(vmm: Arc<Vmm>, folder: &Path) -> Self {
        Self { vmm, source: Source::Snapshot(folder.into()), _scratch: None }
    }

    /// From the saved memory in `folder`, unless there is none or `how` says not to. A cold boot has
    /// today's back end and agent, and `setup` is changed to say so.
    pub async fn choose(
        host: &Host,
        setup: &mut Setup,
        saved: Option<&Saved>,
        folder: &Path,
        how: Restore,
    ) -> Result<Self> {
        host.need_image(&setup.image).await?;
        let (config, progress) = (Config::load(&host.home)?, Progress::silent());
        if let Some(saved) = saved.filter(|_| !how.cold) {
            let vmm =
                host.backends.able_to_load(&saved.build, &host.home, &config).await.map_err(offer_cold)?;
            return Ok(Self::from_memory(vmm, folder));
        }
        setup.backend = host.backends.choose(how.backend.unwrap_or(config.backend), &progress).await?;
        setup.agent = agent_version().into();
        let (vmm, scratch) =
            (host.backends.get(setup.backend, &host.home, &config, &progress).await?, host.home.scratch()?);
        let kernel = host.home.entry(Folder::Images, &setup.image);
        let source = tokio::task::block_in_place(|| image::boot_source(&kernel, scratch.path()))?;
        Ok(Self { vmm, source, _scratch: Some(scratch) })
    }

    pub fn is_cold(&self) -> bool {
        matches!(self.source, Source::Boot { .. })
    }

    pub async fn launch(&self, home: &Home, setup: &Setup, disk: PathBuf, pace: Pace) -> Result<Live> {
        let (image, source) = (image::root(home, &setup.image), self.source.clone());
        Vm::start(home, &self.vmm, &Launch { machine: setup.machine, image, disk, source, pace })
            .await
            .map(Live::of)
    }
}

pub fn offer_cold(error: Error) -> Error {
    error.preceded_by(
        "the saved memory can't be restored (--cold boots from the disk instead, with all its files)",
    )
}

impl Live {
    pub fn of(vm: Vm) -> Self {
        Self { guest: Arc::new(Guest::new(vm.dialer())), vm, network: None, unused_net_link: None }
    }

    /// Gives the guest the sandbox's identity, lets its workload run, and connects it to the gateway.
    pub async fn bind(
        &mut self,
        home: &Home,
        record: &SandboxRecord,
        egress: &Arc<Egress>,
        adopted: bool,
    ) -> Result<()> {
        let identity = Some(guest::identity(&record.id, &record.machine_id, egress.ca_certificate()));
        let wake = WakeRequest { identity, adopted, ..WakeRequest::default() };
        let woken = self.vm.watching(self.guest.wake(wake, BOOT_DEADLINE)).await;
        // Until the link is up, the guest's packets wait in its device.
        self.connect(egress, names_path(home, record));
        woken
    }

    pub fn connect(&mut self, egress: &Arc<Egress>, names: PathBuf) {
        let (dialer, unused) = (self.vm.net_dialer(), self.unused_net_link.take());
        self.network = Some(Network::start(egress.clone(), names, dialer, unused));
    }

    /// Opens the next network's link now. The guest sends nothing on it until that network starts.
    pub async fn dial_ahead(&mut self) {
        self.disconnect().await;
        self.unused_net_link = Network::dial(&self.vm.net_dialer()).await;
    }

    /// Ends every connection.
    pub async fn disconnect(&mut self) {
        if let Some(network) = self.network.take() {
            network.end().await;
        }
    }

    /// Whoever is using the guest gets `reason` as an error.
    pub async fn end(self, reason: Error) {
        self.guest.close(reason);
        self.destroy().await;
    }

    /// Whoever is using the guest waits until it is closed.
    pub(super) async fn destroy(mut self) -> Arc<Guest> {
        self.disconnect().await;
        self.vm.destroy().await;
        self.guest
    }
}

/// Removes whatever the record does not name from a sandbox's folder.
pub fn tidy(home: &Home, record: &SandboxRecord) {
    let memory = match &record.state {
        crate::store::State::Paused { folder, .. } => folder.as_deref().unwrap_or_default(),
        _ => "",
    };
    for entry in std::fs::read_dir(home.entry(Folder::Sandboxes, &record.id)).into_iter().flatten().flatten()
    {
        if entry.file_name() != *record.disk
            && entry.file_name() != memory
            && entry.path() != names_path(home, record)
            && !LOG_FILES.iter().any(|log| entry.file_name() == *log)
            && std::fs::remove_file(entry.path()).is_err()
        {
            crate::files::discard(&entry.path());
        }
    }
}
