//! An `AIRLOCK_HOME` for a test. Dropping it stops its supervisor, and checks that nothing is left.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};

use rustix::process::Signal;
use serde_json::Value;
use tempfile::TempDir;

use crate::{Cmd, Finished, backend, binary, eventually, is_alive, on_firecracker, signal};

const NOBODY: u32 = 65534;

/// This folder is beside the binaries, and keeps the base image from run to run.
pub fn work_folder() -> PathBuf {
    let folder = std::env::current_exe().unwrap().with_file_name("e2e-work");
    fs::create_dir_all(&folder).unwrap();
    folder
}

#[derive(Clone)]
pub struct Home(Arc<Inner>);

struct Inner {
    path: PathBuf,
    binary: PathBuf,
    /// Commands run with this uid and gid, in place of the test's.
    user: Option<(u32, u32)>,
    host_changes: Option<String>,
    _folder: Option<TempDir>,
}

/// If the base image had to be built, this holds the results of the two concurrent runs that built it.
static FIRST_USE: OnceLock<[Finished; 2]> = OnceLock::new();
static SHARED: Mutex<Option<Home>> = Mutex::new(None);

/// The base image, and its snapshot at the default size. Other homes start with links to them.
static SEED: LazyLock<TempDir> = LazyLock::new(|| {
    let home = Home::empty();
    let kept = work_folder().join("images");
    if kept.exists() {
        copy_tree(&kept, home.path());
    } else {
        // Making the block store uses `scratch` too.
        home.airlock("ls").ok();
        let interrupted = home.airlock("run -- true").start();
        eventually("a build under way", || !home.entries("scratch").is_empty());
        home.kill_supervisor();
        interrupted.finish().fails(125, "supervisor went away");
        assert_eq!(home.entries("images"), [""; 0]);
        let runs = [(); 2].map(|()| home.airlock("run -- echo built").start());
        FIRST_USE.get_or_init(|| runs.map(|run| run.finish().fails(0, "")));
        copy_tree(&home.path().join("images"), &work_folder());
    }
    home.airlock("run -- true").ok();
    let seed = TempDir::new_in(work_folder()).unwrap();
    for folder in ["images", "boots", "keys", "supervisor.lock"] {
        copy_tree(&home.path().join(folder), seed.path());
    }
    seed
});

pub fn first_use() -> Option<&'static [Finished; 2]> {
    LazyLock::force(&SEED);
    FIRST_USE.get()
}

/// Copies with hard links where it can.
fn copy_tree(from: &Path, into: &Path) {
    let same_file_system = fs::metadata(from).unwrap().dev() == fs::metadata(into).unwrap().dev();
    Cmd::new("cp")
        .words(if same_file_system { "-alH" } else { "-aH --sparse=always" })
        .arg(from)
        .arg(into)
        .ok();
}

impl Home {
    /// The home that tests use unless they disturb the supervisor. As root it has a block store, as root's do.
    pub fn shared() -> Self {
        LazyLock::force(&SEED);
        SHARED.lock().unwrap().get_or_insert_with(|| Self::pooled().with_store()).clone()
    }

    /// This must be called last. It panics if the shared home holds leftovers.
    pub fn close_shared() {
        let shared = SHARED.lock().unwrap().take();
        let leaked = shared.as_ref().map(|home| home.airlock("ls -q").ok());
        drop(shared);
        if let Some(seed) = LazyLock::get(&SEED) {
            fs::remove_dir_all(seed.path()).unwrap();
        }
        assert_eq!(leaked.unwrap_or_default(), "", "sandboxes were left in the shared home");
    }

    /// A home with no template yet. Its path is too long for a socket's address, which must not matter.
    pub fn empty() -> Self {
        let folder = TempDir::new_in(work_folder()).unwrap();
        let path = folder.path().join(format!("a home, with {}", "a long name ".repeat(8)));
        fs::create_dir(&path).unwrap();
        Self::at(path, Some(folder))
    }

    fn at(path: PathBuf, _folder: Option<TempDir>) -> Self {
        let home = Self(Arc::new(Inner { path, binary: binary(), user: None, host_changes: None, _folder }));
        home.configure("");
        home
    }

    /// A home of its own, with the base template ready.
    pub fn fresh() -> Self {
        Self::empty().seeded()
    }

    /// Makes a fresh home with the pool on, as it is for users.
    pub fn pooled() -> Self {
        let home = Self::fresh();
        home.configure("[pool]");
        home
    }

    /// Links in the images under `folder`, and then keeps there those that `build` has added.
    pub fn with_kept_images<T>(&self, folder: &Path, build: impl FnOnce() -> T) -> T {
        let link_new = |from: &Path, to: &Path| {
            for image in
                fs::read_dir(from).unwrap().flatten().filter(|image| !to.join(image.file_name()).exists())
            {
                copy_tree(&image.path(), to);
            }
        };
        let own = self.path().join("images");
        let known = self.entries("images");
        fs::create_dir_all(folder).unwrap();
        link_new(folder, &own);
        let built = build();
        link_new(&own, folder);
        known.iter().for_each(|image| fs::remove_dir_all(folder.join(image)).unwrap());
        built
    }

