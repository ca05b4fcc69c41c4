//! Checkpoints and forks that are removed when dropped, and checks of what they leave in a home.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::{Cmd, DEADLINE, Home, Sandbox, eventually, is_alive};

pub struct Checkpoint {
    pub home: Home,
    pub id: String,
}

impl Checkpoint {
    /// `airlock WORDS ID`
    pub fn airlock(&self, words: &str) -> Cmd {
        self.home.airlock(words).arg(&self.id)
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.home.path().join("snapshots").join(&self.id).join(name)
    }

    /// Returns the checkpoint's row of `snapshot ls --json`.
    #[track_caller]
    pub fn details(&self) -> Value {
        let all = self.home.airlock("snapshot ls --json").json();
        all.as_array().unwrap().iter().find(|row| row["id"] == *self.id).expect("it is listed").clone()
    }

    #[track_caller]
    pub fn fork<const N: usize>(&self) -> [Sandbox; N] {
        fork(&self.home, &self.id)
    }
}

impl Drop for Checkpoint {
    fn drop(&mut self) {
        self.airlock("snapshot rm").run();
    }
}

#[track_caller]
fn fork<const N: usize>(home: &Home, source: &str) -> [Sandbox; N] {
    let ids = home.airlock(&format!("fork -n {N} {source}")).ok();
    let children: Vec<_> = ids.lines().map(|id| Sandbox { home: home.clone(), id: id.into() }).collect();
    children.try_into().unwrap_or_else(|_| panic!("wanted {N} ids, got {ids:?}"))
}

impl Sandbox {
    #[track_caller]
    pub fn checkpoint(&self, flags: &str) -> Checkpoint {
        Checkpoint { home: self.home.clone(), id: self.airlock(&format!("checkpoint {flags}")).ok() }
    }

    #[track_caller]
    pub fn fork<const N: usize>(&self) -> [Sandbox; N] {
        fork(&self.home, &self.id)
    }

    pub fn rollback(&self, flags: &str, to: &Checkpoint) -> Cmd {
        self.airlock(&format!("rollback {flags}")).arg(&to.id)
    }

    #[track_caller]
    pub fn state(&self) -> String {
        self.inspect()["state"].as_str().unwrap().into()
    }

    /// Reads a file from the disk itself. A plain read would get the page cache, which came with the memory.
    #[track_caller]
    pub fn on_disk(&self, path: &str) -> String {
        self.airlock("exec").words(&format!("-- dd if={path} bs=64K iflag=direct status=none")).ok()
    }
}

impl Home {
    /// Runs a command under a supervisor that kills itself at `point`.
    #[track_caller]
    pub fn crash_at(&self, point: &str, words: &str) {
        self.kill_supervisor();
        self.airlock("ls").env("AIRLOCK_CRASH_AT", point).ok();
        let supervisor = self.supervisor_pid();
        let ran = self.airlock(words).run();
        assert_eq!(ran.code, 125, "`{words}` did not pass {point}: {}", ran.stderr);
        ran.fails(125, "supervisor went away");
        eventually(&format!("a crash at {point}"), || !is_alive(supervisor));
    }

    /// Asserts that every folder and VMM of the home belongs to a listed sandbox or snapshot, and none is
    /// missing.
    #[track_caller]
    pub fn assert_no_orphans(&self, when: &str) {
        let sandboxes = self.airlock("ls --json").json();
        let snapshots = self.airlock("snapshot ls -q").ok();
        let sandboxes = sandboxes.as_array().unwrap();
        let ids = sandboxes.iter().map(|sandbox| sandbox["id"].as_str().unwrap().to_owned());
        let vmms = sorted(sandboxes.iter().filter_map(|sandbox| Some(sandbox["vmm_pid"].as_u64()? as u32)));
        // A removed sandbox's VM goes just after the reply.
        let start = Instant::now();
        while self.entries("vms").len() > vmms.len() && start.elapsed() < DEADLINE / 10 {
            std::thread::sleep(Duration::from_millis(10));
        }
        assert_eq!(sorted(self.entries("sandboxes")), sorted(ids), "sandboxes, {when}");
        assert_eq!(sorted(self.entries("snapshots")), sorted(snapshots.lines()), "snapshots, {when}");
        assert_eq!(sorted(self.vmm_pids()), vmms, "VMMs, {when}");
        assert_eq!(self.entries("vms").len(), vmms.len(), "vms, {when}");
        assert_eq!(self.entries("scratch"), [""; 0], "scratch, {when}");
    }
}

fn sorted<T: Ord>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    let mut items: Vec<T> = items.into_iter().collect();
    items.sort();
    items
}
