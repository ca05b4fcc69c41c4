//! A cgroup for each VM, which bounds its VMM's CPU, memory and threads. Both versions of cgroups work.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use airlock_common::config::Limits;
use airlock_common::units::MIB;
use rustix::fs::{Access, access};
use serde::{Deserialize, Serialize};

use crate::machine::Machine;
use crate::version::Backend;

const MOUNT: &str = "/sys/fs/cgroup";
const PARENT: &str = "airlock";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
const PERIOD_MICROS: u64 = 100_000;
/// QEMU does a drive's I/O on up to 64 threads.
const MAX_THREADS: u32 = 192;
/// A VM's timer thread is looked for among this many of the kernel's newest threads.
const MAX_KERNEL_THREADS_SEARCHED: usize = 256;

/// A folder, and the controllers that work in it. Version 2 has one folder for all.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Folder {
    path: PathBuf,
    controllers: Vec<String>,
    is_v2: bool,
}

impl Folder {
    /// `settings` holds the file's name and value for version 1, then for version 2.
    fn set(&self, controller: &str, settings: [(&str, String); 2]) -> io::Result<()> {
        if !self.controllers.iter().any(|enabled| enabled == controller) {
            return Ok(());
        }
        let (file, value) = &settings[usize::from(self.is_v2)];
        fs::write(self.path.join(format!("{controller}.{file}")), value)
    }

    /// Creates the folder, and enables its controllers for its children.
    fn prepare_as_parent(&self) -> io::Result<()> {
        fs::create_dir_all(&self.path)?;
        if !self.is_v2 {
            return Ok(());
        }
        let wanted: String = self.controllers.iter().map(|controller| format!("+{controller} ")).collect();
        // A delegated folder's parent has these on already, and is not ours to write.
        let _ = fs::write(self.path.with_file_name("cgroup.subtree_control"), &wanted);
        fs::write(self.path.join("cgroup.subtree_control"), wanted)
    }

    /// Prepares the folder, and fails with the reason if this process could not move a VMM into it.
    fn check_as_parent(&self) -> Result<(), String> {
        if self.controllers.is_empty() {
            return Err("it has no controller for cpu, memory or pids; delegate them to it".into());
        }
        let is_writable = |path: &Path| access(path, Access::WRITE_OK).map_err(io::Error::from);
        self.prepare_as_parent().and_then(|()| is_writable(&self.path)).map_err(|error| {
            format!("it must be this user's and hold no process of its own, and preparing it failed: {error}")
        })?;
        // Version 2 lets a user move a process only within a subtree that is that user's.
        let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let own =
            own.lines().find_map(|line| line.strip_prefix("0::/")).map(|own| Path::new(MOUNT).join(own));
        let shared = own.iter().flat_map(|own| own.ancestors()).find(|folder| self.path.starts_with(folder));
        match shared.map(|folder| is_writable(&folder.join("cgroup.procs"))) {
            Some(Err(error)) if self.is_v2 && error.kind() == io::ErrorKind::PermissionDenied => Err(
                "the supervisor runs outside it; start it inside, as with `systemd-run --user --scope airlock restart`"
                    .into(),
            ),
            _ => Ok(()),
        }
    }
}

/// VMs' cgroups are created in these folders. A host may offer none.
#[derive(Clone, Debug, Default)]
pub struct Parents {
    folders: Vec<Folder>,
    warning: Option<String>,
}

impl Parents {
    pub fn find(limits: &Limits) -> Self {
        let mut folders = Self::candidates(limits);
        let mut problem =
            (!folders.iter().any(|folder| folder.is_v2)).then(|| "it is no cgroup v2".to_owned());
        folders.retain(|folder| folder.check_as_parent().map_err(|why| problem = Some(why)).is_ok());
        let warning = limits.cgroup.as_ref().zip(problem).map(|(named, why)| {
            format!("the cgroup {} under [limits] is not used, since {why}", named.display())
        });
        Self { folders, warning }
    }

    /// Says why the cgroup that the config names is not among these.
    pub fn warning(&self) -> Option<&str> {
        self.warning.as_deref()
    }

    /// In version 2 a cgroup with processes can have no children, so ours is beside the supervisor's. That
    /// also keeps VMs out of a service's kill scope.
    fn candidates(limits: &Limits) -> Vec<Folder> {
        let root = limits.cgroup.as_deref().unwrap_or(Path::new(MOUNT));
        if let Ok(offered) = fs::read_to_string(root.join("cgroup.controllers")) {
            let controllers = offered.split_whitespace().filter(|name| CONTROLLERS.contains(name));
            let controllers = controllers.map(String::from).collect();
            return vec![Folder { path: root.join(PARENT), controllers, is_v2: true }];
        }
        let own = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let below_own_cgroup = |line: &str| {
            let (names, path) = line.split_once(':')?.1.split_once(":/")?;
            let controllers = names.split(',').filter(|name| CONTROLLERS.contains(name)).map(String::from);
            let controllers: Vec<_> = controllers.collect();
            let own = Path::new(MOUNT).join(names).join(path);
            (!controllers.is_empty() && own.join("tasks").exists()).then(|| Folder {
                path: own.join(PARENT),
                controllers,
                is_v2: false,
            })
        };
        own.lines().filter_map(below_own_cgroup).collect()
    }

