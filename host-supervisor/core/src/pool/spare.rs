//! A restored VM that is no sandbox yet, and has run no user's command.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use airlock_common::error::{Context, Result, error};
use airlock_common::home::{Folder, Home};
use airlock_common::{OPERATOR, files, ids, procfs};
use airlock_egress::{Egress, Gateway, Rules};
use airlock_protocol::guest::{Command, WakeRequest, work};
use airlock_vmm::{Launch, Machine, Source, StartMode, Vm, Vmm};
use tokio::task::block_in_place;

use super::inventory::Spec;
use crate::layout::{DISK_FILE, NAMES_FILE};
use crate::live_vm::{BOOT_DEADLINE, LiveVm};
use crate::records::TemplateRecord;
use crate::template::BootSnapshot;
use crate::{guest, image};

const COMMAND_LIMIT_MS: u64 = 10_000;

/// What a template's spares are made from.
#[derive(Clone)]
pub struct SpareSpec {
    pub template: String,
    pub vmm: Arc<Vmm>,
    /// The owner whose creates want them. They serve no other, unless the config keeps them warm.
    pub owner: String,
    /// The snapshot's folder.
    pub folder: PathBuf,
    /// Spares don't keep their snapshot from being evicted.
    pub snapshot: Weak<BootSnapshot>,
    pub image: String,
    pub machine: Machine,
    /// The template has processes, which must stay frozen until they have a sandbox's identity.
    pub is_frozen: bool,
    /// Both the demand and the template are the operator's.
    pub is_trusted: bool,
}

impl SpareSpec {
    pub fn new(
        owner: &str,
        template: &TemplateRecord,
        machine: Machine,
        vmm: &Arc<Vmm>,
        boot: &Arc<BootSnapshot>,
    ) -> Self {
        Self {
            template: template.name.clone(),
            vmm: vmm.clone(),
            owner: owner.into(),
            folder: boot.folder.clone(),
            snapshot: Arc::downgrade(boot),
            image: template.image.clone(),
            machine,
            is_frozen: template.warm.is_some(),
            is_trusted: owner == OPERATOR && template.owner == OPERATOR,
        }
    }
}

impl Spec for SpareSpec {
    fn owner(&self) -> &str {
        &self.owner
    }

    fn key(&self) -> &Path {
        &self.folder
    }

    fn machine(&self) -> Machine {
        self.machine
    }

    fn is_available(&self) -> bool {
        self.snapshot.strong_count() > 0
    }

    fn is_interchangeable(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.vmm, &other.vmm) && self.snapshot.ptr_eq(&other.snapshot)
    }
}

pub struct Spare {
    pub live: LiveVm,
    /// This holds its disk, and becomes the sandbox's folder.
    pub folder: PathBuf,
}

impl Spare {
    /// It must run to its end, which `cancelled` hastens.
    pub(super) async fn start(
        home: &Home,
        gateway: &Arc<Gateway>,
        spec: &SpareSpec,
        cancelled: impl Future<Output = ()>,
    ) -> Result<Self> {
        let snapshot = spec.snapshot.upgrade().ok_or_else(|| error!(Refused, "its snapshot was evicted"))?;
        let folder = home.entry(Folder::Spares, &ids::new());

        let starting = async {
            let disk = folder.join(DISK_FILE);
            // The disk is synced now, so that the create has little left to sync.
            let copy = || {
                std::fs::create_dir(&folder)
                    .and_then(|()| files::clone(&snapshot.folder.join(DISK_FILE), &disk)?.sync_all())
            };
            block_in_place(copy).context("copying the disk")?;
            let image = image::root(home, &spec.image);
            let source = Source::Snapshot(snapshot.folder.clone());
            let launch = Launch { machine: spec.machine, image, disk, source, mode: StartMode::Background };
            Vm::start(home, &spec.vmm, &launch).await
        };
        let vm = starting.await.inspect_err(|_| files::discard(&folder))?;
        drop(snapshot);
        let mut spare = Self { live: LiveVm::new(vm), folder };
        let warming = async {
            spare.warm_up(gateway, spec).await?;
            spare.live.dial_ahead().await;
            Ok(())
        };
        let warmed = tokio::select! {
            warmed = guest::within(BOOT_DEADLINE, warming) => warmed,
            () = cancelled => Err(error!(Refused, "the pool was emptied, or others have waited too long")),
        };
        spare.live.vm.raise_priority();
        match warmed {
            Ok(()) => Ok(spare),
            Err(error) => {
                spare.end().await;
                Err(error)
            }
        }
    }

    /// Goes through a create and a command, so that their pages are mapped and, under emulation, their code
    /// is translated.
    async fn warm_up(&mut self, gateway: &Arc<Gateway>, spec: &SpareSpec) -> Result<()> {
        let guest = self.live.guest.clone();
        if spec.is_frozen {
            return self.live.vm.while_alive(guest.ping(BOOT_DEADLINE)).await.map(drop);
        }
        let no_egress = Egress::new(gateway, OPERATOR, Rules::default(), self.folder.clone());
        no_egress.audit.close();
        let wake = || WakeRequest {
            identity: Some(guest::identity(&ids::new(), "", gateway.ca_certificate())),
            forget_ended: true,
            ..WakeRequest::default()
        };
        for _ in 0..2 {
            self.live.vm.while_alive(guest.wake(wake(), BOOT_DEADLINE)).await?;
            self.live.disconnect().await;
            self.live.connect(&no_egress, self.folder.join(NAMES_FILE));
            let command =
                Command { argv: vec![b"true".into()], timeout_ms: COMMAND_LIMIT_MS, ..Command::default() };
            // An image need not have the program.
            if let Ok(mut job) = guest.start(work::Kind::Command(command)).await {
                let _ = job.finished().await;
                job.leave().await?;
            }
        }
        self.live.vm.while_alive(guest.wake(wake(), BOOT_DEADLINE)).await
    }

    pub(super) fn private_memory(&self) -> Option<u64> {
        procfs::private_memory(self.live.vm.pid())
    }

    pub(super) fn cpu_time(&self) -> Duration {
        procfs::cpu_time(self.live.vm.pid())
    }

    pub async fn end(self) {
        self.live.end(error!(Other, "the spare was not needed")).await;
        block_in_place(|| files::discard(&self.folder));
    }
}
