//! The harness that the end-to-end tests and the benchmarks share. It drives the real `airlock` binary.

mod command;
mod counter;
mod folder;
mod home;
pub mod images;
pub mod link;
pub mod mount;
pub mod network;
mod sandbox;
pub mod search;
mod snapshot;
mod terminal;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use command::{Cmd, Finished, Running};
pub use counter::Counter;
pub use folder::Folder;
pub use home::{Home, first_use, work_folder};
pub use sandbox::Sandbox;
pub use snapshot::Checkpoint;
pub use terminal::Terminal;

/// Only a hang takes this long, even under two layers of emulation.
pub const DEADLINE: Duration = Duration::from_secs(600);

/// The back end under test: `AIRLOCK_BACKEND`, or QEMU.
pub fn backend() -> String {
    std::env::var("AIRLOCK_BACKEND").unwrap_or_else(|_| "qemu".into())
}

pub fn on_firecracker() -> bool {
    backend() == "firecracker"
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

pub fn binary() -> PathBuf {
    let sibling = || std::env::current_exe().unwrap().with_file_name("airlock");
    std::env::var_os("AIRLOCK_TEST_BINARY").map_or_else(sibling, PathBuf::from)
}

pub fn on_path(program: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|folder| folder.join(program))
        .find(|path| path.is_file())
}

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < DEADLINE / 4, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(50));
    }
}

pub fn block_on<T>(work: impl Future<Output = T>) -> T {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async { tokio::time::timeout(DEADLINE, work).await.expect("it hung") })
}

/// Returns bytes that don't compress or repeat, and are the same on every run.
pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut state = seed | 1 << 63;
    let words = std::iter::repeat_with(|| {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state.to_le_bytes()
    });
    words.flatten().take(len).collect()
}

/// A tar stream of one file.
pub fn tar_of(name: &str, data: &[u8]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    let mut header = tar::Header::new_gnu();
    header.set_size(data.len() as u64);
    header.set_mode(0o644);
    header.set_uid(0);
    header.set_gid(0);
    archive.append_data(&mut header, name, data).unwrap();
    archive.into_inner().unwrap()
}

/// Says whether any thread is left. The main thread is a zombie while the others still hold its files.
pub fn is_alive(pid: u32) -> bool {
    status_field(pid, "State").is_some_and(|state| !state.starts_with('Z'))
        || status_field(pid, "Threads").is_some_and(|count| count != "1")
}

pub fn status_field(pid: u32, name: &str) -> Option<String> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

pub fn signal(pid: u32, signal: rustix::process::Signal) {
    rustix::process::kill_process(rustix::process::Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
}

/// Returns the process's anonymous memory.
pub fn private_kib(pid: u32) -> u64 {
    status_field(pid, "RssAnon").unwrap().trim_end_matches(" kB").parse().unwrap()
}