    /// Returns the controllers that work, and those that don't.
    pub fn controllers(&self) -> (Vec<&str>, Vec<&str>) {
        CONTROLLERS.iter().partition(|name| {
            self.folders.iter().flat_map(|parent| &parent.controllers).any(|enabled| enabled == *name)
        })
    }

    /// Names a VM's cgroup without creating it, so that it can be recorded first.
    pub fn child(&self, vm: &str) -> Cgroup {
        Cgroup(
            self.folders
                .iter()
                .map(|parent| Folder { path: parent.path.join(vm), ..parent.clone() })
                .collect(),
        )
    }
}

/// The open files by which a new process starts in a cgroup.
#[derive(Default)]
pub struct Entrance {
    /// In version 2, a process can be cloned straight into this.
    pub folder: Option<File>,
    members: Vec<File>,
}

impl Entrance {
    /// Moves the caller in, which must have one thread. It does not allocate.
    pub fn enter(&self) -> io::Result<()> {
        self.members.iter().try_for_each(|mut members| members.write_all(b"0"))
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cgroup(Vec<Folder>);

impl Cgroup {
    /// Makes the cgroup, with its limits.
    pub fn create(&self, backend: Backend, machine: Machine) -> io::Result<Entrance> {
        let mut entrance = Entrance::default();
        // The VMM's own threads get one CPU more.
        let quota = u64::from(machine.cpus + 1) * PERIOD_MICROS;
        // This leaves room for page tables and cached files, and for the code that QEMU has translated.
        let overhead = if backend == Backend::Qemu { 640 * MIB } else { 256 * MIB };
        let memory = (machine.memory_bytes + machine.memory_bytes / 16 + overhead).to_string();
        let threads = (MAX_THREADS + machine.cpus).to_string();
        for folder in &self.0 {
            fs::create_dir_all(&folder.path)?;
            folder.set(
                "cpu",
                [("cfs_quota_us", quota.to_string()), ("max", format!("{quota} {PERIOD_MICROS}"))],
            )?;
            folder.set("memory", [("limit_in_bytes", memory.clone()), ("max", memory.clone())])?;
            // Swap would leave a guest's memory on the host's disk. A kernel without swap lacks the file.
            let _ = folder.set("memory", [("swappiness", "0".into()), ("swap.max", "0".into())]);
            folder.set("pids", [("max", threads.clone()), ("max", threads.clone())])?;
            // In version 1, a thread that moves only itself needs no host-wide lock.
            let members = folder.path.join(if folder.is_v2 { "cgroup.procs" } else { "tasks" });
            entrance.members.push(File::options().write(true).open(members)?);
            entrance.folder = folder.is_v2.then(|| File::open(&folder.path)).transpose()?;
        }
        Ok(entrance)
    }

    /// Moves a running process in. The kernel takes milliseconds to do that.
    pub fn add(&self, pid: &str) -> io::Result<()> {
        self.0.iter().try_for_each(|folder| fs::write(folder.path.join("cgroup.procs"), pid))
    }

    /// Moves in the kernel thread that KVM runs the VM's PIT on, since a guest can keep it busy. That needs root,
    /// outside any PID namespace.
    pub fn add_timer_thread(&self, vmm_pid: u32) {
        let name = format!("kvm-pit/{vmm_pid}\n");
        let is_timer =
            |pid: &&str| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|own| own == name);
        // Every kernel thread is a child of process 2.
        let threads = fs::read_to_string("/proc/2/task/2/children").unwrap_or_default();
        if let Some(thread) =
            threads.split_whitespace().rev().take(MAX_KERNEL_THREADS_SEARCHED).find(is_timer)
        {
            let _ = self.add(thread);
        }
    }

    pub fn lower_priority(&self) -> io::Result<()> {
        self.set_cpu_weight(["2", "1"])
    }

    /// Gives a background VM the same CPU weight as any other.
    pub fn raise_priority(&self) -> io::Result<()> {
        self.set_cpu_weight(["1024", "100"])
    }

    fn set_cpu_weight(&self, [shares, weight]: [&str; 2]) -> io::Result<()> {
        self.0
            .iter()
            .try_for_each(|folder| folder.set("cpu", [("shares", shares.into()), ("weight", weight.into())]))
    }

    pub fn ran_out_of_memory(&self) -> bool {
        let events = |folder: &Folder| {
            fs::read_to_string(folder.path.join(if folder.is_v2 {
                "memory.events"
            } else {
                "memory.oom_control"
            }))
            .ok()
        };
        let has_kills = |events: String| {
            events.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|kills| kills != "0"))
        };
        self.0.iter().filter_map(events).any(has_kills)
    }

    pub fn remove(&self) {
        for folder in &self.0 {
            // The timer thread leaves a moment after the VMM.
            for _ in 0..50 {
                if !fs::remove_dir(&folder.path)
                    .is_err_and(|error| error.kind() == io::ErrorKind::ResourceBusy)
                {
                    break;
                }
                std::thread::sleep(Duration::from_millis(2));
            }
        }
    }
}
