//! What one sandbox may take from the host, and what the host will take on.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use airlock_tests::network::Network;
use airlock_tests::{Cmd, Counter, Home, Sandbox, block_on, eventually, private_kib};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(each_vmm_has_a_cgroup_that_goes_with_it)
            .skip_if(!has_cgroups(), "needs cgroups that it may write")
            .short(),
        test!(the_disk_rate_is_bounded),
        test!(a_resting_guest_gives_its_cache_back_and_keeps_its_files),
        test!(overload_is_refused_with_a_hint),
        test!(a_key_is_held_to_its_quota),
        test!(a_greedy_sandbox_leaves_its_neighbour_working),
    ]
}

fn has_cgroups() -> bool {
    let writable = |path| rustix::fs::access(path, rustix::fs::Access::WRITE_OK).is_ok();
    ["/sys/fs/cgroup/cgroup.procs", "/sys/fs/cgroup/memory/tasks"].into_iter().any(writable)
}

fn own_cgroups(pid: u32) -> Vec<PathBuf> {
    let lines = fs::read_to_string(format!("/proc/{pid}/cgroup")).unwrap();
    let folder =
        |line: &str| Some(format!("/sys/fs/cgroup/{}", line.split_once(':')?.1.replacen(':', "", 1)).into());
    lines.lines().filter(|line| line.contains("/airlock/")).filter_map(folder).collect()
}

fn each_vmm_has_a_cgroup_that_goes_with_it() {
    let sandbox = Sandbox::create("");
    let pid = sandbox.vmm_pid();
    let setting = |names: &[&str]| {
        let mut files =
            own_cgroups(pid).into_iter().flat_map(|folder| names.iter().map(move |name| folder.join(name)));
        files.find_map(|file| fs::read_to_string(file).ok()?.split_whitespace().next()?.parse::<u64>().ok())
    };
    let memory = || setting(&["memory.max", "memory.limit_in_bytes"]);
    let cpu = || setting(&["cpu.max", "cpu.cfs_quota_us"]);
    assert!(setting(&["pids.max"]).is_some());
    assert!((512..1200).contains(&(memory().unwrap() >> 20)));
    assert_eq!(cpu(), Some(200_000));
    assert_eq!(setting(&["memory.swap.max", "memory.swappiness"]).unwrap_or(0), 0);
    assert!(matches!(setting(&["cpu.weight", "cpu.shares"]), Some(100 | 1024)));
    assert!(
        sandbox.home.airlock("doctor").run().text().contains("each VM has a cgroup for cpu, memory, pids")
    );
    let folders = own_cgroups(pid);
    drop(sandbox);
    eventually("the cgroup's removal", || !folders.iter().any(|folder| folder.exists()));
}

fn the_disk_rate_is_bounded() {
    let home = Home::fresh();
    home.configure("limits.disk_rate = '1M'");
    let sandbox = Sandbox::create_in(&home, "");
    let start = Instant::now();
    sandbox.sh("dd if=/dev/zero of=/file bs=128K count=48 oflag=direct");
    // Only a lower bound, which no slow host can break.
    assert!(start.elapsed() > Duration::from_secs(4));
}

fn a_resting_guest_gives_its_cache_back_and_keeps_its_files() {
    let home = Home::fresh();
    let sandbox = Sandbox::create_in(&home, "");
    let counter = Counter::start(&sandbox);
    let vmm = sandbox.vmm_pid();
    let crc = sandbox.write_file("/big", 150).ok();
    let grown_kib = private_kib(vmm);
    home.configure("limits.reclaim_after = '5s'");
    eventually("less memory", || private_kib(vmm) < grown_kib - (120 << 10));
    let [child] = sandbox.fork();
    for sandbox in [&sandbox, &child] {
        assert_eq!((sandbox.file_crc("/big"), counter.add(sandbox, 1)), (crc.clone(), 1));
    }
}

