//! Runs a build's `RUN` steps, all in one VM where it can, and reads the layer that each has made.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use airlock_common::config::Config;
use airlock_common::error::{Context, Result};
use airlock_common::progress::Progress;
use airlock_common::refusal::Refusal;
use airlock_common::units::GIB;
use airlock_image::{Run, RunOptions};
use airlock_protocol::guest::{Command, Empty, work};
use airlock_vmm::{Machine, Size, Vmm};
use tokio::sync::OwnedMutexGuard;
use tokio::task::block_in_place;

use super::build_vm::{BuildVms, build_stopped};
use super::cache_mounts::CacheMounts;
use super::output::Output;
use super::request::{BuildRequest, Source};
use super::scrub::Scrubber;
use super::step_mounts::{self, StepDrive, StepSecrets};
use super::step_vm::{PaddedRoot, StepVm};
use crate::guest;

const DEFAULT_STEP_TIMEOUT: Duration = Duration::from_secs(3600);

/// Compilers and package managers want more than most sandboxes do.
pub fn step_size() -> Size {
    let cpus = airlock_common::procfs::cpus().min(4) as u32;
    Size { cpus, memory_bytes: 2 * GIB, disk_bytes: 64 * GIB }
}

pub struct Step<'a> {
    pub vms: &'a BuildVms,
    pub vmm: &'a Vmm,
    pub config: &'a Config,
    pub progress: &'a Progress,
    pub request: &'a BuildRequest,
    pub run: &'a Run,
    pub options: &'a RunOptions,
    /// The folder of the kernel to boot.
    pub kernel: &'a Path,
    /// The image of all the earlier steps.
    pub root: &'a Path,
}

/// What one build keeps between its steps. It must go to [`Steps::finish`].
#[derive(Default)]
pub struct Steps {
    idle: Option<StepVm>,
    /// Under `--no-cache`, a cache mount starts empty only for the first step that has it.
    emptied: BTreeSet<PathBuf>,
}

impl Steps {
    pub async fn run(&mut self, step: Step<'_>, layer: &mut dyn Write) -> Result<()> {
        let Step { vms, config, request, options, .. } = step;
        let secrets = StepSecrets::find(options, &request.build_secrets)?;
        let store = CacheMounts::new(vms.caches.of(&request.owner), config.clone());
        let _locks = step.lock_caches(&store).await?;
        if matches!(&request.source, Source::Dockerfile(_, inputs) if inputs.no_cache) {
            let caches = step_mounts::caches(options).map(|cache| store.path(cache));
            for cache in caches.filter(|cache| self.emptied.insert(cache.clone())) {
                block_in_place(|| store.remove(&cache));
            }
        }

        let root = PaddedRoot::new(step.root).context("opening the step's root")?;
        let mut vm = self.take_vm(&step, &root).await?;
        // A later step is root too, and could find a secret in the VM's free memory.
        let had_secrets = secrets.has_values;
        let scrubber = Scrubber::new(request.build_secrets.values());
        let output = Output::scrubbed(step.progress.clone(), scrubber.clone());
        match step.run_in(&mut vm, secrets, &store, output, layer).await {
            Ok(true) if !had_secrets => {
                vm.vm.disconnect().await;
                self.idle = Some(vm);
                Ok(())
            }
            outcome => vm.vm.end(outcome.map(drop)).await.map_err(|error| scrubber.scrub_error(error)),
        }
    }

    /// Ends the VM, if there is one. A later step boots another.
    pub async fn finish(&mut self) {
        if let Some(idle) = self.idle.take() {
            let _ = idle.vm.end(Ok(())).await;
        }
    }

    async fn take_vm(&mut self, step: &Step<'_>, root: &PaddedRoot<'_>) -> Result<StepVm> {
        if let Some(mut idle) = self.idle.take() {
            match idle.reuse(root, step.progress).await {
                Ok(()) => return Ok(idle),
                Err(error) if step.progress.is_cancelled() => return idle.vm.end(Err(error)).await,
                Err(error) => tracing::info!("the next step needs a new VM: {error}"),
            }
            idle.vm.end(Ok(())).await?;
        }
        let booted =
            StepVm::boot(step.vms, step.vmm, step.kernel, root, step.machine()?, step.request.payer()).await;
        booted.context("the step's VM did not boot")
    }
}

