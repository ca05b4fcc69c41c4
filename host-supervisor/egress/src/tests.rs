//! Tests of a whole gateway, with no guest.

use std::io::{BufRead, BufReader, Write};
use std::net::{Ipv4Addr, TcpListener};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Wake, Waker};

use airlock_common::home::Home;
use tempfile::TempDir;

use crate::flow::Flow;
use crate::policy::{Destination, Request, ResolvedAddress, Target};
use crate::secrets::{Filling, NewSecret, Source};
use crate::session::Session;
use crate::{Egress, Gateway, Rules, dial, download};

/// Only decisions are made about this address. Nothing dials it.
const PUBLIC: ResolvedAddress =
    ResolvedAddress { address: std::net::IpAddr::V4(Ipv4Addr::new(11, 1, 2, 3)), is_own: false };

pub fn gateway(config: &str) -> (TempDir, Arc<Gateway>) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("config.toml"), config).unwrap();
    let gateway = Gateway::open(&Home::at(folder.path()).unwrap(), Default::default()).unwrap();
    gateway.refresh();
    (folder, gateway)
}

fn allowing(rules: &[&str]) -> Rules {
    Rules { allow: rules.iter().map(|&rule| rule.into()).collect(), ..Rules::default() }
}

fn https(host: &str) -> Destination {
    Destination { target: Target::Name(host.into()), port: 443 }
}

#[tokio::test]
async fn only_the_narrowest_hosts_header_rules_apply() {
    let (folder, gateway) = gateway("");
    let mut rules = allowing(&["*"]);
    for (host, header) in [
        ("*.a.test", "wide"),
        ("*.a.test", "also-wide"),
        ("*.b.a.test", "nested"),
        ("x.a.test", "exact"),
        ("X.a.test", "also-exact"),
        ("x.b.a.test", "deep"),
        ("port.a.test:8443", "other-port"),
        ("bare.a.test", ""),
    ] {
        let filling = if header.is_empty() { Filling::Nothing } else { Filling::Text("value".into()) };
        rules.headers.push(gateway.secrets.header_rule("a", host, header, filling).unwrap());
    }
    let effective = Egress::new(&gateway, "a", rules, folder.path().into()).effective_policy();
    let request = Request { method: "GET".into(), path: "/".into(), over_tls: true };
    for (host, headers) in [
        ("x.a.test", "exact also-exact"),
        ("y.a.test", "wide also-wide"),
        ("y.x.a.test", "wide also-wide"),
        ("b.a.test", "wide also-wide"),
        ("port.a.test", "wide also-wide"),
        ("y.b.a.test", "nested"),
        ("x.b.a.test", "deep"),
        ("bare.a.test", ""),
        ("a.test", ""),
    ] {
        let sent = effective.policy.check_request(&https(host), PUBLIC, &request).unwrap().secrets;
        let sent: Vec<_> = sent.iter().map(|&index| effective.secrets[index].record.name.as_str()).collect();
        assert_eq!(sent.join(" "), headers, "{host}");
    }
}

#[tokio::test]
async fn a_replaced_policy_counts_against_the_quota_until_it_is_dropped() {
    let (folder, gateway) = gateway("quota.default.memory = '1M'");
    let long = format!("a.test/{}", "x".repeat(1000));
    let egress = Egress::new(&gateway, "a", allowing(&[long.as_str(); 1000]), folder.path().into());
    let replaced = egress.effective_policy();
    egress.set_rules(Rules::default());
    assert!(egress.reservation().grow(1).is_err());
    drop(replaced);
    assert!(egress.reservation().grow(1 << 20).is_ok());
}

#[derive(Default)]
struct Woken(AtomicBool);

impl Wake for Woken {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Relaxed);
    }
}

