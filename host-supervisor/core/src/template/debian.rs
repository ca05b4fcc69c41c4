//! Runs a build from Debian's archive, with the config's mirror and a VM to install in.

use std::io::Write;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use airlock_common::OPERATOR;
use airlock_common::config::Config;
use airlock_common::progress::Progress;
use airlock_image::{self as builder, DebianBuild, Installer, Run, RunOptions};
use airlock_vmm::{Backend, Size, Vmm};
use tokio::runtime::Handle;

use super::build_vm::BuildVms;
use super::request::BuildRequest;
use super::step::{Step, Steps};

/// The largest template takes a small part of this, on a slow host under emulation.
const TIMEOUT: Duration = Duration::from_hours(4);

/// Its methods block. The caller must hold the lock of builds, so that a shutdown waits for its VM.
#[derive(Clone)]
pub struct DebianBuilder {
    pub vms: BuildVms,
    pub vmm: Arc<Vmm>,
    pub config: Config,
    pub progress: Progress,
}

impl DebianBuilder {
    pub fn with_build<T>(&self, work: impl FnOnce(&DebianBuild) -> T) -> T {
        work(&DebianBuild {
            mirror: self.config.debian.mirror.as_deref(),
            keyring: self.config.debian.keyring.as_deref(),
            installer: Some(self),
            progress: &|line| self.progress.report(line),
            stopped: &|| self.progress.is_cancelled(),
        })
    }
}

impl Installer for DebianBuilder {
    fn is_emulated(&self) -> bool {
        self.vmm.build.backend == Backend::Qemu
    }

    fn run(
        &self,
        run: &Run,
        kernel: &Path,
        root: &Path,
        layer: &mut dyn Write,
    ) -> Result<(), builder::Error> {
        let failure =
            |error: &dyn std::fmt::Display| builder::Error::Host(format!("installing in a VM: {error}"));
        airlock_common::files::share_all(kernel).map_err(|error| failure(&error))?;
        // The VM is a sandbox's size, so it fits wherever one does. The request allows no network.
        let request = BuildRequest {
            size: Size::DEFAULT,
            timeout: Some(TIMEOUT),
            ..BuildRequest::of_image(OPERATOR, "")
        };
        let Self { vms, vmm, config, progress } = self;
        let options = &RunOptions::default();
        let step = Step { vms, vmm, config, progress, request: &request, run, options, kernel, root };
        let mut steps = Steps::default();
        let outcome = Handle::current().block_on(steps.run(step, layer));
        Handle::current().block_on(steps.finish());
        outcome.map_err(|error| failure(&error))
    }
}
