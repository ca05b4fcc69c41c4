//! A VM together with its agent, its network and its volumes.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use airlock_common::error::{Error, Result, error};
use airlock_common::home::Home;
use airlock_common::link::Io;
use airlock_common::{crash, units};
use airlock_egress::{Egress, Network};
use airlock_protocol::OLD_DISK;
use airlock_protocol::guest::{
    Command, Empty, QuiesceRequest, Request, WakeRequest, failure, reply, request, work,
};
use airlock_vmm::{Capture, Vm};

use crate::guest::{self, Follower, Guest};
use crate::layout::names_path;
use crate::mounts::Mount;
use crate::records::{SandboxRecord, SaveInfo, Setup, apply_config};
use crate::volume_link::VolumeLink;

/// This is generous, because the Firecracker lane boots under two layers of emulation.
pub const BOOT_DEADLINE: Duration = Duration::from_secs(180);
const QUIESCE_DEADLINE: Duration = Duration::from_secs(20);
const SERVICES_DEADLINE: Duration = Duration::from_secs(90);
const GROW_DEADLINE: Duration = Duration::from_secs(300);

pub struct LiveVm {
    pub vm: Vm,
    pub guest: Arc<Guest>,
    /// This is set once the VM is a sandbox's.
    pub(crate) follower: Option<Follower>,
    network: Option<Network>,
    unused_net_link: Option<Box<dyn Io>>,
    volumes: VolumeLink,
}

impl LiveVm {
    pub fn new(vm: Vm) -> Self {
        Self {
            guest: Arc::new(Guest::new(vm.dialer())),
            vm,
            follower: None,
            network: None,
            unused_net_link: None,
            volumes: VolumeLink::default(),
        }
    }

    /// Gives the guest the sandbox's identity, lets its workload run, and connects it to the gateway.
    pub async fn bind(
        &mut self,
        home: &Home,
        record: &SandboxRecord,
        egress: &Arc<Egress>,
        adopted: bool,
    ) -> Result<()> {
        let woken = self.wake_as(record, egress, adopted).await;
        // Until the link is up, the guest's packets wait in its device.
        self.connect_as(home, record, egress);
        woken
    }

    /// Does the rest of [`Self::bind`], after [`Self::wake_as`].
    pub fn connect_as(&mut self, home: &Home, record: &SandboxRecord, egress: &Arc<Egress>) {
        self.connect(egress, names_path(home, record));
        self.volumes = VolumeLink::start(&self.guest, home, record, egress.fence());
    }

    /// Fails if the guest could not mount one of its volumes, or is too old to try.
    pub async fn check_mounts(&self, setup: &Setup) -> Result<()> {
        if setup.mounts.is_empty() {
            return Ok(());
        }
        let request = Request { id: String::new(), kind: Some(request::Kind::CheckMounts(Empty {})) };
        guest::succeeded(self.vm.while_alive(self.guest.call(request)).await?)
    }

    /// Does all of [`Self::bind`] that nothing outside the VM can notice.
    pub async fn wake_as(&self, record: &SandboxRecord, egress: &Egress, adopted: bool) -> Result<()> {
        let identity = Some(guest::identity(&record.id, &record.machine_id, egress.ca_certificate()));
        let environment = Some(record.setup.environment());
        let init = record.setup.startup.init;
        let hold = Some(record.is_held);
        let trace = record.setup.trace_commands;
        let mounts = record.setup.mounts.iter().map(Mount::for_guest).collect();
        let wake = WakeRequest {
            identity,
            adopted,
            environment,
            init,
            hold,
            trace,
            mounts,
            ..WakeRequest::default()
        };
        self.vm.while_alive(self.guest.wake(wake, BOOT_DEADLINE)).await.inspect(|()| self.vm.mark_awake())
    }

    /// Gives a guest that has just booted some time to bring its services up. It is of use even if they stay down.
    pub async fn wait_for_services(&self, setup: &Setup) {
        if setup.startup.ready.is_empty() {
            return;
        }
        let script = format!("until {{ {}\n}} >/dev/null 2>&1; do sleep 1; done", setup.startup.ready);
        let argv = ["/bin/sh", "-c", &script].map(Vec::from).into();
        let timeout_ms = units::millis(SERVICES_DEADLINE);
        let mut command = Command { argv, timeout_ms, user: "root".into(), ..Command::default() };
        apply_config(&setup.config, &mut command);
        let waiting = async {
            let mut job = self.guest.start(work::Kind::Command(command)).await?;
            job.finished().await?;
            job.leave().await
        };
        if let Err(error) = self.vm.while_alive(guest::within(BOOT_DEADLINE, waiting)).await {
            tracing::warn!(vm = self.vm.metadata.id, "waiting for its services: {error}");
        }
    }

