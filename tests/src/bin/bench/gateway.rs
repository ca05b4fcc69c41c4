//! HTTPS requests with a header injected, beside mitmproxy; and how sandboxes share the gateway.
//!
//! An emulated client can't keep the gateway busy, so each side's rate of requests is those for a second of its
//! own CPU time. The gateway's includes its TCP stack and its audit log.

use std::io::Write;

use airlock_tests::network::{Network, Port, TOKEN};
use airlock_tests::{Cmd, Folder, Running, eventually, on_firecracker, on_path};

use crate::report::{at_least, samples, skipped};

const REQUESTS: usize = 2000;
const ROUNDS: usize = 7;
const CURL: &str = "curl -fsSk --http1.1 --parallel --parallel-max 16 --no-progress-meter";

fn cpu_seconds(pid: u32) -> f64 {
    let nanos = |thread: std::fs::DirEntry| {
        std::fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
    };
    std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().filter_map(nanos).sum::<f64>() / 1e9
}

fn rate(net: &Network, pid: u32, send: impl Fn() -> String) -> f64 {
    let before = cpu_seconds(pid);
    send();
    let spent = cpu_seconds(pid) - before;
    assert_eq!(net.web.take_headers("authorization"), vec![format!("Bearer {TOKEN}"); REQUESTS]);
    REQUESTS as f64 / spent
}

pub fn bench() {
    if on_path("mitmdump").is_none() || (on_firecracker() && !crate::is_native()) {
        return skipped("the gateway", "it needs mitmproxy, which the lane lacks");
    }
    let net = Network::start();
    net.secret("KEY", "--host api.test:$OLD", TOKEN);
    let sandbox = net.sandbox("--secret KEY");
    let url = |host: &str| net.fill(&format!("https://{host}:$OLD/?[1-{REQUESTS}]"));
    let from_the_sandbox = || sandbox.sh(&format!("{CURL} '{}'", url("api.test")));

    let folder = Folder::with("");
    let port = Port::on("127.0.0.1:0").number();
    let proxy = Cmd::new("mitmdump")
        .words(&format!("-qk --listen-host 127.0.0.1 -p {port} --set confdir=. --modify-headers"));
    let proxy = folder.inside(proxy.arg(format!("|~q|authorization|Bearer {TOKEN}"))).start();
    eventually("mitmproxy", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
    let send = || folder.sh(&format!("{CURL} --noproxy '' --proxy 127.0.0.1:{port} '{}'", url("127.0.0.1")));
    let round = |_| [rate(&net, net.home.supervisor_pid(), from_the_sandbox), rate(&net, proxy.pid(), send)];
    let rounds: Vec<_> = (0..=ROUNDS).map(round).skip(1).collect();
    let ours = samples("requests through the gateway", "/s", rounds.iter().map(|round| round[0]));
    let theirs = samples("requests through mitmproxy", "/s", rounds.iter().map(|round| round[1]));
    at_least("the gateway's rate, to mitmproxy's", ours / theirs, 5.0);
}

const MANY_FLOWS: usize = 500;
const SHARE_ROUNDS: usize = 3;
/// For each line of input, it reads all its connections for 5 s, and prints the MiB that it got in a second.
const READER: &str = "
import os, select, socket, sys, time
server = (socket.gethostbyname('api.test'), int(os.environ['RAW']))
flows = [socket.create_connection(server) for _ in range(FLOWS)]
ready, buffer = select.epoll(), bytearray(1 << 20)
for flow in flows:
    ready.register(flow, select.EPOLLIN)
for _ in sys.stdin:
    total, start = 0, time.monotonic()
    while time.monotonic() < start + 5:
        total += sum(os.readv(flow, [buffer]) for flow, _ in ready.poll(0.1, 8))
    print(total / (time.monotonic() - start) / (1 << 20), flush=True)
";

/// A sandbox with one download, alone and beside one with many.
pub fn share() {
    let net = Network::start();
    let downloads = |flows: usize| {
        let sandbox = net.sandbox("--allow api.test:$RAW");
        let reader = sandbox.python("-i", &READER.replace("FLOWS", &flows.to_string())).start();
        for _ in 0..flows {
            let mut stream = net.raw.accept();
            // This keeps the kernel's memory for 500 stalled senders small.
            rustix::net::sockopt::set_socket_send_buffer_size(&stream, 256 << 10).unwrap();
            std::thread::spawn(move || while stream.write_all(&[0; 64 << 10]).is_ok() {});
        }
        (reader, sandbox)
    };
    // The first round empties the buffers that filled before it.
    let rounds = |readers: &mut [&mut Running]| -> Vec<Vec<f64>> {
        let round = |_| {
            readers.iter_mut().for_each(|reader| reader.send("\n"));
            readers.iter_mut().map(|reader| reader.line().parse().unwrap()).collect()
        };
        (0..=SHARE_ROUNDS).map(round).skip(1).collect()
    };
    let median = |measure, rounds: &[Vec<f64>], at: usize| {
        samples(measure, "MiB/s", rounds.iter().map(|rates| rates[at]))
    };
    let mut one = downloads(1);
    median("one download, alone", &rounds(&mut [&mut one.0]), 0);
    let mut many = downloads(MANY_FLOWS);
    let together = rounds(&mut [&mut one.0, &mut many.0]);
    let of_one = median("one download, beside a sandbox with 500", &together, 0);
    let of_many = median("those 500", &together, 1);
    at_least("the share of the sandbox with one download", of_one / (of_one + of_many), 0.4);
}