    /// Moves the home into a block store, if that needs no sudo.
    pub fn with_store(self) -> Self {
        if crate::is_root() {
            self.airlock("storage init").ok();
        }
        self
    }

    /// Makes a home that gets whatever storage a new one does. The base image comes only after that.
    pub fn unprepared() -> Self {
        let home = Self::empty();
        home.airlock("ls").ok();
        let images = SEED.path().join("images");
        fs::read_dir(images)
            .unwrap()
            .for_each(|image| copy_tree(&image.unwrap().path(), &home.path().join("images")));
        home
    }

    /// Reads a field of `storage status`, once all that was written has reached the host's disk.
    pub fn storage_bytes(&self, field: &str) -> u64 {
        self.airlock("ls").ok();
        rustix::fs::syncfs(fs::File::open(self.path().join("sandboxes")).unwrap()).unwrap();
        self.airlock("storage status --json").json()[format!("{field}_bytes")].as_u64().unwrap()
    }

    /// Makes a fresh home inside `folder`, which may be a file system that the test has mounted.
    pub fn fresh_in(folder: &Path) -> Self {
        Self::empty_at(&folder.join("home")).seeded()
    }

    pub fn empty_at(path: &Path) -> Self {
        fs::create_dir(path).unwrap();
        Self::at(path.into(), None)
    }

    fn seeded(self) -> Self {
        for folder in ["images", "boots", "keys"] {
            copy_tree(&SEED.path().join(folder), self.path());
        }
        fs::write(self.path().join("supervisor.lock"), "").unwrap();
        self
    }

    /// A home of a user who isn't root, far from the checkout, with a copy of the binary and the base image.
    pub fn unprivileged() -> Self {
        Self::of_nobody(None).with_images()
    }

    /// Makes an empty home of a user who isn't root, on a host that the script `changes`. Root runs it before each
    /// command, in a new mount namespace. If it sets `root`, the command runs in a chroot of that folder.
    pub fn unprivileged_on(changes: &str) -> Self {
        Self::of_nobody(Some(changes.into()))
    }

    fn of_nobody(host_changes: Option<String>) -> Self {
        let folder = TempDir::new_in("/var/tmp").unwrap();
        fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755)).unwrap();
        let path = folder.path().join("home");
        let copy = folder.path().join("airlock");
        fs::create_dir(&path).unwrap();
        Cmd::new("cp").arg(binary()).arg(&copy).ok();
        // Only KVM needs that group, and `newgidmap` refuses a user who is not in its own.
        let kvm_group =
            fs::metadata("/dev/kvm").map(|kvm| kvm.gid()).ok().filter(|&gid| gid != 0 && on_firecracker());
        let user = crate::is_root().then_some((NOBODY, kvm_group.unwrap_or(NOBODY)));
        Self(Arc::new(Inner { path, binary: copy, user, host_changes, _folder: Some(folder) })).chowned()
    }

    /// Gives an unprivileged home a copy of the base image.
    pub fn with_images(self) -> Self {
        Cmd::new("cp").arg("-r").arg(SEED.path().join("images")).arg(self.path()).ok();
        self.chowned()
    }

    fn chowned(self) -> Self {
        if self.0.user.is_some() {
            Cmd::new("chown").words(&format!("-R {NOBODY}")).arg(self.path()).ok();
        }
        self
    }

    /// Asserts that the script succeeds for this home's user, on its host.
    #[track_caller]
    pub fn host_sh(&self, script: &str) {
        self.0.command(Path::new("sh")).arg("-c").arg(script).ok();
    }

    pub fn path(&self) -> &Path {
        &self.0.path
    }

    /// Prepares an `airlock` command, with `words` split at spaces.
    pub fn airlock(&self, words: &str) -> Cmd {
        self.0.airlock(words)
    }

    /// The pool is off unless `toml` has its table, so that each VM is a sandbox's.
    pub fn configure(&self, toml: &str) {
        let pool = if toml.contains("[pool]") { "" } else { "[pool]\nmemory = 0" };
        let unfinished = self.path().join("config.new");
        fs::write(&unfinished, format!("{toml}\n{pool}\n")).unwrap();
        fs::rename(unfinished, self.path().join("config.toml")).unwrap();
    }

    /// Reads a metric, named with its labels and without `airlock_`. A missing one reads as zero.
    pub fn metric(&self, name: &str) -> f64 {
        let all = self.airlock("metrics").ok();
        let name = format!("airlock_{name} ");
        all.lines().find_map(|line| line.strip_prefix(&name)).map_or(0.0, |value| value.parse().unwrap())
    }

    /// Counts the creates that the pool has served, and those that it has not.
    pub fn hits_and_misses(&self) -> [usize; 2] {
        ["hit", "miss"].map(|pool| self.metric(&format!("create_seconds_count{{pool=\"{pool}\"}}")) as usize)
    }

    #[track_caller]
    pub fn await_spares(&self, count: usize) {
        eventually(&format!("{count} spares"), || self.metric("pool_spares") as usize == count);
    }

    /// The newest entry of the supervisor's log whose message ends in `text`.
    pub fn log_entry(&self, text: &str) -> Option<Value> {
        self.0.log_entry(text)
    }

    /// The names in one of the home's folders.
    pub fn entries(&self, folder: &str) -> Vec<String> {
        self.0.entries(folder)
    }

    /// Starts the supervisor if need be.
    pub fn supervisor_pid(&self) -> u32 {
        self.airlock("ls").ok();
        self.0.last_supervisor().unwrap()
    }

    pub fn kill_supervisor(&self) {
        let pid = self.supervisor_pid();
        signal(pid, Signal::KILL);
        eventually("the supervisor's end", || !is_alive(pid));
    }

    /// Finds the home's VMMs, which are the live processes that have one of its files as stdout.
    pub fn vmm_pids(&self) -> Vec<u32> {
        self.0.vmm_pids()
    }

    /// Connects the Rust client.
    pub async fn client(&self) -> airlock_client::Client {
        self.airlock("ls").ok();
        airlock_client::Client::connect_to(self.path()).await.unwrap()
    }
}

