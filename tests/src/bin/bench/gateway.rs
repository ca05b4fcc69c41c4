//! HTTPS requests with a header injected, beside mitmproxy.
//!
//! An emulated client can't keep the gateway busy, so each side's rate is its requests for a second of its
//! own CPU time. The gateway's includes its TCP stack and its audit log.

use airlock_tests::network::{Network, Port, TOKEN};
use airlock_tests::{Cmd, Folder, eventually, on_firecracker, on_path};

use crate::report::{at_least, samples, skipped};

const REQUESTS: usize = 2000;
const CURL: &str = "curl -fsSk --http1.1 --parallel --parallel-max 16 --no-progress-meter";

fn cpu_seconds(pid: u32) -> f64 {
    let nanos = |thread: std::fs::DirEntry| {
        std::fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<f64>().ok()
    };
    std::fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().filter_map(nanos).sum::<f64>() / 1e9
}

fn rate(net: &Network, measure: &str, pid: u32, send: impl Fn() -> String) -> f64 {
    let round = |_| {
        let before = cpu_seconds(pid);
        send();
        let spent = cpu_seconds(pid) - before;
        assert_eq!(net.web.take_headers("authorization"), vec![format!("Bearer {TOKEN}"); REQUESTS]);
        REQUESTS as f64 / spent
    };
    samples(measure, "/s", (0..4).map(round).skip(1))
}

pub fn bench() {
    if on_path("mitmdump").is_none() || (on_firecracker() && !crate::is_native()) {
        return skipped("the gateway", "it needs mitmproxy, which the lane lacks");
    }
    let net = Network::start();
    net.secret("KEY", "--host api.test:$OLD", TOKEN);
    let sandbox = net.sandbox("--secret KEY");
    let url = |host: &str| net.fill(&format!("https://{host}:$OLD/?[1-{REQUESTS}]"));
    let ours = rate(&net, "requests through the gateway", net.home.supervisor_pid(), || {
        sandbox.sh(&format!("{CURL} '{}'", url("api.test")))
    });

    let folder = Folder::with("");
    let port = Port::on("127.0.0.1:0").number();
    let proxy = Cmd::new("mitmdump")
        .words(&format!("-qk --listen-host 127.0.0.1 -p {port} --set confdir=. --modify-headers"));
    let proxy = folder.inside(proxy.arg(format!("|~q|authorization|Bearer {TOKEN}"))).start();
    eventually("mitmproxy", || std::net::TcpStream::connect(("127.0.0.1", port)).is_ok());
    let send = || folder.sh(&format!("{CURL} --noproxy '' --proxy 127.0.0.1:{port} '{}'", url("127.0.0.1")));
    at_least(
        "the gateway's rate, to mitmproxy's",
        ours / rate(&net, "requests through mitmproxy", proxy.pid(), send),
        5.0,
    );
}
