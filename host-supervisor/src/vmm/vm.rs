//! One running VM, on either back end.

use std::fs;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::time::Duration;

use airlock_protocol::{CONTROL_PORT, handshake, net};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinHandle;

use super::capture::{Capture, MEMORY_FILE};
use super::cgroup::Cgroup;
use super::confine::{self, Uid};
use super::console::Console;
use super::process::{KillSwitch, Process};
use super::{Backend, Build, Launch, Machine, Pace, Source, Vmm, firecracker, qemu};
use crate::error::{Context, Result, blocking, error};
use crate::home::{Folder, Home};
use crate::{files, ids, socket};

const FACTS_FILE: &str = "vm.json";
/// A link to the memory file that the VM's changed pages are counted from.
const BASE_FILE: &str = "base";
/// Long enough to write out a large guest's memory on a slow disk.
const VMM_DEADLINE: Duration = Duration::from_secs(600);
/// How much of a snapshot is read ahead of the guest's faults. A larger one's rest is read on demand.
const PREFETCH_BYTES: u64 = 512 << 20;

/// What a later supervisor must know to take the VM over.
#[derive(Clone, Serialize, Deserialize)]
pub struct Facts {
    pub id: String,
    pub build: Build,
    pub machine: Machine,
    pub(super) uid: Option<u32>,
    #[serde(default)]
    cgroup: Cgroup,
    #[serde(skip)]
    pub(super) folder: PathBuf,
}

impl Facts {
    pub(super) fn base(&self) -> PathBuf {
        self.folder.join(BASE_FILE)
    }
}

/// Dropping this leaves the VM running, as the supervisor's death would. [`Vm::destroy`] ends it.
pub struct Vm {
    pub facts: Facts,
    process: Process,
    console: Console,
    _uid: Option<Uid>,
    /// The move into its cgroup, which goes on while the VMM loads. The process is not reaped before that
    /// ends, so its id can't be another's.
    confining: Option<JoinHandle<()>>,
}

impl Vm {
    pub async fn start(home: &Home, vmm: &Vmm, launch: &Launch) -> Result<Self> {
        let id = ids::new();
        let folder = home.entry(Folder::Vms, &id);
        let vm = tokio::task::block_in_place(|| Self::spawn(id, &folder, vmm, launch))
            .inspect_err(|_| files::discard(&folder))?;
        let started = match vmm.build.backend {
            Backend::Firecracker => vm.watching(firecracker::start(vmm, &vm.facts, launch)).await,
            Backend::Qemu if launch.pace == Pace::Stopped => vm.watching(qemu::loaded(&vm.facts)).await,
            Backend::Qemu => Ok(()),
        };
        if let Err(error) = started {
            vm.destroy().await;
            return Err(error);
        }
        Ok(vm)
    }

    fn spawn(id: String, folder: &Path, vmm: &Vmm, launch: &Launch) -> Result<Self> {
        let preparing = "preparing the VM's folder";
        let uid = confine::is_root().then(|| Uid::take(vmm.uids)).transpose()?;
        let (build, machine, cgroup) = (vmm.build.clone(), launch.machine, vmm.cgroups.child(&id));
        let facts =
            Facts { id, build, machine, cgroup, uid: uid.as_ref().map(|uid| uid.0), folder: folder.into() };
        fs::create_dir(folder).context(preparing)?;
        fs::write(folder.join(FACTS_FILE), serde_json::to_vec(&facts).context(preparing)?)
            .context(preparing)?;
        match &launch.source {
            Source::Snapshot(snapshot) => fs::hard_link(snapshot.join(MEMORY_FILE), facts.base()),
            Source::Boot { .. } => {
                fs::File::create_new(facts.base()).and_then(|zeros| zeros.set_len(machine.memory_bytes))
            }
        }
        .context("opening the VM's memory")?;
        if let Some(uid) = &uid {
            uid.give(&launch.disk)?;
        }

        let output = Console::create(folder).context(preparing)?;
        let console = Console::open(folder).context(preparing)?;
        let (mut command, preparation) = match facts.build.backend {
            Backend::Firecracker => firecracker::command(vmm, &facts, launch)?,
            Backend::Qemu => qemu::command(vmm, &facts, launch)?,
        };
        command.stdout(output.try_clone().context(preparing)?).stderr(output);
        let process = Process::spawn(command, preparation, folder)
            .context(format_args!("starting {}", vmm.binary.display()))?;
        if let Source::Snapshot(_) = launch.source {
            let memory = facts.base();
            tokio::task::spawn_blocking(move || files::prefetch(&memory, PREFETCH_BYTES));
        }
        let (vm, pid, is_background) = (facts.clone(), process.pid, launch.pace == Pace::Background);
        let confining = tokio::task::spawn_blocking(move || {
            // If the host runs out of memory, a VM goes before the supervisor does.
            let _ = fs::write(format!("/proc/{pid}/oom_score_adj"), "500");
            match vm.cgroup.confine(pid, vm.build.backend, vm.machine, is_background) {
                Err(error) if error.raw_os_error() != Some(libc::ESRCH) => {
                    tracing::warn!(vm = vm.id, "it runs without its cgroup's limits: {error}")
                }
                _ => {}
            }
        });
        Ok(Self { facts, process, console, _uid: uid, confining: Some(confining) })
    }

