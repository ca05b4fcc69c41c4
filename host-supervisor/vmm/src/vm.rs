//! One running VM, on either back end.

use std::path::Path;
use std::time::Duration;
use std::{fs, io};

use airlock_common::error::{Context, Result, error};
use airlock_common::home::{Folder, Home};
use airlock_common::link::Dialer;
use airlock_common::task::blocking;
use airlock_common::{checksums, files, ids};
use airlock_protocol::{CONTROL_PORT, net};
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::capture::{Capture, MEMORY_FILE};
use crate::confine::{self, Uid};
use crate::console::Console;
use crate::hypervisor::Vmm;
use crate::launch::{Launch, Source, StartMode};
use crate::metadata::VmMetadata;
use crate::process::{KillSwitch, Process};
use crate::version::Backend;
use crate::{firecracker, prefetch, qemu, stall, working_set};

const METADATA_FILE: &str = "vm.json";
/// This is long enough to write out a large guest's memory on a slow disk.
const VMM_TIMEOUT: Duration = Duration::from_secs(600);

/// Dropping this leaves the VM running, as the supervisor's death would. [`Vm::destroy`] ends it.
pub struct Vm {
    pub metadata: VmMetadata,
    process: Process,
    stall: stall::Member,
    console: Console,
    is_awake: watch::Sender<bool>,
    _uid: Option<Uid>,
    /// This is why the VMM started without its cgroup's limits, if it did. `doctor` reports it.
    pub(crate) cgroup_error: Option<io::Error>,
    /// This task moves KVM's timer thread into the cgroup, which must not be removed meanwhile.
    timer_move: Option<JoinHandle<()>>,
}

impl Vm {
    pub async fn start(home: &Home, vmm: &Vmm, launch: &Launch) -> Result<Self> {
        let id = ids::new();
        let folder = home.entry(Folder::Vms, &id);
        let mut vm = tokio::task::block_in_place(|| Self::spawn(id, &folder, vmm, launch))
            .inspect_err(|_| files::discard(&folder))?;
        let started = match vmm.build.backend {
            Backend::Firecracker => vm.while_alive(firecracker::start(vmm, &vm.metadata, launch)).await,
            Backend::Qemu if launch.mode == StartMode::Stopped => {
                vm.while_alive(qemu::wait_until_loaded(&vm.metadata)).await
            }
            Backend::Qemu => Ok(()),
        };
        if let Err(error) = started {
            vm.destroy().await;
            return Err(error);
        }
        if vmm.jailer.is_some() {
            // KVM makes that thread only now.
            let cgroup = vm.metadata.cgroup.clone();
            let pid = vm.pid();
            vm.timer_move = Some(spawn_blocking(move || cgroup.add_timer_thread(pid)));
        }
        Ok(vm)
    }

    fn spawn(id: String, folder: &Path, vmm: &Vmm, launch: &Launch) -> Result<Self> {
        let preparing = "preparing the VM's folder";
        let uid = confine::is_root().then(|| Uid::allocate(vmm.uids)).transpose()?;
        let build = vmm.build.clone();
        let machine = launch.machine;
        let cgroup = vmm.cgroups.child(&id);
        let metadata = VmMetadata {
            id,
            build,
            machine,
            cgroup,
            uid: uid.as_ref().map(|uid| uid.0),
            folder: folder.into(),
        };
        fs::create_dir(folder).context(preparing)?;
        fs::write(folder.join(METADATA_FILE), serde_json::to_vec(&metadata).context(preparing)?)
            .context(preparing)?;
        match &launch.source {
            Source::Snapshot(snapshot) => checksums::link(&snapshot.join(MEMORY_FILE), &metadata.base()),
            Source::Boot { .. } => {
                fs::File::create_new(metadata.base()).and_then(|file| file.set_len(machine.memory_bytes))
            }
        }
        .context("opening the VM's memory")?;
        if let Some(uid) = &uid {
            uid.chown(&launch.disk)?;
        }

        let output = Console::create(folder).context(preparing)?;
        let console = Console::open(folder).context(preparing)?;
        let (command, mut preparation) = match metadata.build.backend {
            Backend::Firecracker => firecracker::command(vmm, &metadata, launch)?,
            Backend::Qemu => qemu::command(vmm, &metadata, launch)?,
        };
        preparation.output = Some(output);
        let cgroup = &metadata.cgroup;
        let created =
            cgroup.create(metadata.build.backend, machine).map(|entrance| preparation.cgroup = entrance);
        let (process, entered) = Process::spawn(&command, &preparation, folder)
            .inspect_err(|_| cgroup.remove())
            .context(format_args!("starting {}", vmm.binary.display()))?;
        let cgroup_error = created.and(entered).err();
        if let Some(error) = &cgroup_error {
            tracing::warn!(vm = metadata.id, "it runs without its cgroup's limits: {error}");
        }
        // This follows the exec, since a child that was starved before it would hold the supervisor's descriptors.
        if launch.mode == StartMode::Background {
            let _ = cgroup.lower_priority();
        }
        // If the host runs out of memory, the kernel kills a VM before the supervisor.
        let _ = fs::write(format!("/proc/{}/oom_score_adj", process.pid), "500");
        let is_awake = watch::Sender::new(false);
        if let Source::Snapshot(snapshot) = &launch.source {
            tokio::spawn(prefetch::run(snapshot.clone(), metadata.base(), is_awake.subscribe()));
        }
        let stall = process.join_stalls(false);
        Ok(Self { metadata, process, stall, console, is_awake, _uid: uid, cgroup_error, timer_move: None })
    }

