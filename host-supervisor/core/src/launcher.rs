//! Decides what a VM starts from, and starts it.

use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};

use airlock_common::config::{BackendChoice, Config};
use airlock_common::error::{Context, Error, ErrorKind, Result, error};
use airlock_common::files;
use airlock_common::home::{Folder, Home};
use airlock_common::progress::Progress;
use airlock_common::refusal::Refusal;
use airlock_common::task::BoxFuture;
use airlock_image::{KERNEL_FILE, MODULES_FILE, ROOT_FILE};
use airlock_vmm::{Backend, Backends, Launch, Size, Source, StartMode, Vm, Vmm, VmmVersion};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use crate::live_vm::LiveVm;
use crate::reaper::Reaper;
use crate::records::{SaveInfo, Setup};
use crate::remote::RemoteStorage;
use crate::{image, integrity};

/// How to bring saved state back.
#[derive(Clone, Copy, Debug, Default)]
pub struct RestoreOptions {
    /// The guest boots from its disk, and its memory is given up.
    pub cold: bool,
    /// This applies to a cold boot only, since memory needs the back end that saved it.
    pub backend: Option<BackendChoice>,
    /// CPUs and memory can change only with a cold boot, and the disk only for a fork.
    pub size: Size,
}

pub struct Launcher {
    home: Home,
    backends: Backends,
    storage: Option<Arc<dyn RemoteStorage>>,
    agent: &'static [u8],
    agent_version: OnceLock<String>,
    is_shutting_down: AtomicBool,
    pub(crate) reaper: Reaper,
}

/// What VMs start from: saved memory, or a kernel.
pub(crate) struct StartPlan {
    vmm: Arc<Vmm>,
    source: Source,
    /// This holds a cold boot's initramfs.
    _scratch: Option<TempDir>,
}

impl Launcher {
    pub(crate) fn new(home: Home, agent: &'static [u8], storage: Option<Arc<dyn RemoteStorage>>) -> Self {
        Self {
            home,
            backends: Backends::default(),
            storage,
            agent,
            agent_version: OnceLock::new(),
            is_shutting_down: AtomicBool::new(false),
            reaper: Reaper::default(),
        }
    }

    pub(crate) fn agent_version(&self) -> &str {
        self.agent_version.get_or_init(|| {
            format!("{}+{}", env!("CARGO_PKG_VERSION"), hex::encode(&Sha256::digest(self.agent)[..6]))
        })
    }

    /// No VM may start once a shutdown has begun.
    pub(crate) fn check_open(&self) -> Result<()> {
        if self.is_shutting_down.load(SeqCst) {
            return Err(error!(Unavailable, "the supervisor is shutting down; try again"));
        }
        Ok(())
    }

    pub(crate) fn set_shutting_down(&self, is_shutting_down: bool) {
        self.is_shutting_down.store(is_shutting_down, SeqCst);
    }

    pub fn backends(&self) -> &Backends {
        &self.backends
    }

    pub async fn backend(&self, choice: BackendChoice, progress: &Progress) -> Result<Backend> {
        self.backends.choose(choice, progress).await
    }

