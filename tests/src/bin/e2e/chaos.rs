//! Many clients at work, while VMs and the supervisor are killed at random, and the disk under the store fills.

use std::collections::BTreeSet;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use airlock_tests::mount::Mount;
use airlock_tests::{Cmd, Home, eventually, noise, tar_of};
use rustix::process::{Pid, Signal, kill_process};

use crate::{Test, test};

const CLIENTS: u64 = 16;
const DEFAULT_OPERATIONS: usize = 2000;
const TIME_PER_OPERATION: Duration = Duration::from_secs(2);
const SEED: u64 = 9;

pub fn tests() -> Vec<Test> {
    vec![test!(nothing_acknowledged_is_lost_and_nothing_leaks).in_lane("soak").needs_root()]
}

fn dice(seed: u64) -> impl FnMut(usize) -> usize {
    let mut rolls = noise(SEED * 1000 + seed, 1 << 16).into_iter().skip(64).cycle();
    move |sides| usize::from(rolls.next().unwrap()) % sides
}

/// A sandbox or a checkpoint, and the files that it must have.
#[derive(Clone)]
struct Held {
    id: String,
    files: BTreeSet<String>,
}

struct Client<'a> {
    home: &'a Home,
    sandbox: Held,
    checkpoint: Option<Held>,
    failures: &'a AtomicUsize,
}

impl Client<'_> {
    /// A request may fail, but only with Airlock's own code. A hang is killed, and so has another.
    fn attempt(&self, command: Cmd) -> Option<String> {
        let ran = command.run();
        if ran.code == 0 {
            return Some(ran.text());
        }
        self.failures.fetch_add(1, SeqCst);
        let stderr = ran.fails(125, "").stderr;
        assert!(!stderr.contains("no checkpoint") && !stderr.contains("no sandbox"), "{stderr}");
        if stderr.contains("disk is full") {
            std::thread::sleep(Duration::from_millis(500));
        }
        None
    }

    fn insist(&self, words: &str) -> String {
        (0..50)
            .find_map(|_| self.attempt(self.home.airlock(words)))
            .unwrap_or_else(|| panic!("`{words}` never worked"))
    }

    /// A plain resume leaves a hung guest as it is.
    fn is_hung(&self) -> bool {
        let listed = self.attempt(self.home.airlock("ls")).unwrap_or_default();
        let is_hung = listed.lines().any(|line| line.contains(&self.sandbox.id) && line.contains("hung"));
        if is_hung {
            println!("{} is hung, and gets a cold boot", self.sandbox.id);
        }
        is_hung
    }

    /// Brings the sandbox back if need be, and looks at every file.
    fn verify(&self) {
        let Held { id, files } = &self.sandbox;
        let found = (0..50).find_map(|_| {
            let read =
                self.attempt(self.home.airlock(&format!("exec {id} -- sh -c")).arg("grep -rs . /srv; true"));
            if read.is_none()
                && (self.is_hung() || self.attempt(self.home.airlock("resume").arg(id)).is_none())
            {
                self.attempt(self.home.airlock("resume --cold").arg(id));
            }
            read
        });
        let found = found.unwrap_or_else(|| panic!("{id} never came back"));
        let lost = files.iter().find(|name| !found.lines().any(|line| line == format!("/srv/{name}:{name}")));
        assert_eq!(lost, None, "{id} has only {found}");
    }

    fn replace_sandbox(&mut self, new: Held) {
        let old = std::mem::replace(&mut self.sandbox, new);
        self.home.airlock("rm").arg(old.id).run();
    }

    fn operate(&mut self, roll: usize, number: usize) {
        let home = self.home;
        let Held { id, files } = self.sandbox.clone();
        let on_sandbox = |words: &str| home.airlock(words).arg(&id);
        match (roll, self.checkpoint.clone()) {
            (0..40, _) => {
                let name = format!("file-{number}");
                let upload = home.airlock(&format!("cp - {id}:/srv")).input(tar_of(&name, name.as_bytes()));
                match self.attempt(upload) {
                    Some(_) => drop(self.sandbox.files.insert(name)),
                    None => self.verify(),
                }
            }
            (40..46, old) => {
                if let Some(id) = self.attempt(on_sandbox("checkpoint")) {
                    self.checkpoint = Some(Held { id, files });
                    let _ = old.map(|old| home.airlock("snapshot rm").arg(old.id).run());
                }
            }
            (46..51, _) => {
                self.attempt(on_sandbox("pause"));
                self.attempt(on_sandbox("resume"));
            }
            (51..55, _) => {
                if let Some(id) = self.attempt(on_sandbox("fork")) {
                    self.replace_sandbox(Held { id, files });
                }
            }
            (55..59, Some(checkpoint)) => {
                self.insist(&format!("rollback {id} {}", checkpoint.id));
                self.sandbox.files = checkpoint.files;
                self.verify();
            }
            (59..63, _) => {
                self.verify();
                let id = self.insist("create");
                self.replace_sandbox(Held { id, files: BTreeSet::new() });
            }
            (63..67, _) => drop(self.attempt(home.airlock("run -- true"))),
            (67..72, _) => drop(self.attempt(home.airlock("ls"))),
            _ => self.verify(),
        }
    }

    fn finish(mut self) {
        self.verify();
        if let Some(Held { id, files }) = self.checkpoint.take() {
            let id = self.insist(&format!("fork {id}"));
            self.replace_sandbox(Held { id, files });
            self.verify();
        }
    }
}