    /// Takes over a VM that an earlier supervisor left, if it still runs.
    pub async fn adopt(home: &Home, id: &str) -> Option<Self> {
        let folder = home.entry(Folder::Vms, id);
        let metadata = fs::read(folder.join(METADATA_FILE))
            .ok()
            .and_then(|json| serde_json::from_slice::<VmMetadata>(&json).ok());
        let Some(process) = Process::find(&folder, id) else {
            metadata?.cgroup.remove();
            return None;
        };
        let Some((metadata, console)) = metadata.zip(Console::open(&folder).ok()) else {
            // The VM must not keep writing to a disk that another VM may be booted from.
            process.kill().await;
            return None;
        };
        // A supervisor of the first release may have died before it moved the VMM into its cgroup.
        let created = metadata.cgroup.create(metadata.build.backend, metadata.machine);
        let _ = created.and_then(|_| metadata.cgroup.add(&process.pid.to_string()));
        if metadata.build.backend == Backend::Firecracker {
            metadata.cgroup.add_timer_thread(process.pid);
        }
        let _uid = metadata.uid.map(Uid::adopt);
        let stall = process.join_stalls(true);
        Some(Self {
            metadata: VmMetadata { folder, ..metadata },
            process,
            stall,
            console,
            is_awake: watch::Sender::new(true),
            _uid,
            cgroup_error: None,
            timer_move: None,
        })
    }

    pub fn any_runs(home: &Home) -> bool {
        home.ids(Folder::Vms).iter().any(|id| Process::find(&home.entry(Folder::Vms, id), id).is_some())
    }

    pub fn kill_switch(&self) -> KillSwitch {
        self.process.kill_switch()
    }

    /// Notes that the guest has answered, so that the rest of its memory may be read ahead.
    pub fn mark_awake(&self) {
        self.is_awake.send_replace(true);
    }

    pub fn raise_priority(&self) {
        let _ = self.metadata.cgroup.raise_priority();
    }

    pub(crate) fn console_has(&self, text: &str) -> bool {
        self.console.tail().contains(text)
    }

    pub fn pid(&self) -> u32 {
        self.process.pid
    }

    pub fn dialer(&self) -> Dialer {
        self.dialer_for(CONTROL_PORT, "control")
    }

    pub fn net_dialer(&self) -> Dialer {
        self.dialer_for(net::PORT, "net")
    }

    fn dialer_for(&self, port: u32, name: &str) -> Dialer {
        match self.metadata.build.backend {
            Backend::Firecracker => Dialer::Vsock(firecracker::vsock_path(&self.metadata), port),
            Backend::Qemu => Dialer::Serial(qemu::socket_path(&self.metadata, name)),
        }
    }

    /// Waits for the VM to exit, and returns the cause with the end of the console.
    pub async fn exited(&self) -> String {
        self.exit_cause().await + &self.console.error_suffix()
    }

    async fn exit_cause(&self) -> String {
        match self.process.exited().await {
            _ if self.metadata.cgroup.ran_out_of_memory() => {
                "the host killed the VMM for want of memory".into()
            }
            Some(failure) => failure,
            None => self.console.halt_reason().unwrap_or("the VM ended").into(),
        }
    }

