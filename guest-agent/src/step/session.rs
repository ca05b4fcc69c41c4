//! One step's system, from its boot until nothing of it is left.

use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;

use airlock_protocol::Describe;
use airlock_protocol::guest::failure::Kind;
use airlock_protocol::guest::{BeginStep, Failure, Mount, StepEnded};
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::runtime::{Handle, Runtime};
use tokio::sync::oneshot;

use super::kernel_state::{Baseline, Watcher};
use super::mounts::Mounts;
use super::volumes::Volumes;
use super::wait::retry;
use crate::init::{self, Drives, Guest};
use crate::process::cgroup::{WORKLOAD, read_field};
use crate::service::Agent;
use crate::{disk, net, runtime};

const KILL_TIMEOUT: Duration = Duration::from_secs(60);

/// What lasts from one step to the next.
pub struct Machine {
    guest: Guest,
    drives: Drives,
    initramfs: File,
    watcher: Watcher,
}

impl Machine {
    pub fn new(guest: Guest) -> anyhow::Result<Self> {
        Ok(Self { guest, drives: Drives::find()?, initramfs: File::open("/")?, watcher: Watcher::new()? })
    }
}

/// A step's agent, and the runtime that its requests must run on.
#[derive(Clone)]
pub struct StepAgent {
    pub agent: Agent,
    pub runtime: Handle,
}

/// What the step's thread hands back once it has booted.
struct Booted {
    agent: StepAgent,
    mounts: Mounts,
    workload_events: File,
    /// This keeps the TUN device from being closed with the step's runtime.
    device: Option<OwnedFd>,
    /// This is unset if the kernel lacks namespaces, so that any step leaves its traces.
    baseline: Option<Baseline>,
}

/// Its methods block.
pub struct Session {
    machine: Arc<Machine>,
    volumes: Arc<Volumes>,
    booted: Booted,
    thread: JoinHandle<()>,
    /// The thread ends when this is dropped.
    keep_running: oneshot::Sender<()>,
}

impl Session {
    /// After a failure the VM is of no more use.
    pub fn begin(machine: Arc<Machine>, step: BeginStep) -> Result<Self, Failure> {
        let volumes =
            Arc::new(Volumes::add(&machine.drives.disk, &step.volumes).describe("dividing the drive")?);
        let (keep_running, ended) = oneshot::channel();
        let (report, booted) = mpsc::channel();
        let run = {
            let machine = machine.clone();
            let volumes = volumes.clone();
            move || match boot(&machine, &volumes, step.mounts, step.network) {
                Ok((booted, runtime, device)) => {
                    // The network is first to be polled, so it listens by the time that the host hears of this.
                    let serving = async {
                        let _ = report.send(Ok(booted));
                        let _ = ended.await;
                    };
                    runtime.block_on(runtime::with_network(machine.guest.transport(), device, serving));
                }
                Err(error) => drop(report.send(Err(error))),
            }
        };
        let thread = std::thread::Builder::new().spawn(run).describe("starting the step's thread")?;
        let booted = booted.recv().unwrap_or_else(|error| Err(error.into())).map_err(|error| {
            error.downcast().unwrap_or_else(|error| Failure::new(Kind::Other, format!("{error:#}")))
        })?;
        Ok(Self { machine, volumes, booted, thread, keep_running })
    }

    pub fn agent(&self) -> StepAgent {
        self.booted.agent.clone()
    }

    /// Leaves the root as the layer is to have it, with nothing that could change it.
    pub fn stop(&mut self) -> Result<(), Failure> {
        let kill_all = || match read_field(&self.booted.workload_events, "populated") {
            Some(0) => Ok(()),
            _ => {
                // This spares PID 1 and the kernel's threads.
                let _ = kill(Pid::from_raw(-1), Signal::SIGKILL);
                Err(io::Error::other("one is stuck in the kernel"))
            }
        };
        retry(KILL_TIMEOUT, kill_all).describe("ending the step's processes")?;
        self.booted.mounts.remove();
        Ok(())
    }

    pub fn end(mut self) -> Result<StepEnded, Failure> {
        self.stop()?;
        let Self { machine, volumes, mut booted, thread, keep_running } = self;
        let reusable =
            booted.baseline.as_ref().is_some_and(|baseline| !machine.watcher.has_changed_since(baseline));
        let device = booted.device.take();
        drop((booted, keep_running));
        let _ = thread.join();
        // Closing it waits out several grace periods, and nothing depends on that.
        let _ = std::thread::Builder::new().spawn(|| drop(device));
        init::unmount_root(&machine.initramfs).describe("unmounting the step's root")?;
        volumes.remove().describe("unmounting the step's disk")?;
        // Only once nothing has the image open has the kernel dropped what it had cached of it.
        let image = File::options().read(true).custom_flags(libc::O_EXCL).open(&machine.drives.image);
        Ok(StepEnded { reusable: reusable && image.is_ok() })
    }
}

/// The namespaces are this thread's, and pass to every thread and process that its runtime starts.
fn boot(
    machine: &Machine,
    volumes: &Volumes,
    mounts: Vec<Mount>,
    network: bool,
) -> anyhow::Result<(Booted, Runtime, Option<OwnedFd>)> {
    let namespaces = unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWUTS);
    let drives = Drives { image: machine.drives.image.clone(), disk: volumes.device(0) };
    let system = init::boot(machine.guest, &drives, true)?;
    let device = network.then(net::create_device).transpose()?;
    let spare = device.as_ref().map(OwnedFd::try_clone).transpose()?;
    let workload_events = File::open(format!("{WORKLOAD}/cgroup.events"))?;
    let mounts = Mounts::add(mounts, volumes, &disk::path(&system.disk))?;
    let runtime = runtime::new()?;
    let agent = runtime.block_on(async { runtime::start_agent(system) })?;
    let agent = StepAgent { agent, runtime: runtime.handle().clone() };
    let baseline = namespaces.is_ok().then(|| machine.watcher.start());
    Ok((Booted { agent, mounts, workload_events, device: spare, baseline }, runtime, device))
}
