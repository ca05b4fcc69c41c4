//! What runs for a key is charged to it: builds, boot snapshots and the pool's spares.

use std::os::unix::fs::MetadataExt;

use airlock_tests::{Cmd, Home, Running, Sandbox, eventually};
use serde_json::{Value, json};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_build_is_refused_or_queued_by_its_owners_quota).slow(),
        test!(the_list_of_a_builds_files_is_charged).slow(),
        test!(rebuilds_at_three_sizes_leave_one_boot_snapshot_after_gc).slow(),
        test!(a_keys_boot_snapshots_are_evicted_to_fit_its_storage).slow(),
        test!(a_keys_spares_are_bounded_and_cost_no_create),
    ]
}

/// A key, with a server of its own.
struct Key {
    url: String,
    key: String,
    _serve: Running,
}

impl Key {
    fn new(home: &Home) -> Self {
        Self::of(home, "guest")
    }

    fn of(home: &Home, owner: &str) -> Self {
        let key = home.airlock("key create --owner").arg(owner).ok();
        let mut serve = home.airlock("serve --listen 127.0.0.1:0").start();
        Self { url: serve.line().replace("export E2B_API_URL=", ""), key, _serve: serve }
    }

    fn call(&self, method: &str, path: &str, body: Value) -> (u16, Value) {
        let Self { url, key, .. } = self;
        let curl =
            format!(r"-sS --noproxy * -w \n%{{http_code}} -H X-API-Key:{key} -X {method} {url}{path} -d");
        let reply = Cmd::new("curl").words(&curl).arg(body.to_string()).ok();
        let (body, status) = reply.rsplit_once('\n').unwrap();
        (status.parse().unwrap(), serde_json::from_str(body).unwrap_or_default())
    }

    #[track_caller]
    fn ok(&self, method: &str, path: &str, body: Value) -> Value {
        let (status, reply) = self.call(method, path, body);
        assert!(status < 300, "{status} {reply}");
        reply
    }

    #[track_caller]
    fn refused(&self, path: &str, body: Value, status: u16, cause: &str) {
        let reply = self.call("POST", path, body);
        assert!(reply.0 == status && reply.1.to_string().contains(cause), "{reply:?}");
    }

    /// Returns the sandbox's path.
    #[track_caller]
    fn create(&self, memory_mb: u32) -> String {
        let sandbox = self.ok("POST", "/sandboxes", json!({"memoryMB": memory_mb, "timeout": 3000}));
        format!("/sandboxes/{}", sandbox["sandboxID"].as_str().unwrap())
    }

    #[track_caller]
    fn delete(&self, path: &str) {
        self.ok("DELETE", path, json!({}));
    }

    /// Returns the build's path.
    #[track_caller]
    fn request_build(&self, name: &str, memory_mb: Option<u32>) -> String {
        let build = self.ok("POST", "/v3/templates", json!({"name": name, "memoryMB": memory_mb}));
        format!("/templates/{name}/builds/{}", build["buildID"].as_str().unwrap())
    }

    #[track_caller]
    fn start_build(&self, name: &str, memory_mb: Option<u32>, command: &str) -> String {
        let build = self.request_build(name, memory_mb);
        let plan = json!({"fromTemplate": "base", "steps": [{"type": "RUN", "args": [command]}]});
        self.ok("POST", &format!("/v2{build}"), plan);
        build
    }

    fn status(&self, build: &str) -> Value {
        self.ok("GET", &format!("{build}/status"), json!({}))
    }

    /// Waits for the build's end, and asserts that its status then holds `text`.
    #[track_caller]
    fn ends_with(&self, build: &str, text: &str) {
        let began = std::time::Instant::now();
        while self.status(build)["status"] == "building" && began.elapsed() < airlock_tests::DEADLINE {
            std::thread::sleep(std::time::Duration::from_millis(500));
        }
        let status = self.status(build);
        assert!(status.to_string().contains(text), "{status}");
    }
}

const READY: &str = r#""status":"ready""#;

fn a_build_is_refused_or_queued_by_its_owners_quota() {
    let home = Home::fresh();
    home.configure("[quota.guest]\nmemory = '512M'\nsandboxes = 1\ndisk = '10G'");
    let key = Key::new(&home);
    let too_large = "quota for memory is 512 MiB, and this needs 1 GiB";
    key.refused("/v3/templates", json!({"name": "large", "memoryMB": 1024}), 400, too_large);
    let child = key.request_build("child", None);
    key.refused(&format!("/v2{child}"), json!({"fromTemplate": "code-interpreter-v1"}), 400, too_large);
    key.refused("/sandboxes", json!({"templateID": "code-interpreter-v1"}), 400, too_large);

    let sandbox = key.create(512);
    let first = key.start_build("first", None, "echo one");
    let full = "queued until there is room";
    eventually("the wait", || key.status(&first).to_string().contains(full));
    let [second, unwanted] = ["second", "unwanted"].map(|name| key.start_build(name, Some(512), "echo two"));
    key.delete("/templates/unwanted");
    key.ends_with(&unwanted, "the build was stopped");
    assert_eq!((home.vmm_pids().len(), home.metric("refusals_total")), (1, 0.0));
    home.airlock("gc").ok();

    // A build takes no sandbox's place, but its memory is the key's.
    home.configure("[quota.guest]\nmemory = '1G'\nsandboxes = 1\ndisk = '20G'");
    eventually("the first build's VM", || home.vmm_pids().len() == 2);
    assert!(!key.status(&second).to_string().contains("FROM"));
    key.ends_with(&first, READY);
    key.ends_with(&first, "the steps get");
    key.ends_with(&second, READY);
    key.delete(&sandbox);
    assert_eq!(home.metric("guest_memory_bytes"), 0.0);
}

