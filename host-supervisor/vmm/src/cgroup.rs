//! A cgroup for each VM, which bounds its VMM's CPU, memory and threads. Both versions of cgroups work.

use std::path::{Path, PathBuf};
use std::{fs, io};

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
}

/// VMs' cgroups are created in these folders. A host may offer none.
#[derive(Clone, Debug, Default)]
pub struct Parents(Vec<Folder>);

impl Parents {
    pub fn find(limits: &Limits) -> Self {
        let mut parents = Self::candidates(limits);
        parents.retain(|parent| {
            parent.prepare_as_parent().is_ok() && access(&parent.path, Access::WRITE_OK).is_ok()
        });
        Self(parents)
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
            self.0.iter().flat_map(|parent| &parent.controllers).any(|enabled| enabled == *name)
        })
    }

    /// Names a VM's cgroup without creating it, so that it can be recorded first.
    pub fn child(&self, vm: &str) -> Cgroup {
        Cgroup(self.0.iter().map(|parent| Folder { path: parent.path.join(vm), ..parent.clone() }).collect())
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Cgroup(Vec<Folder>);

impl Cgroup {
    /// Makes the cgroup, and moves the process into it. The kernel takes milliseconds to do that.
    pub fn confine(
        &self,
        pid: u32,
        backend: Backend,
        machine: Machine,
        is_background: bool,
    ) -> io::Result<()> {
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
            folder.set("pids", [("max", threads.clone()), ("max", threads.clone())])?;
        }
        if is_background {
            self.set_cpu_weight(["2", "1"])?;
        }
        self.0.iter().try_for_each(|folder| fs::write(folder.path.join("cgroup.procs"), pid.to_string()))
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
        self.0.iter().for_each(|folder| drop(fs::remove_dir(&folder.path)));
    }
}