#[tokio::test]
async fn a_change_wakes_only_the_flows_that_it_concerns() {
    let (folder, gateway) = gateway("");
    let new = NewSecret {
        owner: "a".into(),
        name: "KEY".into(),
        hosts: vec!["other.test".into()],
        header: String::new(),
        basic_user: None,
        query: None,
        service: None,
        labels: Default::default(),
        source: Source::Value("value".into()),
    };
    let secret = gateway.secrets.prepare(new).await.unwrap();
    let flows = ["a", "a", "b"].map(|owner| {
        let egress = Egress::new(&gateway, owner, allowing(&["a.test"]), folder.path().into());
        let approval = egress.effective_policy().policy.check_connection(&https("a.test"), Some(PUBLIC));
        Flow::new(Arc::new(Session::new(egress, PathBuf::new())), https("a.test"), PUBLIC, approval.unwrap())
    });
    let woken_by = |change: &dyn Fn()| {
        let waiting = flows.each_ref().map(|flow| {
            let woken = Arc::<Woken>::default();
            let mut revoked = Box::pin(flow.revoked());
            assert!(
                revoked.as_mut().poll(&mut Context::from_waker(&Waker::from(woken.clone()))).is_pending()
            );
            (woken, revoked)
        });
        change();
        waiting.map(|(woken, _)| woken.0.load(Relaxed))
    };
    // No flow looks at the file, so none is revoked until the gateway does.
    std::fs::write(folder.path().join("config.toml"), "egress.deny = ['a.test']").unwrap();
    assert_eq!(woken_by(&|| flows[0].session.egress.set_rules(allowing(&["*"]))), [true, false, false]);
    assert_eq!(woken_by(&|| gateway.insert_secret(secret.clone())), [true, true, false]);
    assert_eq!(woken_by(&|| gateway.load_secrets(vec![secret.record.clone()]).unwrap()), [false; 3]);
    assert_eq!(woken_by(&|| gateway.load_secrets(Vec::new()).unwrap()), [true, true, false]);
    assert_eq!(woken_by(&|| gateway.load_secrets(vec![secret.record.clone()]).unwrap()), [true, true, false]);
    assert_eq!(woken_by(&|| gateway.remove_secret(&secret)), [true, true, false]);
    assert_eq!(woken_by(&|| gateway.refresh()), [true; 3]);
    flows[2].revoked().await;
}

#[tokio::test]
async fn a_download_never_reaches_loopback_by_another_spelling_or_a_redirect() {
    let [open, closed] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [open_port, port] = [&open, &closed].map(|server| server.local_addr().unwrap().port());
    std::thread::spawn(move || {
        for mut stream in open.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map(Result::unwrap);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let location = head[0].split([' ', '?']).nth(2).unwrap();
            write!(stream, "HTTP/1.1 302 Found\r\nlocation: {location}\r\ncontent-length: 0\r\n\r\n")
                .unwrap();
        }
    });
    let resolver = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let (folder, gateway) = gateway(&format!(
        "[egress]\ndns = ['{}']\nhosts = {{ 'open.test' = '127.0.0.1:{open_port}' }}",
        resolver.local_addr().unwrap()
    ));
    let rules = allowing(&["*:*", "0.0.0.0/0:*", "localhost:*", "open.test:*"]);
    let egress = Egress::new(&gateway, "a", rules, folder.path().into());
    for host in ["127.0.0.1", "2130706433", "0x7f.1", "localhost", "open.test", "[::ffff:127.0.0.1]"] {
        let direct = format!("http://{host}:{port}/");
        for url in [format!("http://open.test:{open_port}/?{direct}"), direct] {
            let error = download(&egress, &url, &mut |_| Ok(())).await.unwrap_err().to_string();
            let reasons = ["not a public address", "pinned only for port", "not to a host's HTTP server"];
            assert!(reasons.iter().any(|reason| error.contains(reason)), "{url}: {error}");
        }
    }
    closed.set_nonblocking(true).unwrap();
    assert!(closed.accept().is_err());
}

#[test]
fn the_hosts_own_address_is_known_behind_nat64() {
    assert!(dial::classify("64:ff9b::127.0.0.1".parse().unwrap()).is_own);
}