fn the_list_of_a_builds_files_is_charged() {
    let home = Home::fresh();
    home.configure("quota.guest.memory = '192M'");
    let key = Key::new(&home);
    let long_paths =
        "d=$(printf '%0250d/' $(seq 15)) && mkdir -p /tmp/$d && cd /tmp/$d && seq 7000 | xargs touch";
    key.ends_with(&key.start_build("many", Some(192), long_paths), "so many files");
    home.configure("quota.guest.memory = '256M'");
    key.ends_with(&key.start_build("many", Some(192), long_paths), READY);
    assert_eq!(home.metric("guest_memory_bytes"), 0.0);
}

/// Returns the memory size of each boot snapshot in MiB, with the bytes that it takes.
fn boot_snapshots(home: &Home) -> (Vec<u64>, Vec<u64>) {
    let measure = |id: &String| {
        let folder = home.path().join("boots").join(id);
        let blocks: u64 =
            folder.read_dir().unwrap().map(|file| file.unwrap().metadata().unwrap().blocks()).sum();
        (folder.join("memory").metadata().unwrap().len() >> 20, blocks * 512)
    };
    let mut all: Vec<_> = home.entries("boots").iter().map(measure).collect();
    all.sort();
    all.into_iter().unzip()
}

fn rebuilds_at_three_sizes_leave_one_boot_snapshot_after_gc() {
    let home = Home::fresh();
    let key = Key::new(&home);
    for memory_mb in [300, 302, 304] {
        key.ends_with(&key.start_build("app", Some(memory_mb), "true"), READY);
    }
    // The last is that of `base`.
    assert_eq!(boot_snapshots(&home).0, [300, 302, 304, 512]);
    home.airlock("gc").ok();
    assert_eq!(boot_snapshots(&home).0, [304, 512]);
}

fn a_keys_boot_snapshots_are_evicted_to_fit_its_storage() {
    let home = Home::fresh();
    // The release wrote no note.
    std::fs::remove_file(home.path().join("boots").join(&home.entries("boots")[0]).join("note")).unwrap();
    // The VM that boots is within its create's memory.
    home.configure("quota.guest.memory = '300M'");
    let key = Key::new(&home);
    let first = key.create(300);
    let one = boot_snapshots(&home).1[0];
    drop(key);
    home.kill_supervisor();

    home.configure(&format!("quota.guest.storage = {}", one * 3 / 2));
    let key = Key::new(&home);
    key.delete(&key.create(302));
    assert_eq!(boot_snapshots(&home).0, [302, 512]);

    home.configure("quota.guest.storage = '10M'");
    key.refused("/sandboxes", json!({"memoryMB": 304}), 400, "quota for storage is 10 MiB");
    home.configure("");
    // A sandbox outlives the snapshot that it came from.
    key.ok("POST", &format!("{first}/pause"), json!({}));
    key.ok("POST", &format!("{first}/connect"), json!({"timeout": 3000}));
    home.airlock("exec").arg(first.replace("/sandboxes/", "")).words("-- true").ok();
    home.airlock("gc").ok();
    assert_eq!(boot_snapshots(&home).0, [512]);
    key.delete(&first);
}

fn a_keys_spares_are_bounded_and_cost_no_create() {
    let home = Home::fresh();
    home.configure("[pool]\n[quota]\nguest.memory = '512M'\nunpooled.spares = 0");
    let key = Key::new(&home);
    let unpooled = Key::of(&home, "unpooled");
    unpooled.delete(&unpooled.create(512));
    drop(Sandbox::create_in(&home, ""));
    home.await_spares(1);
    unpooled.delete(&unpooled.create(512));
    key.delete(&key.create(512));
    assert_eq!(home.hits_and_misses(), [0, 4], "the first spare is the operator's alone");

    // The key's sandbox and its spare are each as large as its quota.
    home.await_spares(2);
    let sandbox = key.create(512);
    drop(Sandbox::create_in(&home, ""));
    assert_eq!(home.hits_and_misses(), [2, 4]);
    home.await_spares(2);
    key.delete(&sandbox);

    home.configure("[pool]\n[quota]\nguest.memory = '256M'");
    home.await_spares(1);
}
