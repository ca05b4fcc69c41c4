//! `run`, `create`, `exec`, `ls`, `inspect` and `rm`.

use std::collections::HashSet;
use std::time::SystemTime;

use airlock_tests::{Home, Sandbox, backend, eventually, first_use, is_alive, signal, work_folder};
use rustix::process::Signal;

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(two_first_runs_after_an_interrupted_one_build_once)
            .skip_if(work_folder().join("images").exists(), "the base image is cached"),
        test!(stdio_and_the_exit_code_pass_through).short(),
        test!(it_works_without_root),
        test!(base_has_its_tools_and_mounts),
        test!(user_folder_and_environment_apply),
        test!(exit_codes_follow_docker),
        test!(sizes_reach_the_guest),
        test!(each_sandbox_has_its_own_identity_and_files).short(),
        test!(sandboxes_are_found_by_name_and_prefix),
        test!(orphans_are_reaped),
        test!(ctrl_c_reaches_the_command),
        test!(a_run_whose_client_dies_leaves_no_vm),
    ]
}

fn two_first_runs_after_an_interrupted_one_build_once() {
    let runs = first_use().unwrap();
    assert!(runs.iter().all(|run| run.text() == "built"));
    assert_eq!(runs.iter().filter(|run| run.stderr.contains("building the base template")).count(), 1);
}

fn check_stdio(home: &Home) {
    let ran =
        home.airlock("run -i -- sh -c").arg("cat; id -u; echo e >&2; exit 7").input("hi\n").fails(7, "");
    assert_eq!((ran.text().as_str(), ran.stderr.lines().last()), ("hi\n0", Some("e")));
}

fn stdio_and_the_exit_code_pass_through() {
    check_stdio(&Home::shared());
}

fn it_works_without_root() {
    check_stdio(&Home::unprivileged());
}

fn base_has_its_tools_and_mounts() {
    let sandbox = Sandbox::create("");
    sandbox.sh("for tool in bash ps curl git tar gzip adduser sudo python python3 pip; do command -v $tool || exit; done");
    sandbox.sh("grep -q trixie /etc/os-release && test -s /etc/ssl/certs/ca-certificates.crt && python -c 'import ensurepip, venv'");
    let ran = sandbox.exec("-u user", "sudo id -u").fails(0, "");
    assert_eq!((ran.text().as_str(), ran.stderr.as_str()), ("0", ""));
    let kinds = sandbox.sh("stat -fc %T / /proc /sys /dev/pts /dev/shm /sys/fs/cgroup");
    assert_eq!(kinds, "overlayfs\nproc\nsysfs\ndevpts\ntmpfs\ncgroup2fs");
    assert_eq!(sandbox.sh("ls /sys/class/net; cat /sys/class/net/lo/flags"), "airlock0\nlo\n0x9");
    assert_eq!(sandbox.sh("cat /sys/block/vd?/queue/write_cache"), "write back\nwrite back");
    assert_eq!(sandbox.sh("cat /sys/class/misc/hw_random/rng_current"), "virtio_rng.0");
    let free_page_reporting = "cut -c6 /sys/bus/virtio/drivers/virtio_balloon/virtio*/features";
    assert_eq!(sandbox.sh(free_page_reporting), "1");
}

fn user_folder_and_environment_apply() {
    let sandbox = Sandbox::create("-e A=sandbox -e B=sandbox");
    assert_eq!(sandbox.sh("echo $(id -un) $PWD $HOME $A"), "root /root /root sandbox");
    let exec =
        sandbox.exec("-u user -w /tmp -e B=exec=1 -e C", "echo $(id -un) $PWD $HOME $A $B $C >/dev/stdout");
    assert_eq!(exec.env("C", "host").ok(), "user /tmp /home/user sandbox exec=1 host");
    assert_eq!(sandbox.exec("-u 123:456", "id -u; id -G; nice").ok(), "123\n456\n0");
}

