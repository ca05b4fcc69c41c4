//! `bench-parts HOME` prints how often in a second each shared part of a create can run, with 64 callers at once.
//!
//! It links the supervisor's crates, which the other benchmarks and the tests must not wait for.

use std::fs::{self, File};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use airlock_common::config::Config;
use airlock_common::home::{Folder, Home};
use airlock_common::progress::Progress;
use airlock_common::{files, ids};
use airlock_core::account::Ledger;
use airlock_core::store::{RecordStore, Row, Sqlite, Store};
use airlock_core::supervisor::new_disks;
use airlock_vmm::{Backend, Backends, CgroupParents, Launch, Machine, Source, StartMode, Vm};

const CALLERS: usize = 64;
const TIME: Duration = Duration::from_secs(3);
const RECORD_BYTES: usize = 1500;

fn measure(part: &str, work: impl Fn() + Sync) {
    let done = AtomicU64::new(0);
    let start = Instant::now();
    std::thread::scope(|scope| {
        for _ in 0..CALLERS {
            scope.spawn(|| {
                while start.elapsed() < TIME {
                    work();
                    done.fetch_add(1, Relaxed);
                }
            });
        }
    });
    println!("{part}\t{}", done.into_inner() as f64 / start.elapsed().as_secs_f64());
}

/// The home must have one boot snapshot, and no supervisor.
fn main() {
    let home = &Home::at(std::env::args_os().nth(1).expect("a home").as_ref()).unwrap();
    let runtime = tokio::runtime::Builder::new_multi_thread().enable_all().build().unwrap();
    let _lock = home.prepare().unwrap();
    let config = Config::load(home).unwrap();
    let machine = Machine::new(0, 0, 0).unwrap();
    measure("reading the config", || drop(Config::load(home).unwrap()));
    let ledger = Ledger::default();
    measure("admission", || ledger.allocation("owner").claim(home, &config, machine).unwrap());

    let records = Sqlite::open(home).unwrap();
    measure("storing and deleting a record", || {
        let json = "x".repeat(RECORD_BYTES);
        let rows = [Row { kind: "bench", id: ids::new(), owner: String::new(), json, was_local: false }];
        runtime.block_on(records.put(&rows)).unwrap();
        runtime.block_on(records.delete("bench", &rows[0].id)).unwrap();
    });

    let boot = home.entry(Folder::Boots, &home.ids(Folder::Boots)[0]);
    let new_disk = || {
        let folder = home.scratch().unwrap();
        files::clone(&boot.join("disk"), &folder.path().join("disk")).unwrap();
        folder
    };
    measure("copying and removing a disk", || drop(new_disk()));
    let store = Store::open(home).unwrap();
    let folders: Vec<_> = (0..4 * CALLERS).map(|_| new_disk()).collect();
    let disks: Vec<_> = folders.iter().map(|folder| folder.path().join("disk")).collect();
    let start = Instant::now();
    runtime.block_on(async { disks.chunks(CALLERS).for_each(|batch| new_disks::sync(&store, batch)) });
    println!("syncing new disks, on one thread\t{}", disks.len() as f64 / start.elapsed().as_secs_f64());

    let parents = CgroupParents::find(&config.limits);
    measure("making and removing a cgroup", || {
        let cgroup = parents.child(&ids::new());
        cgroup.create(Backend::Qemu, machine).unwrap();
        cgroup.remove();
    });

    // No lock is held for most of this, which is QEMU's own start until the kill reaches it.
    let vmm =
        runtime.block_on(Backends::default().get(Backend::Qemu, home, &config, &Progress::silent())).unwrap();
    measure("starting and killing a VMM", || {
        let folder = home.scratch().unwrap();
        let disk = folder.path().join("disk");
        File::create(&disk).unwrap();
        let image = fs::canonicalize(boot.join("disk")).unwrap();
        let launch =
            Launch { machine, image, disk, source: Source::Snapshot(boot.clone()), mode: StartMode::Running };
        runtime.block_on(async { Vm::start(home, &vmm, &launch).await.unwrap().destroy().await });
    });
}
