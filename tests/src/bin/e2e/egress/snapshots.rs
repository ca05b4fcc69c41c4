//! What becomes of connections and addresses when a sandbox is saved, copied or adopted.

use std::io::{Read, Write};

use airlock_tests::network::{Network, Probe, TOKEN};
use airlock_tests::noise;

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_download_ends_whole_across_checkpoints),
        test!(old_sockets_fail_at_once_and_old_addresses_still_work),
    ]
}

fn a_download_ends_whole_across_checkpoints() {
    let net = Network::start();
    net.secret("KEY", "--host api.test:$TLS", TOKEN);
    let sandbox = net.sandbox("--secret KEY --allow api.test:$PLAIN");
    for url in ["http://api.test:$PLAIN/feed", "https://api.test:$TLS/feed"] {
        let feed = net.web.feed();
        let data = noise(1, 6 << 20);
        feed.send(data.clone().into()).unwrap();
        let mut download = sandbox.exec("", &format!("$CURL -N {url}")).start();
        let mut start = vec![0; 1 << 18];
        download.stdout.read_exact(&mut start).unwrap();
        let rest = std::thread::spawn(|| download.finish().fails(0, "").stdout);
        sandbox.checkpoint("");
        feed.send("the end".into()).unwrap();
        drop(feed);
        assert!([start, rest.join().unwrap()].concat() == [&data[..], b"the end"].concat());
    }
}

fn old_sockets_fail_at_once_and_old_addresses_still_work() {
    let net = Network::start();
    let sandbox = net.sandbox("--allow api.test:* --allow *.api.test:$PLAIN");
    let probe = Probe::start(&sandbox);
    probe.expect(&[
        ("(address := lookup('api.test'))", "198."),
        ("bool(listener := socket.create_server(('127.0.0.1', 7000)))", "True"),
        ("bool(local := (dial('127.0.0.1', 7000), listener.accept()[0]))", "True"),
    ]);
    let block = || {
        probe.expect(&[("bool(blocked := Later(read, dial(address, RAW)))", "True")]);
        net.raw.accept()
    };
    // Only `api.test` is open on this port, so its address can't have passed to the name looked up first.
    let assert_restarted = |probe: &Probe, name: &str| {
        probe.expect(&[
            ("blocked.result()", "cut"),
            (&format!("lookup('{name}.api.test') != address"), "True"),
            ("reach(address, TLS)", "open"),
            ("local[0].send(b'inside') and read(local[1])", "inside"),
        ]);
    };

    let mut server = block();
    let checkpoint = sandbox.checkpoint("");
    let [child] = sandbox.fork();
    assert_restarted(&Probe(&child), "forked");
    drop(child);
    server.write_all(b"still here").unwrap();
    probe.expect(&[("blocked.result()", "still here")]);

    let mut server = block();
    sandbox.airlock("pause").ok();
    assert_eq!(server.read(&mut [0]).map_err(|error| error.kind()), Err(std::io::ErrorKind::ConnectionReset));
    sandbox.airlock("resume").ok();
    assert_restarted(&probe, "resumed");

    sandbox.rollback("", &checkpoint).ok();
    assert_restarted(&probe, "rolled-back");

    let _server = block();
    probe.expect(&[("(recent := lookup('recent.api.test'))", "198.")]);
    net.home.kill_supervisor();
    assert_restarted(&probe, "adopted");
    probe.expect(&[("lookup('recent.api.test') == recent", "True")]);
}
