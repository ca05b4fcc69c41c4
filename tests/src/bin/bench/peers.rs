//! Commands, files and downloads, beside OpenSSH, qemu-guest-agent, the raw link and QEMU's own network.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use airlock_tests::network::Network;
use airlock_tests::{noise, on_firecracker, on_path};
use serde_json::{Value, json};

use crate::driver::Driver;
use crate::peer_guest::PeerGuest;
use crate::report::{at_least, at_most, samples, skipped, times};
use crate::turns::{Work, in_turns, work, work_after};

const SIZE: usize = 32 << 20;
const ROUNDS: usize = 11;
const EXECS: usize = 100;
const UNCACHE: &str = "dd if=/file iflag=nocache count=0 status=none";
/// This is `sendfile`, which no program of the image calls.
const SPLICE: &str = "perl -e '1 while syscall(40, 1, 0, 0, 1 << 20) > 0' </file >/dev/port-raw";

fn exec_by_guest_agent(peer: &PeerGuest) -> impl FnMut() {
    let mut socket = BufReader::new(peer.socket("qga.sock"));
    let mut ask = move |command: &str, arguments: Value| {
        socket
            .get_mut()
            .write_all(json!({"execute": command, "arguments": arguments}).to_string().as_bytes())
            .unwrap();
        let reply = socket.by_ref().lines().next().unwrap().unwrap();
        serde_json::from_str::<Value>(&reply).unwrap().get("return").expect(&reply).clone()
    };
    move || {
        let started = ask("guest-exec", json!({"path": "true", "capture-output": true}));
        // It has no way to wait, and asking at once is its quickest.
        while ask("guest-exec-status", started.clone())["exited"] != true {}
    }
}

/// The guest runs `script` on its end of a bare serial port, while the host does `work` on the other.
fn over_the_raw_link(peer: &PeerGuest, script: &str, work: impl FnOnce(&mut UnixStream) + Send) {
    let mut socket = peer.socket("raw.sock");
    std::thread::scope(|scope| {
        scope.spawn(|| work(&mut socket));
        peer.sh(script);
    });
}

fn transfers<'a>(peer: &'a PeerGuest, data: &'a [u8], fetch: String) -> [Work<'a>; 8] {
    fs::write(peer.folder.join("file"), data).unwrap();
    let send = move |into: &str| {
        let take = format!("dd if=/dev/port-raw iflag=fullblock,count_bytes count={SIZE} {into}");
        over_the_raw_link(peer, &take, |socket| socket.write_all(data).unwrap())
    };
    let receive_from = move |script: &str| {
        over_the_raw_link(peer, script, |socket| socket.read_exact(&mut vec![0; SIZE]).unwrap())
    };
    let receive = move || receive_from("dd if=/file of=/dev/port-raw bs=256K");
    [
        work("the raw link, into the guest", move || send("bs=64K of=/dev/null")),
        work("the raw link, into a synced file", move || send("bs=1M of=/file oflag=direct conv=fsync")),
        work_after("the raw link, out of a file on the disk", || peer.sh(UNCACHE), receive),
        work("the raw link, out of a cached file", receive),
        work("the raw link, spliced from a cached file", move || receive_from(SPLICE)),
        work("scp in", || peer.ssh("scp", "file 127.0.0.1:/copy").ok()),
        work_after("scp out", || peer.sh(UNCACHE), || peer.ssh("scp", "127.0.0.1:/file file").ok()),
        work("curl through QEMU's user networking", move || peer.sh(&fetch)),
    ]
}

pub fn bench() {
    let net = Network::start();
    let peer = (!on_firecracker() && on_path("ssh").is_some()).then(|| PeerGuest::boot(&net.home));
    let driver = Driver::new(&net.home);
    let guest = net.sandbox("--allow api.test:$PLAIN");
    let sandbox = driver.runtime.block_on(driver.client.sandbox(&guest.id)).unwrap();

    let mut execs = vec![
        work("exec, by the Rust client", || driver.exec(&sandbox)),
        work("exec, by the CLI", || guest.airlock("exec").arg("true").ok()),
    ];
    execs.extend(peer.iter().flat_map(|peer| {
        [
            work("exec, by OpenSSH on a shared connection", || peer.over_ssh("/bin/true").ok()),
            work("exec, by qemu-guest-agent", exec_by_guest_agent(peer)),
        ]
    }));
    if let [exec, by_cli, ssh, guest_agent] = in_turns(execs, EXECS, times)[..] {
        at_most("exec by the CLI, to OpenSSH's", by_cli / ssh, 0.5);
        at_most("exec, to qemu-guest-agent's", exec / guest_agent, 1.0);
    }

    let data = noise(1, SIZE);
    fs::write(net.web.folder.join("file"), &data).unwrap();
    let fetch = |host: &str| net.fill(&format!("curl -fsS -o /dev/null http://{host}:$PLAIN/files/file"));
    let download = || assert_eq!(driver.runtime.block_on(sandbox.files().read("/file")).unwrap().len(), SIZE);
    let mut works = vec![
        work("upload, synced to the disk", || {
            driver.runtime.block_on(sandbox.files().write("/file", &data)).unwrap()
        }),
        work_after("download of a file on the disk", || guest.sh(UNCACHE), download),
        work("download of a cached file", download),
        work("curl through the gateway", || guest.sh(&fetch("api.test"))),
    ];
    works.extend(peer.iter().flat_map(|peer| transfers(peer, &data, fetch("10.0.2.2"))));
    let rates = |measure: &str, taken: Vec<Duration>| {
        samples(measure, "MB/s", taken.iter().map(|time| SIZE as f64 / 1e6 / time.as_secs_f64()))
    };
    let [
        upload,
        download,
        cached,
        gateway,
        raw_up,
        _,
        raw_down,
        raw_cached,
        _,
        scp_up,
        scp_down,
        user_network,
    ] = in_turns(works, ROUNDS, rates)[..]
    else {
        return skipped("the peers", "they need QEMU and ssh");
    };
    at_least("upload, to the raw link", upload / raw_up, 0.6);
    at_least("download from the disk, to the raw link", download / raw_down, 0.8);
    at_least("download from the cache, to the raw link", cached / raw_cached, 0.8);
    at_least("upload, to scp", upload / scp_up, 3.0);
    at_least("download, to scp", download / scp_down, 3.0);
    at_least("the gateway, to QEMU's user networking", gateway / user_network, 1.25);
}
