//! Runs one `RUN` in a fresh VM, and reads the layer that it made.

use std::io::Write;
use std::path::Path;
use std::time::Duration;

use airlock_common::error::{Context, Result};
use airlock_common::files;
use airlock_common::progress::Progress;
use airlock_common::refusal::Refusal;
use airlock_common::units::GIB;
use airlock_image::Run;
use airlock_protocol::guest::{Command, Empty, QuiesceRequest, work};
use airlock_vmm::{Size, Vmm};
use tokio::task::block_in_place;

use super::build_vm::BuildVms;
use super::output::Output;
use super::request::BuildRequest;
use crate::live_vm::BOOT_DEADLINE;

const DEFAULT_STEP_TIMEOUT: Duration = Duration::from_secs(3600);

/// Compilers and package managers want more than most sandboxes do.
fn step_size() -> Size {
    let cpus = airlock_common::procfs::cpus().min(4) as u32;
    Size { cpus, memory_bytes: 2 * GIB, disk_bytes: 64 * GIB }
}

pub struct Step<'a> {
    pub request: &'a BuildRequest,
    pub run: &'a Run,
    /// The folder of the kernel to boot.
    pub kernel: &'a Path,
    /// The image of all the earlier steps.
    pub root: &'a Path,
}

impl Step<'_> {
    pub async fn run_in_vm(
        self,
        vms: &BuildVms,
        vmm: &Vmm,
        progress: &Progress,
        layer: &mut dyn Write,
    ) -> Result<()> {
        let Self { request, run, kernel, root } = self;
        let failing = "the step's VM did not boot";
        files::share(root).context(failing)?;
        let mut machine = request.size.or(step_size()).machine()?;
        if request.disk_is_minimum {
            machine.disk_bytes = machine.disk_bytes.max(step_size().disk_bytes);
        }
        let mut vm = vms.boot(vmm, kernel, root.into(), machine, None).await.context(failing)?;
        vm.connect(&request.owner, &request.egress);

        let variables = run.env.iter().map(|(name, value)| format!("{name}={value}"));
        let command = Command {
            argv: run.argv.iter().map(|word| word.as_bytes().into()).collect(),
            env: variables.chain(request.egress.placeholders()).map(String::into_bytes).collect(),
            user: run.user.clone(),
            cwd: run.workdir.as_bytes().into(),
            ..Command::default()
        };
        let guest = &vm.live.guest;
        let mut output = Output::new(progress.clone());
        let step = async {
            output.follow(&mut guest.start(work::Kind::Command(command)).await?, "RUN").await?;
            // What it left running must not write while the layer is read.
            guest.quiesce(QuiesceRequest { template: false }, BOOT_DEADLINE).await?;
            let mut changes = guest.start(work::Kind::Layer(Empty {})).await?;
            while let Some(data) = changes.next_data().await? {
                block_in_place(|| layer.write_all(&data)).context("saving the step's layer")?;
            }
            Ok(())
        };
        let limit = request.timeout.unwrap_or(DEFAULT_STEP_TIMEOUT);
        let outcome = vm.run_within(limit, progress, step).await.transpose().unwrap_or_else(|| {
            let limit = humantime::format_duration(limit);
            Err(output.with_last_lines(
                Refusal::BuildTimedOut(format!("RUN did not end within {limit}")).into_error(),
            ))
        });
        vm.end(outcome).await
    }
}
