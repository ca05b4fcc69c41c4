//! Who can reach what: the VMM's process, the supervisor's socket, and the agent.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use airlock_tests::images::{agent_in, initramfs};
use airlock_tests::{Cmd, Home, Sandbox, is_root, on_firecracker, status_field};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(each_vmm_has_its_own_uid_and_cannot_write_shared_files).needs_root().short(),
        test!(the_socket_is_its_owners_alone),
        test!(an_unprivileged_process_cannot_reach_the_agent).short(),
        test!(the_agent_refuses_to_run_outside_a_guest),
    ]
}

fn each_vmm_has_its_own_uid_and_cannot_write_shared_files() {
    let sandboxes = [Sandbox::create(""), Sandbox::create("")];
    let pids = sandboxes.each_ref().map(Sandbox::vmm_pid);
    let uids = pids.map(|pid| status_field(pid, "Uid").unwrap());
    assert!(uids[0] != uids[1] && uids.iter().all(|uid| !uid.split('\t').any(|uid| uid == "0")), "{uids:?}");

    let process = format!("/proc/{}", pids[0]);
    let maps = fs::read_to_string(format!("{process}/maps")).unwrap();
    let memory = maps.lines().find(|line| line.ends_with("/base") || line.ends_with("/memory")).unwrap();
    assert!(memory.contains(" rw-p "), "memory is not copy-on-write: {memory}");
    if on_firecracker() {
        assert!(!fs::exists(format!("{process}/root/etc")).unwrap(), "it is not in a jail");
        for shared in ["memory", "image"] {
            let file = fs::metadata(format!("{process}/root/{shared}")).unwrap();
            assert_eq!((file.uid(), file.mode() & 0o777), (0, 0o444));
        }
        // Firecracker filters each thread separately.
        for thread in fs::read_dir(format!("{process}/task")).unwrap() {
            let status = fs::read_to_string(thread.unwrap().path().join("status")).unwrap();
            assert!(status.contains("\nSeccomp:\t2\n"), "no seccomp filter; use a musl build:\n{status}");
        }
    } else {
        assert_eq!(["Seccomp", "NoNewPrivs"].map(|field| status_field(pids[0], field).unwrap()), ["2", "1"]);
        // The link's own mode tells how the descriptor was opened.
        assert_eq!(fs::symlink_metadata(format!("{process}/fd/0")).unwrap().mode() & 0o600, 0o400);
    }
}

fn the_socket_is_its_owners_alone() {
    let home = Home::shared();
    home.airlock("ls").ok();
    for path in [home.path(), &home.path().join("airlock.sock")] {
        assert_eq!(fs::metadata(path).unwrap().mode() & 0o077, 0, "{}", path.display());
    }
}

/// Prints what each way in gave. The agent would greet a peer that it accepted with HTTP/2 settings.
pub const KNOCK: &str = r#"
import glob, socket
def greeting(cid):
    with socket.socket(socket.AF_VSOCK) as s:
        s.settimeout(5)
        s.connect((cid, 1))
        return s.recv(9)
def attempt(way):
    try:
        return "REACHED" if way() else "closed"
    except OSError:
        return "refused"
print(*[attempt(lambda: greeting(cid)) for cid in (1, 3)], *[attempt(lambda: open(port)) for port in glob.glob("/dev/vport*")])
"#;

fn an_unprivileged_process_cannot_reach_the_agent() {
    let sandbox = Sandbox::create("");
    // Root has made it as easy as it can be.
    sandbox.sh("modprobe vsock_loopback");
    let outcomes = sandbox.python("-u user", KNOCK).ok();
    assert_eq!(outcomes.split(' ').count(), if on_firecracker() { 2 } else { 4 }, "{outcomes}");
    assert!(!outcomes.contains("REACHED"), "{outcomes}");
}

fn the_agent_refuses_to_run_outside_a_guest() {
    let folder = tempfile::tempdir_in(airlock_tests::work_folder()).unwrap();
    let agent = folder.path().join("init");
    Cmd::new("dd").arg(format!("of={}", agent.display())).input(agent_in(&initramfs(&Home::shared()))).ok();
    fs::set_permissions(&agent, fs::Permissions::from_mode(0o755)).unwrap();
    let refusal = "only as the init of an Airlock guest";
    Cmd::new(&agent).fails(1, refusal);
    if is_root() {
        // PID 1 of a container. Its user namespace leaves it no power over this host, should the guard fail.
        let container = Cmd::new("unshare").words("--user --pid --fork").arg(&agent);
        let ran = container.env(airlock_protocol::TRANSPORT_PARAMETER, "serial").run();
        assert!(ran.stderr.contains(refusal) || ran.stderr.contains("unshare failed"), "{}", ran.stderr);
    }
}