    /// Grows the guest's file system to fill its disk, once that has `min_bytes`.
    pub async fn grow_file_system(&self, min_bytes: u64) -> Result<()> {
        let request = Request { id: String::new(), kind: Some(request::Kind::GrowDisk(min_bytes)) };
        let reply = self.vm.while_alive(guest::within(GROW_DEADLINE, self.guest.call(request))).await?;
        match &reply.kind {
            // An agent that old came with a disk that old, so a cold boot would not help.
            Some(reply::Kind::Failure(failed)) if failed.kind() == failure::Kind::Unsupported => {
                Err(error!(Refused, "{OLD_DISK}"))
            }
            _ => guest::succeeded(reply),
        }
    }

    pub fn connect(&mut self, egress: &Arc<Egress>, names: PathBuf) {
        let dialer = self.vm.net_dialer();
        let unused = self.unused_net_link.take();
        self.network = Some(Network::start(egress.clone(), names, dialer, unused));
    }

    /// Opens the next network's link now. The guest sends nothing on it until that network starts.
    pub async fn dial_ahead(&mut self) {
        self.disconnect().await;
        self.unused_net_link = Network::dial(&self.vm.net_dialer()).await;
    }

    /// Ends every connection, and the serving of volumes.
    pub async fn disconnect(&mut self) {
        self.volumes = VolumeLink::default();
        if let Some(network) = self.network.take() {
            network.end().await;
        }
    }

    /// Whoever is using the guest gets `reason` as an error.
    pub async fn end(self, reason: Error) {
        self.kill(reason).await.destroy().await;
    }

    /// As [`Self::end`], but it leaves the caller to destroy the VM, whose guest runs no more.
    pub async fn kill(mut self, reason: Error) -> Vm {
        self.guest.close(reason);
        self.vm.kill_switch().trigger();
        self.disconnect().await;
        self.vm
    }

    /// Whoever is using the guest waits until it is closed.
    pub async fn destroy(mut self) -> Arc<Guest> {
        self.disconnect().await;
        self.vm.destroy().await;
        self.guest
    }

    /// Stops the guest, and takes what has changed in its memory. Success or not, it stays stopped.
    pub async fn stop(&self) -> Result<(Capture, SaveInfo)> {
        self.guest.hold();
        let mut quiesced = false;
        let capture = self.vm.capture(async { quiesced = self.quiesce().await }).await?;
        crash::point("snapshot.captured");
        Ok((capture, SaveInfo { build: self.vm.metadata.build.clone(), quiesced }))
    }

    /// Freezes the guest and drops its links. Returns false if it did not freeze.
    async fn quiesce(&self) -> bool {
        let request = QuiesceRequest { template: false };
        let frozen = self.vm.while_alive(self.guest.quiesce(request, QUIESCE_DEADLINE)).await;
        if let Err(error) = &frozen {
            tracing::warn!(vm = self.vm.metadata.id, "the snapshot will be only crash-consistent: {error}");
        }
        self.guest.disconnect().await;
        if let Some(network) = &self.network {
            network.hold().await;
        }
        crash::point("snapshot.quiesced");
        frozen.is_ok()
    }

    /// Undoes `stop`, whether or not that `captured` the guest. It fails only if the CPUs stay stopped.
    pub async fn resume(&self, captured: bool) -> Result<()> {
        if !captured || self.vm.resume().await.is_err() {
            self.vm.recover().await?;
            self.vm.resume().await?;
        }
        // An agent that does not answer now is woken by its own watchdog.
        if let Err(error) = self.vm.while_alive(self.guest.wake(Default::default(), BOOT_DEADLINE)).await {
            tracing::warn!(vm = self.vm.metadata.id, "waking the guest after a snapshot: {error}");
        }
        self.guest.release();
        self.network.iter().for_each(Network::release);
        Ok(())
    }
}