    /// Takes over a VM that an earlier supervisor left, if it still runs.
    pub async fn adopt(home: &Home, id: &str) -> Option<Self> {
        let folder = home.entry(Folder::Vms, id);
        let facts = fs::read(folder.join(FACTS_FILE))
            .ok()
            .and_then(|json| serde_json::from_slice::<Facts>(&json).ok());
        let Some(process) = Process::find(&folder, id) else {
            facts?.cgroup.remove();
            return None;
        };
        let Some((facts, console)) = facts.zip(Console::open(&folder).ok()) else {
            // It must not go on writing to a disk that another VM may be booted from.
            process.kill().await;
            return None;
        };
        // The last supervisor may have died before the move.
        let _ = facts.cgroup.confine(process.pid, facts.build.backend, facts.machine, false);
        let _uid = facts.uid.map(Uid::adopt);
        Some(Self { facts: Facts { folder, ..facts }, process, console, _uid, confining: None })
    }

    pub fn kill_switch(&self) -> KillSwitch {
        self.process.kill_switch()
    }

    pub async fn bring_forward(&mut self) {
        self.confined().await;
        let _ = self.facts.cgroup.bring_forward();
    }

    async fn confined(&mut self) {
        if let Some(confining) = self.confining.take() {
            let _ = confining.await;
        }
    }

    pub fn pid(&self) -> u32 {
        self.process.pid
    }

    pub fn dialer(&self) -> Dialer {
        self.dialer_of(CONTROL_PORT, "control")
    }

    pub fn net_dialer(&self) -> Dialer {
        self.dialer_of(net::PORT, "net")
    }

    fn dialer_of(&self, port: u32, name: &str) -> Dialer {
        match self.facts.build.backend {
            Backend::Firecracker => Dialer::Vsock(firecracker::vsock_path(&self.facts), port),
            Backend::Qemu => Dialer::Serial(qemu::socket_path(&self.facts, name)),
        }
    }

    /// Waits for the VM's end, and says what is known of its cause.
    pub async fn exited(&self) -> String {
        self.end().await + &self.console.ending()
    }

    async fn end(&self) -> String {
        match self.process.exited().await {
            _ if self.facts.cgroup.ran_out_of_memory() => "the host killed the VMM for want of memory".into(),
            Some(failure) => failure,
            None => self.console.last_words().unwrap_or("the VM ended").into(),
        }
    }

    /// Why a silent guest will never answer, if its console says so. Firecracker outlasts a power-off.
    pub fn has_halted(&self) -> Option<String> {
        self.console.last_words().map(|cause| format!("{cause}{}", self.console.ending()))
    }

    /// Does `work` unless the VM ends first. Any error shows the end of the console.
    pub async fn watching<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = tokio::select! {
            outcome = work => outcome,
            cause = self.end() => Err(error!(Unavailable, "{cause}")),
            () = tokio::time::sleep(VMM_DEADLINE) => Err(error!(Unavailable, "the VMM does not answer")),
        };
        outcome.map_err(|error| error.followed_by(self.console.ending()))
    }

    /// Stops the CPUs, and takes the devices' state and the changed memory.
    pub async fn capture(&self) -> Result<Capture> {
        match self.facts.build.backend {
            Backend::Firecracker => self.watching(firecracker::capture(&self.facts, self.pid())).await,
            Backend::Qemu => self.watching(qemu::capture(&self.facts, self.pid())).await,
        }
    }

    /// Lets the CPUs run, if they are stopped.
    pub async fn proceed(&self) -> Result<()> {
        match self.facts.build.backend {
            Backend::Firecracker => self.watching(firecracker::proceed(&self.facts)).await,
            Backend::Qemu => self.watching(qemu::proceed(&self.facts)).await,
        }
    }

    /// Must come before [`Self::proceed`] if the VM was adopted, or its capture failed.
    pub async fn recover(&self) -> Result<()> {
        match self.facts.build.backend {
            Backend::Firecracker => self.watching(firecracker::recover(&self.facts)).await,
            Backend::Qemu => Ok(()),
        }
    }

    /// Says that the last capture was written, whole, into `snapshot`.
    pub fn count_changes_from(&self, snapshot: &Path) {
        // QEMU always counts from the file that it mapped. If this fails, the next capture is a full one.
        if self.facts.build.backend == Backend::Firecracker {
            let _ = fs::hard_link(snapshot.join(MEMORY_FILE), self.facts.base());
        }
    }

    pub async fn destroy(mut self) {
        self.kill_switch().throw();
        self.confined().await;
        self.process.kill().await;
        let Facts { folder, cgroup, .. } = self.facts.clone();
        let _ = blocking(move || {
            cgroup.remove();
            files::discard(&folder);
            Ok(())
        })
        .await;
    }
}

pub trait Io: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Io for T {}

/// Opens links of one kind to one guest.
#[derive(Clone)]
pub enum Dialer {
    Vsock(PathBuf, u32),
    Serial(PathBuf),
}

impl Dialer {
    /// Returns the link, and its socket, by which it can be cut.
    pub async fn dial(&self) -> io::Result<(Box<dyn Io>, OwnedFd)> {
        let (Self::Vsock(path, _) | Self::Serial(path)) = self;
        let stream = socket::connect(path).await?;
        let socket = stream.as_fd().try_clone_to_owned()?;
        let link: Box<dyn Io> = match self {
            Self::Vsock(_, port) => Box::new(handshake::vsock(stream, *port).await?),
            Self::Serial(_) => Box::new(handshake::serial(stream, u128::from_ne_bytes(ids::random())).await?),
        };
        Ok((link, socket))
    }
}