impl Step<'_> {
    fn machine(&self) -> Result<Machine> {
        self.request.reserved.map_or_else(|| self.request.size.or(step_size()).machine(), Ok)
    }

    async fn lock_caches(&self, store: &CacheMounts) -> Result<Vec<OwnedMutexGuard<()>>> {
        let locked = step_mounts::caches(self.options).filter(|cache| cache.locked);
        // Every step locks in one order, so no two wait for each other.
        let locked: BTreeSet<_> = locked.map(|cache| (store.path(cache), &cache.id)).collect();
        let mut locks = Vec::new();
        for (path, id) in locked {
            let key = path.to_string_lossy();
            let on_wait =
                || self.progress.report(format!("  waiting for another build to release the cache {id:?}"));
            tokio::select! {
                lock = self.vms.cache_locks.lock(&key, on_wait) => locks.push(lock),
                () = self.progress.cancelled() => return Err(build_stopped()),
            }
        }
        Ok(locks)
    }

    fn command(&self, secrets: Vec<Vec<u8>>) -> Command {
        let run = self.run;
        let variables = run.env.iter().map(|(name, value)| format!("{name}={value}"));
        let variables = variables.chain(self.request.egress.placeholders()).map(String::into_bytes);
        Command {
            argv: run.argv.iter().map(|word| word.as_bytes().into()).collect(),
            env: variables.chain(secrets).collect(),
            user: run.user.clone(),
            cwd: run.workdir.as_bytes().into(),
            ..Command::default()
        }
    }

    /// Returns false if the VM is known to be unfit for another step.
    async fn run_in(
        &self,
        vm: &mut StepVm,
        secrets: StepSecrets,
        store: &CacheMounts,
        mut output: Output,
        layer: &mut dyn Write,
    ) -> Result<bool> {
        let Self { request, options, progress, .. } = *self;
        let command = self.command(secrets.variables);
        guest::check_size(&command)?;
        let disk_bytes = self.machine()?.disk_bytes;
        let drive = block_in_place(|| StepDrive::write(&vm.drive_path(), disk_bytes, options, store))?;
        let begin = drive.request(secrets.files, !options.no_network);
        vm.begin(&drive, begin, self.vms.gateway.ca_certificate(), progress).await?;
        if !options.no_network {
            vm.vm.connect(&request.owner, &request.egress);
        }

        let guest = &vm.vm.live.guest;
        let step = async {
            output.follow(&mut guest.start(work::Kind::Command(command)).await?, "RUN").await?;
            vm.stop().await?;
            let mut changes = guest.start(work::Kind::Layer(Empty {})).await?;
            while let Some(data) = changes.next_data().await? {
                block_in_place(|| layer.write_all(&data)).context("saving the step's layer")?;
            }
            Ok(())
        };
        let step = async {
            tokio::select! {
                outcome = step => outcome,
                error = drive.overfilled() => Err(error),
            }
        };
        let limit = request.timeout.unwrap_or(DEFAULT_STEP_TIMEOUT);
        let Some(outcome) = vm.vm.run_within(limit, progress, step).await.transpose() else {
            let limit = humantime::format_duration(limit);
            let refusal = Refusal::BuildTimedOut(format!("RUN did not end within {limit}"));
            return Err(output.with_last_lines(refusal.into_error()));
        };

        vm.clear();
        // A command that was killed may have left half a file. One that failed has still downloaded or compiled much.
        if !(drive.has_caches_to_save() && (outcome.is_ok() || output.has_failed())) {
            return outcome.map(|()| true);
        }
        let cleared = vm.wait_until_clear(progress).await;
        match &cleared {
            Ok(_) => block_in_place(|| drive.save_caches(progress)),
            Err(_) => {
                progress.report("  the caches stay as they were, since the step's VM could not unmount them")
            }
        }
        outcome.map(|()| cleared.unwrap_or(false))
    }
}
