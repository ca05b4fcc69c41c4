//! Confines commands to one cgroup, whose limits leave room for the agent. Each command gets its own leaf.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use nix::sched::{CloneFlags, unshare};

/// The guest sees no cgroup above the workload's, so those that Docker or systemd make are inside it.
pub const WORKLOAD: &str = "/sys/fs/cgroup";
/// This much memory is kept back for the agent and the kernel.
const RESERVED_MEMORY: u64 = 32 << 20;
const LEAF_PREFIX: &str = "command-";
const MAX_IDLE_LEAVES: usize = 16;
const EMPTY_POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_EMPTY_POLLS: u32 = 2000;

/// Finds the number after `key` in a file of "key number" lines.
pub fn parse_field(text: &str, key: &str) -> Option<u64> {
    text.lines()
        .find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.split_whitespace().next()?.parse().ok())
}

pub fn read_field(file: &File, key: &str) -> Option<u64> {
    let mut buffer = [0; 256];
    let len = file.read_at(&mut buffer, 0).ok()?;
    parse_field(str::from_utf8(&buffer[..len]).ok()?, key)
}

/// Makes the workload's cgroup under the real `root`, and the root of a namespace that every process inherits.
/// The agent stays outside it. Only this thread, and those that it starts, are in the namespace.
pub fn enter_namespace(root: &Path) -> io::Result<()> {
    fs::write(root.join("cgroup.subtree_control"), "+cpu +memory +pids")?;
    // Only containers use these.
    let _ = fs::write(root.join("cgroup.subtree_control"), "+cpuset +io");
    fs::create_dir(root.join("workload"))?;
    fs::write(root.join("workload/cgroup.procs"), "0")?;
    unshare(CloneFlags::CLONE_NEWCGROUP)?;
    fs::write(root.join("cgroup.procs"), "0")
}

/// Undoes [`enter_namespace`], with whatever cgroups the workload has made.
pub fn remove_workload(root: &Path) -> io::Result<()> {
    fn remove(cgroup: &Path) -> io::Result<()> {
        for entry in fs::read_dir(cgroup)? {
            let entry = entry?;
            if entry.file_type()?.is_dir() {
                remove(&entry.path())?;
            }
        }
        fs::remove_dir(cgroup)
    }
    remove(&root.join("workload"))
}

pub struct Workload {
    max_pids_per_leaf: u64,
    leaves: Mutex<Leaves>,
}

/// Making a cgroup costs more than starting a process, so empty leaves are used again.
#[derive(Default)]
struct Leaves {
    created: u64,
    idle: Vec<Leaf>,
    /// These leaves still hold processes, though their commands have exited.
    draining: Vec<PathBuf>,
    /// These are frozen while the sandbox is held.
    held: Option<Vec<PathBuf>>,
}

impl Workload {
    pub fn create() -> io::Result<Self> {
        let available =
            parse_field(&fs::read_to_string("/proc/meminfo")?, "MemAvailable:").unwrap_or(0) << 10;
        let threads: u64 = fs::read_to_string("/proc/sys/kernel/threads-max")?.trim().parse().unwrap_or(1024);
        let workload = Path::new(WORKLOAD);
        fs::write(workload.join("cgroup.subtree_control"), "+cpu +memory +pids")?;
        fs::write(
            workload.join("memory.max"),
            available.saturating_sub(RESERVED_MEMORY).max(available / 2).to_string(),
        )?;
        fs::write(workload.join("pids.max"), (threads * 3 / 4).to_string())?;
        // The limit per leaf keeps one command's fork bomb from using up every pid.
        Ok(Self { max_pids_per_leaf: threads / 4, leaves: Mutex::default() })
    }

    pub fn take_leaf(&self) -> io::Result<Leaf> {
        let mut leaves = self.leaves.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(leaf) = leaves.idle.pop() {
            return Ok(leaf);
        }
        leaves
            .draining
            .retain(|path| fs::remove_dir(path).is_err_and(|e| e.kind() != io::ErrorKind::NotFound));
        leaves.created += 1;
        let path = Path::new(WORKLOAD).join(format!("{LEAF_PREFIX}{}", leaves.created));
        drop(leaves);
        fs::create_dir(&path)?;
        fs::write(path.join("pids.max"), self.max_pids_per_leaf.to_string())?;
        Leaf::open(path)
    }

    /// Freezes every command that runs now, or thaws those. Commands that start during a hold stay free.
    pub fn set_held(&self, is_held: bool) -> io::Result<()> {
        let mut leaves = self.leaves.lock().unwrap_or_else(PoisonError::into_inner);
        if !is_held {
            for leaf in leaves.held.take().into_iter().flatten() {
                // A leaf goes when its last process has been killed.
                let _ = fs::write(leaf.join("cgroup.freeze"), "0");
            }
        } else if leaves.held.is_none() {
            let held = leaves.held.insert(Vec::new());
            for entry in fs::read_dir(WORKLOAD)?.flatten() {
                let is_populated =
                    || read_field(&File::open(entry.path().join("cgroup.events")).ok()?, "populated");
                if entry.file_name().as_encoded_bytes().starts_with(LEAF_PREFIX.as_bytes())
                    && is_populated() == Some(1)
                {
                    fs::write(entry.path().join("cgroup.freeze"), "1")?;
                    held.push(entry.path());
                }
            }
        }
        Ok(())
    }

    /// Only a `clean` leaf is reused: one in which neither the agent nor the OOM killer has killed.
    pub fn return_leaf(&self, leaf: Leaf, clean: bool) {
        let reusable = clean && leaf.is_empty();
        let mut leaves = self.leaves.lock().unwrap_or_else(PoisonError::into_inner);
        let is_frozen = leaves.held.iter().flatten().any(|held| *held == leaf.path);
        if reusable && !is_frozen && leaves.idle.len() < MAX_IDLE_LEAVES {
            leaves.idle.push(leaf);
        } else if fs::remove_dir(&leaf.path).is_err() {
            leaves.draining.push(leaf.path);
        }
    }
}

pub struct Leaf {
    pub path: PathBuf,
    /// A process joins by writing "0" here.
    pub procs: File,
    events: File,
    memory_events: File,
}

impl Leaf {
    /// When systemd starts in a cgroup of this name, it takes the one above as its root.
    pub fn for_init() -> io::Result<Self> {
        let path = Path::new(WORKLOAD).join("init.scope");
        fs::create_dir(&path)?;
        Self::open(path)
    }

    fn open(path: PathBuf) -> io::Result<Self> {
        Ok(Self {
            procs: File::options().write(true).open(path.join("cgroup.procs"))?,
            events: File::open(path.join("cgroup.events"))?,
            memory_events: File::open(path.join("memory.events"))?,
            path,
        })
    }

    pub fn oom_kills(&self) -> u32 {
        read_field(&self.memory_events, "oom_kill").unwrap_or(0) as u32
    }

    fn is_empty(&self) -> bool {
        read_field(&self.events, "populated") == Some(0)
    }

    /// Waits for killed processes to be gone, unless they are stuck in the kernel.
    pub async fn wait_until_empty(&self) {
        for _ in 0..MAX_EMPTY_POLLS {
            if self.is_empty() {
                return;
            }
            tokio::time::sleep(EMPTY_POLL_INTERVAL).await;
        }
    }
}