/// With nothing left in the home: the supervisor's descriptors, its memory, the VMMs and the disk.
fn holdings(home: &Home) -> [u64; 4] {
    for (list, remove) in [("ls -q", "rm"), ("snapshot ls -q", "snapshot rm")] {
        home.airlock(list).ok().lines().for_each(|id| drop(home.airlock(remove).arg(id).ok()));
    }
    // This also empties the pool.
    home.airlock("gc").ok();
    home.assert_no_orphans("with everything removed");
    let disk_kib = home.storage_bytes("apparent") >> 10;
    [
        home.metric("supervisor_descriptors") as u64,
        home.metric("supervisor_memory_bytes") as u64 >> 10,
        home.vmm_pids().len() as u64,
        disk_kib,
    ]
}

/// The supervisor's memory rises and falls with the requests under way, so each part of a run gives its median.
fn medians<const PARTS: usize>(samples: &[u64]) -> [u64; PARTS] {
    std::array::from_fn(|at| {
        let mut part = samples[samples.len() * at / PARTS..samples.len() * (at + 1) / PARTS].to_vec();
        part.sort();
        part[part.len() / 2]
    })
}

fn nothing_acknowledged_is_lost_and_nothing_leaks() {
    let operations =
        std::env::var("AIRLOCK_SOAK_OPERATIONS").map_or(DEFAULT_OPERATIONS, |count| count.parse().unwrap());
    // The last supervisor does half of the work, so that a leak in it shows.
    let last_restart = operations / 2;
    let mount = Mount::new("ext4", 12);
    let home = Home::fresh_in(mount.path()).with_store();
    home.configure("limits.memory = '1T'\n[pool]");
    home.airlock("run -- true").ok();
    // The history opens its three files only when it is first stored or read.
    home.airlock("history").ok();
    let before = holdings(&home);
    let start = Instant::now();
    let begun = AtomicUsize::new(0);
    let failures = AtomicUsize::new(0);
    let mut kills = [0; 2];
    let mut fills = 0;
    let mut memory_kib = Vec::new();
    std::thread::scope(|scope| {
        let work = |seed| {
            let nothing = Held { id: String::new(), files: BTreeSet::new() };
            let mut client = Client { home: &home, sandbox: nothing, checkpoint: None, failures: &failures };
            let mut roll = dice(seed);
            client.sandbox.id = client.insist("create");
            while let number = begun.fetch_add(1, SeqCst)
                && number < operations
            {
                assert!(start.elapsed() < TIME_PER_OPERATION * operations as u32);
                client.operate(roll(100), number);
            }
            client.finish();
        };
        let clients: Vec<_> = (0..CLIENTS).map(|seed| scope.spawn(move || work(seed))).collect();
        let mut roll = dice(CLIENTS);
        while begun.load(SeqCst) < operations {
            let next = begun.load(SeqCst) + 10 + roll(40);
            eventually("progress", || {
                begun.load(SeqCst) >= next.min(operations)
                    || clients.iter().any(|client| client.is_finished())
            });
            assert!(begun.load(SeqCst) >= next.min(operations), "a client has failed");
            if roll(6) == 0 {
                // No guest can be protected from a program that takes all the space at once, and removals
                // under way give some back.
                let mut fillers = Vec::new();
                eventually("a stall", || {
                    fillers.push(mount.fill((mount.free_bytes() * 2 / 3).max(100 << 20)));
                    home.airlock("ls").ok().contains("stalled")
                });
                fills += 1;
            }
            if next >= last_restart {
                memory_kib.push(home.metric("supervisor_memory_bytes") as u64 >> 10);
            }
            let is_supervisor = roll(3) == 0 && next < last_restart;
            let victims = if is_supervisor { vec![home.supervisor_pid()] } else { home.vmm_pids() };
            let victim = victims.get(roll(victims.len().max(1))).and_then(|&pid| Pid::from_raw(pid as i32));
            kills[usize::from(is_supervisor)] +=
                victim.map_or(0, |pid| kill_process(pid, Signal::KILL).iter().count());
        }
    });
    let after = holdings(&home);
    println!(
        "{operations} operations in {:.0?}; {} VMs and {} supervisors killed; {fills} full disks; {} requests failed",
        start.elapsed(),
        kills[0],
        kills[1],
        failures.into_inner()
    );
    println!("descriptors, the supervisor's KiB, VMMs, KiB on disk: {before:?} before, {after:?} after");
    let fifths = medians::<5>(&memory_kib);
    println!("the last supervisor's KiB, in each fifth of its life: {fifths:?}");
    assert!(fills > 0);
    assert!(fifths[4] < fifths[2] + (8 << 10), "the supervisor's memory did not level off");
    assert_eq!((after[0], after[2]), (before[0], before[2]));
    assert!(after[1] < before[1] + (16 << 10) && after[3] < before[3] + 256);
}
