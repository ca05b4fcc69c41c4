//! Large reads and writes on a volume, beside `airlock cp`; and a walk of many files, beside sshfs.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use airlock_tests::{Folder, Home, Sandbox, noise, on_firecracker};

use crate::packages::extracted;
use crate::report::{at_least, at_most, samples, skipped, times};
use crate::turns::{in_turns, work, work_after};

const MIB: usize = 64;
const ROUNDS: usize = 7;
const SFTP_SERVER: &str = "/usr/lib/openssh/sftp-server";
const WALKS: usize = 3;
const TREE: &str = "for a in $(seq 100); do mkdir -p $0/$a; (cd $0/$a; touch $(seq 100)); done";

pub fn bench() {
    let home = Home::fresh();
    home.airlock("volume create data").ok();
    transfers(&Sandbox::create_in(&home, "-v data:/data"));
    if on_firecracker() || !fs::exists(SFTP_SERVER).unwrap() {
        return skipped("the walk", "its peer needs QEMU and OpenSSH's sftp-server");
    }
    walks(&home);
}

/// Each is compared with the copy that goes the same way. A write ends when the host has it, unsynced, as that copy does.
fn transfers(sandbox: &Sandbox) {
    let folder = Folder::with("");
    fs::write(folder.join("in"), noise(1, MIB << 20)).unwrap();
    let write = format!("dd if=/dev/zero of=/data/file bs=1M count={MIB}");
    let works = vec![
        work("cp into the guest", || folder.inside(sandbox.cp("in @/file")).ok()),
        work("cp out of the guest", || folder.inside(sandbox.cp("@/file out")).ok()),
        work_after("a write", || sandbox.sh("rm -f /data/file"), || sandbox.sh(&write)),
        work_after(
            "a read",
            || sandbox.sh("dd if=/data/file iflag=nocache count=0"),
            || sandbox.sh("dd if=/data/file of=/dev/null bs=1M"),
        ),
    ];
    let rates = |measure: &str, taken: Vec<Duration>| {
        samples(measure, "MB/s", taken.iter().map(|time| (MIB << 20) as f64 / 1e6 / time.as_secs_f64()))
    };
    let [cp_in, cp_out, write, read] = in_turns(works, ROUNDS, rates)[..] else { unreachable!() };
    at_least("a read, to cp into the guest", read / cp_in, 0.7);
    at_least("a write, to cp out of the guest", write / cp_out, 0.7);
}

/// sshfs speaks to the host's server over a command's stdin and stdout. So it has the same link, and no encryption.
fn mount_by_sshfs(sandbox: &Sandbox, folder: &Folder) -> [Child; 2] {
    let mut server = Command::new(SFTP_SERVER);
    let mut server = server
        .arg("-R")
        .current_dir(folder.join(""))
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let mut client = sandbox.exec("-i", "mkdir /sshfs; exec sshfs -f -o passive : /sshfs").command;
    let client =
        client.stdin(server.stdout.take().unwrap()).stdout(server.stdin.take().unwrap()).spawn().unwrap();
    sandbox.until("mountpoint /sshfs");
    [server, client]
}

fn walks(home: &Home) {
    let folder = Folder::with("mkdir context trees");
    fs::hard_link(extracted("sshfs.tar", "sshfs"), folder.join("context/sshfs.tar")).unwrap();
    fs::write(folder.join("context/Dockerfile"), "FROM base\nADD sshfs.tar /\n").unwrap();
    folder.inside(home.airlock("template build sshfs context")).ok();
    let sandbox = Sandbox::create_in(home, "--template sshfs -v data:/data");
    // Each walk has a tree of its own, of which the guest has cached nothing.
    let files = home.path().join("volumes").join(&home.entries("volumes")[0]).join("files");
    for tree in 0..=WALKS {
        folder.sh(&format!("cd trees; sh -c '{TREE}' {tree}; cp -r {tree} '{}'", files.display()));
    }
    let peer = mount_by_sshfs(&sandbox, &folder);
    let walk = |top: &'static str| {
        let mut trees = 0..;
        let sandbox = &sandbox;
        move || {
            assert_eq!(
                sandbox.sh(&format!("find {top}/{} -type f -size 0 | wc -l", trees.next().unwrap())),
                "10000"
            )
        }
    };
    let works = vec![work("a walk of 10,000 files", walk("/data")), work("  by sshfs", walk("/sshfs/trees"))];
    let walked = in_turns(works, WALKS, times);
    at_most("a walk, to sshfs's", walked[0] / walked[1], 1.0);
    for mut process in peer {
        process.kill().and_then(|()| process.wait()).unwrap();
    }
}