fn exit_codes_follow_docker() {
    let sandbox = Sandbox::create("");
    sandbox.exec("", "kill -TERM $$").fails(143, "");
    sandbox.exec("--timeout 1s", "sleep 600").fails(124, "timed out");
    sandbox.exec("-u ghost", "true").fails(125, "no user \"ghost\"");
    sandbox.exec("-w /nowhere", "true").fails(125, "can't work in /nowhere");
    sandbox.airlock("exec").arg("/etc/passwd").fails(126, "Permission denied");
    sandbox.airlock("exec").arg("nonesuch").fails(127, "nonesuch: command not found");
}

fn sizes_reach_the_guest() {
    let sandbox = Sandbox::create("--cpus 2 --memory 256M --disk 1G");
    let sizes = sandbox.sh("nproc; free -m | awk '/Mem/ {print $2}'; df -m --output=size / | tail -1");
    let sizes: Vec<u32> = sizes.split_whitespace().map(|number| number.parse().unwrap()).collect();
    assert!(matches!(sizes[..], [2, 190..=256, 900..=1024]), "{sizes:?}");
}

fn each_sandbox_has_its_own_identity_and_files() {
    let sandboxes = [Sandbox::create(""), Sandbox::create("")];
    let mut seen = HashSet::new();
    for sandbox in &sandboxes {
        let unique =
            sandbox.sh("od -An -N16 -tx8 /dev/urandom; cat /etc/machine-id /proc/sys/kernel/random/boot_id");
        assert!(unique.lines().all(|line| line.len() >= 32 && seen.insert(line.to_owned())), "{unique}");
        assert_eq!(sandbox.sh("test ! -e /mine && touch /mine && hostname"), sandbox.id);

        let now = || SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs();
        let before = now();
        let guest = sandbox.sh("date +%s").parse().unwrap();
        let after = now();
        assert!((before - 2..=after + 1).contains(&guest), "{guest} is not within {before}..{after}");
    }
}

fn sandboxes_are_found_by_name_and_prefix() {
    let home = Home::shared();
    let sandbox = Sandbox::create("--name findable");
    let details = home.airlock("inspect --json").arg(&sandbox.id[..8]).json();
    for (field, value) in
        [("name", "findable"), ("state", "running"), ("owner", "operator"), ("backend", &backend())]
    {
        assert_eq!(details[field], value);
    }
    assert!(home.airlock("ls").ok().lines().any(|row| row.contains(&sandbox.id) && row.contains("findable")));
    home.airlock("create --name findable").fails(125, "named \"findable\" already");

    let vmm = sandbox.vmm_pid();
    assert_eq!(home.airlock("rm findable").ok(), "findable");
    assert!(!home.entries("sandboxes").contains(&sandbox.id));
    eventually("the VMM's end", || !is_alive(vmm));
    sandbox.airlock("inspect").fails(125, "no sandbox");
}

fn orphans_are_reaped() {
    let sandbox = Sandbox::create("");
    let orphan = sandbox.sh("sleep 0.2 & echo $!");
    eventually("the orphan's end", || sandbox.exec("", &format!("test -e /proc/{orphan}")).run().code == 1);
}

fn ctrl_c_reaches_the_command() {
    let script = "trap 'echo caught; exit 3' INT; echo ready; while :; do sleep 1; done";
    let mut run = Home::shared().airlock("run -- sh -c").arg(script).start();
    assert_eq!(run.line(), "ready");
    signal(run.pid(), Signal::INT);
    assert_eq!(run.finish().fails(3, "").text(), "caught");
}

fn a_run_whose_client_dies_leaves_no_vm() {
    let home = Home::shared();
    let mut run = home.airlock("run -- sh -c").arg("hostname; sleep 600").start();
    let sandbox = Sandbox { home: home.clone(), id: run.line() };
    let vmm = sandbox.vmm_pid();
    signal(run.pid(), Signal::KILL);
    eventually("the VM's end", || !is_alive(vmm) && !home.entries("sandboxes").contains(&sandbox.id));
}