    /// Finds the hypervisor for `choice`, or else for the config's.
    pub fn vmm<'a>(
        &'a self,
        choice: Option<BackendChoice>,
        config: &'a Config,
        progress: &'a Progress,
    ) -> BoxFuture<'a, Result<Arc<Vmm>>> {
        Box::pin(async move {
            let backend = self.backend(choice.unwrap_or(config.backend), progress).await?;
            let vmm = self.backends.get(backend, &self.home, config, progress).await?;
            if let Some(warning) = vmm.cgroup_warning() {
                progress.report(warning);
            }
            Ok(vmm)
        })
    }

    pub(crate) async fn vmms_in_use(&self) -> Vec<VmmVersion> {
        self.backends.in_use().await
    }

    /// In a cluster, an image may so far be only in the bucket.
    pub(crate) async fn fetch_image(&self, image: &str) -> Result<()> {
        let Some(storage) = &self.storage else { return Ok(()) };
        storage.fetch_image(image).await
    }

    /// Prepares a cold boot from the kernel in `folder`. The initramfs is made in `scratch`, so that it always
    /// has this release's agent.
    pub(crate) fn boot_source(&self, folder: &Path, scratch: &Path, is_build_step: bool) -> Result<Source> {
        let initramfs = scratch.join("initramfs");
        airlock_image::write_initramfs(&folder.join(MODULES_FILE), self.agent, &initramfs)
            .context("making the initramfs")?;
        files::share(&initramfs).context("making the initramfs")?;
        Ok(Source::Boot { kernel: folder.join(KERNEL_FILE), initramfs, is_build_step })
    }

    /// Plans a restore of the saved memory in `folder`, unless there is none or `options` ask for a cold boot.
    /// A cold boot has the current back end and agent and any new size, and `setup` is changed to say so. It fails if a file is
    /// missing or plainly damaged, so that the caller destroys nothing for a restore that can't work.
    pub(crate) async fn plan(
        &self,
        setup: &mut Setup,
        saved: Option<&SaveInfo>,
        folder: &Path,
        disk: &Path,
        options: RestoreOptions,
    ) -> Result<StartPlan> {
        self.fetch_image(&setup.image).await?;
        let config = Config::load(&self.home)?;
        integrity::check_disk(disk, setup.machine)?;
        let machine = setup.machine.resized(options.size)?;
        let old_machine = std::mem::replace(&mut setup.machine, machine);
        if let Some(saved) = saved.filter(|_| !options.cold) {
            if machine != old_machine {
                return Err(Refusal::SizeNeedsColdBoot.into_error());
            }
            integrity::check_image(&self.home, &setup.image, &[ROOT_FILE])?;
            integrity::check_memory(folder, setup.machine).map_err(memory_unusable)?;
            let vmm = self.backends.compatible_with(&saved.build, &self.home, &config).await;
            return Ok(StartPlan::from_memory(vmm.map_err(memory_unusable)?, folder));
        }
        integrity::check_image(&self.home, &setup.image, &image::FILES)?;
        let vmm = self.vmm(options.backend, &config, &Progress::silent()).await?;
        setup.backend = vmm.build.backend;
        setup.agent = self.agent_version().into();
        let scratch = self.home.scratch()?;
        let kernel = self.home.entry(Folder::Images, &setup.image);
        let source = tokio::task::block_in_place(|| self.boot_source(&kernel, scratch.path(), false))?;
        Ok(StartPlan { vmm, source, _scratch: Some(scratch) })
    }

    pub(crate) async fn launch(
        &self,
        plan: &StartPlan,
        setup: &Setup,
        disk: PathBuf,
        mode: StartMode,
    ) -> Result<LiveVm> {
        let image = image::root(&self.home, &setup.image);
        let launch = Launch { machine: setup.machine, image, disk, source: plan.source.clone(), mode };
        let start = || Vm::start(&self.home, &plan.vmm, &launch);
        let started = match start().await {
            // A removed sandbox's VM may still have held the last uid.
            Err(error) if error.kind() == ErrorKind::Exhausted => {
                self.reaper.finish().await;
                start().await
            }
            started => started,
        };
        started.map(LiveVm::new)
    }
}

impl StartPlan {
    pub fn from_memory(vmm: Arc<Vmm>, folder: &Path) -> Self {
        Self { vmm, source: Source::Snapshot(folder.into()), _scratch: None }
    }

    pub fn is_cold(&self) -> bool {
        matches!(self.source, Source::Boot { .. })
    }
}

pub(crate) fn memory_unusable(cause: Error) -> Error {
    cause.with_prefix(Refusal::MemoryUnusable).with_refusals([Refusal::MemoryUnusable])
}