fn overload_is_refused_with_a_hint() {
    let home = Home::fresh();
    home.configure("limits.memory = '1G'");
    let [first, second] = [(); 2].map(|()| Sandbox::create_in(&home, ""));
    let full = "limit for memory is 1 GiB, with 1 GiB in use; remove a sandbox; try again in 5 s";
    home.airlock("create").fails(125, full);
    first.airlock("fork").fails(125, full);
    home.airlock("create --memory 2G").fails(125, "ask for less");
    let refusal = block_on(async { home.client().await.create(Default::default()).await.unwrap_err() });
    assert_eq!(refusal.retry_after(), Some(Duration::from_secs(5)));

    second.airlock("pause").ok();
    let third = Sandbox::create_in(&home, "");
    second.airlock("resume").fails(125, full);
    drop(third);
    second.airlock("resume").ok();

    for (limit, reason) in [("free_disk", "disk is full"), ("free_memory", "memory is full")] {
        home.configure(&format!("limits.{limit} = '1000T'"));
        home.airlock("create").fails(125, reason).fails(125, "try again");
    }
    assert_eq!(home.metric("refusals_total"), 7.0);
    home.assert_no_orphans("after refusals");
}

fn a_key_is_held_to_its_quota() {
    let home = Home::fresh();
    home.configure(
        "[quota.default]\nsandboxes = 1\nsnapshots = 0\ndisk = '20G'\n[quota.large]\nsandboxes = 2",
    );
    let [small, large] = ["small", "large"].map(|owner| home.airlock("key create --owner").arg(owner).ok());
    let mut serve = home.airlock("serve --listen 127.0.0.1:0").start();
    let url = serve.line().replace("export E2B_API_URL=", "");
    let post = |key: &str, path: &str| {
        Cmd::new("curl").words(&format!("-si --noproxy * -H X-API-Key:{key} -d {{}} {url}{path}")).ok()
    };
    for key in [&small, &large, &large] {
        assert!(post(key, "/sandboxes").starts_with("HTTP/1.1 201"));
    }
    let first = home.airlock("ls -q").ok().lines().next().unwrap().to_owned();
    for (key, path) in [
        (&small, "/sandboxes".into()),
        (&large, "/sandboxes".into()),
        (&small, format!("/sandboxes/{first}/fork")),
    ] {
        let reply = post(key, &path);
        assert!(
            ["HTTP/1.1 429", "retry-after: 5", "quota"].iter().all(|part| reply.contains(part)),
            "{reply}"
        );
    }
    let reply = post(&small, &format!("/sandboxes/{first}/snapshots"));
    assert!(reply.contains("quota for snapshots is 0") && !reply.contains("retry-after"), "{reply}");
    let build = format!(r#"-s --noproxy * -H X-API-Key:{small} {url}/v3/templates -d"#);
    let reply = Cmd::new("curl").words(&build).arg(r#"{"name":"vast","minFreeDiskMb":900000}"#).ok();
    assert!(reply.contains("quota for disk"), "{reply}");
    home.airlock("run -- true").ok();
}

const FLOOD_THE_NET_LINK: &str = "
import socket
out = socket.socket(type=socket.SOCK_DGRAM)
while True:
    try:
        out.sendto(bytes(1200), ('198.18.0.1', 53))
    except OSError:
        pass
";

fn a_greedy_sandbox_leaves_its_neighbour_working() {
    let net = Network::start();
    let greedy = net.sandbox("--disk 64M --memory 256M");
    let neighbour = net.sandbox("--allow api.test:$PLAIN");
    let supervisor = net.home.supervisor_pid();
    let before = private_kib(supervisor);
    greedy.exec("", "cat /dev/zero >/fill").fails(1, "No space left");
    greedy.exec("", "tail /dev/zero").fails(137, "");
    greedy.python("-d", FLOOD_THE_NET_LINK).ok();
    let endless =
        "yes >/dev/ttyS0 & yes >/dev/null & while :; do tail /dev/zero; cat /dev/zero >/fill; sync; done";
    greedy.exec("-d", endless).ok();

    for round in 0..5 {
        assert_eq!(
            neighbour.sh(&format!("echo {round} >/file; sync; curl -sS http://api.test:$PLAIN/")),
            "hello"
        );
    }
    let [child] = neighbour.fork();
    assert_eq!(child.on_disk("/file"), "4");
    let disk = fs::metadata(greedy.inspect()["disk_path"].as_str().unwrap()).unwrap();
    assert!(disk.blocks() * 512 <= 65 << 20);
    assert!(private_kib(supervisor) < before + (32 << 10));
    greedy.airlock("rm").ok();
}