    /// Returns why the guest has halted, if its console says so. Firecracker keeps running after a power-off.
    pub fn has_halted(&self) -> Option<String> {
        self.console.halt_reason().map(|cause| format!("{cause}{}", self.console.error_suffix()))
    }

    /// Runs `work` unless the VM ends first. Any error shows the end of the console.
    pub async fn while_alive<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let _exemption = self.stall.exempt();
        let outcome = tokio::select! {
            outcome = work => outcome,
            cause = self.exit_cause() => Err(error!(Unavailable, "{cause}")),
            () = tokio::time::sleep(VMM_TIMEOUT) => Err(error!(Unavailable, "the VMM does not answer")),
        };
        outcome.map_err(|error| error.with_suffix(self.console.error_suffix()))
    }

    /// Runs `quiesce`, stops the CPUs, and captures the devices' state and the changed memory.
    pub async fn capture(&self, quiesce: impl Future<Output = ()>) -> Result<Capture> {
        let vm = &self.metadata;
        let baseline = (vm.build.backend == Backend::Qemu).then(|| qemu::read_baseline(vm));
        let uid = vm.uid;
        let pid = self.pid();
        let mapped = vm.mapped();
        // This comes first, since a snapshot touches pages too.
        let working_set = spawn_blocking(move || working_set::record(uid, pid, &mapped).unwrap_or_default());
        quiesce.await;
        let working_set = working_set.await.unwrap_or_default();
        match baseline {
            None => self.while_alive(firecracker::capture(vm, pid, working_set)).await,
            Some(baseline) => self.while_alive(qemu::capture(vm, pid, baseline?, working_set)).await,
        }
    }

    /// Lets the CPUs run, if they are stopped.
    pub async fn resume(&self) -> Result<()> {
        match self.metadata.build.backend {
            Backend::Firecracker => self.while_alive(firecracker::resume(&self.metadata)).await,
            Backend::Qemu => self.while_alive(qemu::resume(&self.metadata)).await,
        }
    }

    /// Tells the guest that its disk's file has grown to `bytes`.
    pub async fn resize_disk(&self, bytes: u64) -> Result<()> {
        match self.metadata.build.backend {
            Backend::Firecracker => self.while_alive(firecracker::rescan_disk(&self.metadata)).await,
            Backend::Qemu => self.while_alive(qemu::resize_disk(&self.metadata, bytes)).await,
        }
    }

    /// Puts another file of the same length behind a build's read-only drive, which the guest must have closed.
    pub async fn replace_image(&self, image: &Path) -> Result<()> {
        match self.metadata.build.backend {
            Backend::Firecracker => self.while_alive(firecracker::replace_image(&self.metadata, image)).await,
            Backend::Qemu => self.while_alive(qemu::replace_image(&self.metadata, image)).await,
        }
    }

    /// QEMU stops a guest whose write finds the host's disk full. This lets it try again.
    pub async fn retry_writes(&self) {
        if self.metadata.build.backend == Backend::Qemu {
            let _ = qemu::resume(&self.metadata).await;
        }
    }

    /// Call this before [`Self::resume`] if the VM was adopted, or its capture failed.
    pub async fn recover(&self) -> Result<()> {
        match self.metadata.build.backend {
            Backend::Firecracker => self.while_alive(firecracker::recover(&self.metadata)).await,
            Backend::Qemu => Ok(()),
        }
    }

    /// Makes `snapshot` the base of the next diff. The last capture must have been written into it in full.
    pub fn count_changes_from(&self, snapshot: &Path) {
        let link = match self.metadata.build.backend {
            Backend::Firecracker => self.metadata.base(),
            Backend::Qemu => self.metadata.last(),
        };
        // If this fails, the next snapshot only costs more.
        let _ = checksums::link(&snapshot.join(MEMORY_FILE), &link);
    }

    pub async fn destroy(mut self) {
        self.kill_switch().trigger();
        if let Some(timer_move) = self.timer_move.take() {
            let _ = timer_move.await;
        }
        self.process.kill().await;
        let VmMetadata { folder, cgroup, .. } = self.metadata.clone();
        let _ = blocking(move || {
            cgroup.remove();
            files::discard(&folder);
            Ok(())
        })
        .await;
    }
}
