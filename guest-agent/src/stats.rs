//! Reports the guest's resource use, as its own kernel counts it.

use std::fs;
use std::io;
use std::os::fd::AsFd;
use std::time::UNIX_EPOCH;

use airlock_protocol::guest::Stats;
use nix::sys::statvfs::fstatvfs;

use crate::process::cgroup::{WORKLOAD, parse_field};

/// /proc/stat counts in hundredths of a second.
const MICROS_PER_TICK: u64 = 10_000;

pub fn read(disk: impl AsFd) -> io::Result<Stats> {
    let cpu = fs::read_to_string("/proc/stat")?;
    let memory = fs::read_to_string("/proc/meminfo")?;
    let disk = fstatvfs(disk)?;
    let ticks: Vec<u64> = cpu.split_whitespace().skip(1).map_while(|ticks| ticks.parse().ok()).collect();
    // The busy columns are user, nice, system, irq and softirq.
    let busy: u64 = [0, 1, 2, 5, 6].iter().filter_map(|&column| ticks.get(column)).sum();
    let [total, available] =
        ["MemTotal:", "MemAvailable:"].map(|key| parse_field(&memory, key).unwrap_or(0) << 10);
    Ok(Stats {
        cpu_micros: busy * MICROS_PER_TICK,
        memory_used_bytes: total.saturating_sub(available),
        memory_total_bytes: total,
        memory_cached_bytes: parse_field(&memory, "Cached:").unwrap_or(0) << 10,
        disk_used_bytes: (disk.blocks() - disk.blocks_free()) * disk.fragment_size(),
        disk_total_bytes: disk.blocks() * disk.fragment_size(),
        processes: fs::read_to_string(format!("{WORKLOAD}/pids.current"))?.trim().parse().unwrap_or(0),
        unix_nanos: UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64,
    })
}
