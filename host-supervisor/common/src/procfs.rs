//! What the kernel tells of the host's memory, and of a process.

use std::fs;
use std::io::Read;
use std::time::Duration;

/// The sum of some fields of a file whose lines are like `RssAnon:  12 kB`.
fn sum_of(path: &str, fields: &[&str]) -> Option<u64> {
    // These files tell no size, so a buffer that had to grow would cost a read for each doubling.
    let mut text = String::with_capacity(4096);
    fs::File::open(path).ok()?.read_to_string(&mut text).ok()?;
    let kib = |line: &str| {
        let (name, value) = line.split_once(':')?;
        fields.contains(&name).then(|| value.split_whitespace().next()?.parse::<u64>().ok())?
    };
    text.lines().filter_map(kib).reduce(|a, b| a + b).map(|kib| kib << 10)
}

pub fn total_memory() -> u64 {
    sum_of("/proc/meminfo", &["MemTotal"]).unwrap_or(u64::MAX)
}

pub fn available_memory() -> u64 {
    sum_of("/proc/meminfo", &["MemAvailable"]).unwrap_or(u64::MAX)
}

/// What the page cache has yet to write, to any disk.
pub fn dirty_memory() -> u64 {
    sum_of("/proc/meminfo", &["Dirty", "Writeback"]).unwrap_or(0)
}

/// The most memory that a process has had resident, and what it has in swap.
pub fn peak_memory(pid: u32) -> Option<u64> {
    sum_of(&format!("/proc/{pid}/status"), &["VmHWM", "VmSwap"])
}

/// The memory that a process shares with no file.
pub fn private_memory(pid: u32) -> Option<u64> {
    sum_of(&format!("/proc/{pid}/status"), &["RssAnon", "VmSwap"])
}

/// The CPU time of the threads that a process has now.
pub fn cpu_time(pid: u32) -> Duration {
    let nanos = |thread: fs::DirEntry| {
        fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok()
    };
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    Duration::from_nanos(threads.filter_map(nanos).sum())
}

pub fn cpus() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}