impl Inner {
    fn airlock(&self, words: &str) -> Cmd {
        self.command(&self.binary)
            .env("AIRLOCK_HOME", &self.path)
            .env("AIRLOCK_BACKEND", backend())
            .words(words)
    }

    fn command(&self, program: &Path) -> Cmd {
        let mut cmd = Cmd::new(program);
        let Some((uid, gid)) = self.user else { return cmd };
        let Some(changes) = &self.host_changes else {
            cmd.command.uid(uid).gid(gid).current_dir("/");
            return cmd;
        };
        let script =
            format!("root=/\n{changes}\nexec chroot --userspec {uid}:{gid} --groups '' $root \"$@\"");
        Cmd::new("unshare").words("--mount sh -ec").arg(script).arg("host").arg(program)
    }

    fn entries(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path.join(folder)).into_iter().flatten();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    fn log_entry(&self, text: &str) -> Option<Value> {
        let log = fs::read_to_string(self.path.join("supervisor.log")).ok()?;
        let mut entries = log.lines().rev().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        entries.find(|entry| entry["message"].as_str().is_some_and(|message| message.ends_with(text)))
    }

    fn last_supervisor(&self) -> Option<u32> {
        Some(self.log_entry("is ready")?["pid"].as_u64()? as u32)
    }

    fn vmm_pids(&self) -> Vec<u32> {
        let pids =
            fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let ours = |pid: &u32| {
            // A simulated host's chroot is /mnt.
            let homes = [self.path.clone(), Path::new("/mnt").join(self.path.strip_prefix("/").unwrap())];
            fs::read_link(format!("/proc/{pid}/fd/1"))
                .is_ok_and(|stdout| homes.iter().any(|home| stdout.starts_with(home)))
        };
        pids.filter(ours).collect()
    }

    fn leftovers(&self) -> Vec<String> {
        let mut left: Vec<String> = self.vmm_pids().iter().map(|pid| format!("VMM {pid}")).collect();
        for folder in ["vms", "sandboxes", "snapshots", "spares", "scratch"] {
            left.extend(self.entries(folder).iter().map(|name| format!("{folder}/{name}")));
        }
        left.extend(
            self.last_supervisor().filter(|&pid| is_alive(pid)).map(|pid| format!("supervisor {pid}")),
        );
        left.extend(self.path.join("airlock.sock").exists().then(|| "the socket".into()));
        let inside = self.path.to_string_lossy().replace(' ', "\\040");
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap();
        left.extend(mounts.lines().filter(|mount| mount.contains(&inside)).map(String::from));
        let devices = fs::read_dir("/sys/block").into_iter().flatten().flatten();
        let backing_files =
            devices.filter_map(|device| fs::read_to_string(device.path().join("loop/backing_file")).ok());
        left.extend(backing_files.filter(|file| Path::new(file).starts_with(&self.path)));
        left
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        for id in self.airlock("ls -q").run().text().lines() {
            self.airlock("rm").arg(id).run();
        }
        for id in self.airlock("snapshot ls -q").run().text().lines() {
            self.airlock("snapshot rm").arg(id).run();
        }
        // A store hides its folders once it is unmounted.
        let mut left = [self.entries("sandboxes"), self.entries("snapshots")].concat();
        left.retain(|_| self.path.join("store.img").exists());
        self.airlock("shutdown").run();
        left.extend(self.leftovers());
        self.vmm_pids().into_iter().for_each(|pid| signal(pid, Signal::KILL));
        if std::thread::panicking() {
            let log = fs::read_to_string(self.path.join("supervisor.log")).unwrap_or_default();
            eprintln!("the supervisor's log:\n{log}");
        } else {
            assert!(left.is_empty(), "left behind: {left:?}");
        }
    }
}
