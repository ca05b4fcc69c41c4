//! A restored VM that is no sandbox yet, and has run no user's command.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use airlock_protocol::guest::{Command, WakeRequest, work};
use tokio::task::block_in_place;
use tokio::time::Instant;

use crate::egress::{Egress, Rules};
use crate::error::{Context, Result, error};
use crate::home::Folder;
use crate::sandbox::{BOOT_DEADLINE, DISK_FILE, Live};
use crate::store::OPERATOR;
use crate::supervisor::Host;
use crate::template::{NAMES_FILE, image};
use crate::vmm::{Launch, Machine, Pace, Source, Vm, Vmm};
use crate::{files, guest, ids, procfs};

const COMMAND_LIMIT_MS: u64 = 10_000;

/// What a template's spares are made from.
#[derive(Clone)]
pub struct Recipe {
    pub template: String,
    pub vmm: Arc<Vmm>,
    pub snapshot: PathBuf,
    pub image: String,
    pub machine: Machine,
    /// The template has processes, which must stay frozen until they have a sandbox's identity.
    pub is_frozen: bool,
}

pub struct Spare {
    pub live: Live,
    /// Has its disk, and becomes the sandbox's folder.
    pub folder: PathBuf,
    pub(super) made: Instant,
    pub(super) memory: u64,
}

impl Spare {
    /// It must run to its end, which `unwanted` hastens.
    pub(super) async fn make(
        host: &Host,
        recipe: &Recipe,
        unwanted: impl Future<Output = ()>,
    ) -> Result<Self> {
        let (folder, made) = (host.home.entry(Folder::Spares, &ids::new()), Instant::now());
        let starting = async {
            let disk = folder.join(DISK_FILE);
            // Synced now, so that the create has little left to sync.
            let copy = || {
                std::fs::create_dir(&folder)
                    .and_then(|()| files::clone(&recipe.snapshot.join(DISK_FILE), &disk)?.sync_all())
            };
            block_in_place(copy).context("copying the disk")?;
            let (image, source) =
                (image::root(&host.home, &recipe.image), Source::Snapshot(recipe.snapshot.clone()));
            let launch = Launch { machine: recipe.machine, image, disk, source, pace: Pace::Background };
            Vm::start(&host.home, &recipe.vmm, &launch).await
        };
        let vm = starting.await.inspect_err(|_| files::discard(&folder))?;
        let mut spare = Self { live: Live::of(vm), folder, made, memory: 0 };
        let warming = async {
            spare.rehearse(host, recipe).await?;
            spare.live.dial_ahead().await;
            Ok(())
        };
        let warmed = tokio::select! {
            warmed = guest::within(BOOT_DEADLINE, warming) => warmed,
            () = unwanted => Err(error!(Refused, "the pool was emptied")),
        };
        spare.live.vm.bring_forward().await;
        spare.memory = procfs::private_memory(spare.live.vm.pid()).unwrap_or(recipe.machine.memory_bytes);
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
    async fn rehearse(&mut self, host: &Host, recipe: &Recipe) -> Result<()> {
        let guest = self.live.guest.clone();
        if recipe.is_frozen {
            return self.live.vm.watching(guest.ping(BOOT_DEADLINE)).await;
        }
        let no_egress = Egress::new(&host.gateway, OPERATOR, Rules::default(), self.folder.clone());
        no_egress.audit.close();
        let wake = || WakeRequest {
            identity: Some(guest::identity(&ids::new(), "", host.gateway.ca_certificate())),
            forget_ended: true,
            ..WakeRequest::default()
        };
        for _ in 0..2 {
            self.live.vm.watching(guest.wake(wake(), BOOT_DEADLINE)).await?;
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
        self.live.vm.watching(guest.wake(wake(), BOOT_DEADLINE)).await
    }

    pub(super) fn cpu_time(&self) -> Duration {
        procfs::cpu_time(self.live.vm.pid())
    }

    pub async fn end(self) {
        self.live.end(error!(Other, "the spare was not needed")).await;
        block_in_place(|| files::discard(&self.folder));
    }
}
