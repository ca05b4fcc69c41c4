//! TCP and DNS through the gateway behave as they do on a network, within caps.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use airlock_tests::network::{Log, Network, Port, Probe};
use airlock_tests::{eventually, noise};
use serde_json::json;

use crate::{Test, test};

/// Far more than all the buffers on the way.
const FLOOD: usize = 256 << 20;

pub fn tests() -> Vec<Test> {
    vec![
        test!(tcp_carries_greetings_half_closes_and_resets),
        test!(a_stalled_flow_holds_back_its_sender_and_no_other_flow),
        test!(only_tcp_and_dns_work_and_the_rest_fails_at_once),
        test!(connections_and_lookups_are_capped_for_each_sandbox).slow(),
    ]
}

fn rest_of(stream: &mut TcpStream) -> String {
    io::read_to_string(stream).unwrap()
}

fn tcp_carries_greetings_half_closes_and_resets() {
    let net = Network::start();
    let sandbox = net.sandbox("--allow api.test:*");
    let probe = Probe::start(&sandbox);
    let connect = || {
        probe.expect(&[("bool(s := dial('api.test', RAW))", "True")]);
        net.raw.accept()
    };

    let mut server = connect();
    server.write_all(b"SSH-2.0-server").unwrap();
    probe.expect(&[
        ("read(s)", "SSH-2.0-server"),
        ("s.sendall(b'client'), s.shutdown(socket.SHUT_WR)", "(None"),
    ]);
    assert_eq!(rest_of(&mut server), "client");
    server.write_all(b"after your end").unwrap();
    drop(server);
    probe.expect(&[("read(s)", "after your end"), ("read(s)", "end")]);

    let mut server = connect();
    server.shutdown(Shutdown::Write).unwrap();
    probe.expect(&[("read(s)", "end"), ("s.sendall(b'after your end'), s.close()", "(None")]);
    assert_eq!(rest_of(&mut server), "after your end");

    // A reset must not pass for a clean end, in either direction.
    let server = connect();
    rustix::net::sockopt::set_socket_linger(&server, Some(Duration::ZERO)).unwrap();
    drop(server);
    probe.expect(&[("read(s)", "cut")]);
    let mut server = connect();
    probe.ask("s.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack('ii', 1, 0)), s.close()");
    assert_eq!(server.read(&mut [0]).map_err(|error| error.kind()), Err(io::ErrorKind::ConnectionReset));

    let mut server = connect();
    let data = noise(1, 4 << 20);
    probe.ask("Later(lambda: s.sendall(s.makefile('rb').read()) or s.close())");
    server.write_all(&data).unwrap();
    server.shutdown(Shutdown::Write).unwrap();
    let mut returned = Vec::new();
    server.read_to_end(&mut returned).unwrap();
    assert!(returned == data);

    let (_held, closed) = Port::closed();
    probe.expect(&[(&format!("reach('api.test', {closed})"), "refused")]);
    Log(&sandbox).find(json!({"kind": "connect", "port": closed, "verdict": "failed"}));
}

fn a_stalled_flow_holds_back_its_sender_and_no_other_flow() {
    let net = Network::start();
    let sandbox = net.sandbox("--allow api.test:*");
    let probe = Probe::start(&sandbox);
    let from_guest: u64 = probe.ask(&format!("fill(s := dial('api.test', RAW), {FLOOD})")).parse().unwrap();
    let mut server = net.raw.accept();
    let mut from_server = 0;
    server.set_write_timeout(Some(Duration::from_secs(2))).unwrap();
    while let Some(sent) = server.write(&[0; 1 << 16]).ok().filter(|_| from_server < FLOOD) {
        from_server += sent;
    }
    assert!(
        from_guest < 64 << 20 && from_server < 64 << 20,
        "{from_guest} and {from_server} bytes were taken"
    );
    probe.expect(&[("get('api.test', PLAIN)", "200 hello")]);

    server.shutdown(Shutdown::Write).unwrap();
    assert_eq!(probe.ask("(drain(s), s.close())[0]"), from_server.to_string());
    assert_eq!(io::copy(&mut server, &mut io::sink()).unwrap(), from_guest);
    Log(&sandbox).find(json!({"kind": "close", "sent_bytes": from_guest, "received_bytes": from_server}));
}

fn only_tcp_and_dns_work_and_the_rest_fails_at_once() {
    let net = Network::start();
    let sandbox = net.sandbox("--allow api.test:* --allow missing.example");
    Probe::start(&sandbox).expect(&[
        ("(address := lookup('api.test'))", "198.18.1."),
        ("lookup('API.test') == address", "True"),
        ("outcome(datagram(address, 53, query('api.test')))", "(0, 1)"),
        ("outcome(dns_over_tcp(query('api.test')))", "(0, 1)"),
        ("outcome(dns_over_tcp(query('denied.test')))", "(3, 0)"),
        (
            "[outcome(datagram('198.18.0.1', 53, query('api.test', kind))) for kind in (28, 16)]",
            "[(0, 0), (0, 0)]",
        ),
        ("outcome(datagram('198.18.0.1', 53, query('data.denied.test', 16)))", "(3, 0)"),
        ("reach('missing.example', 443) != 'open'", "True"),
        ("datagram(address, RAW, b'data')", "ConnectionRefusedError"),
        ("ping(address)", "unreachable"),
        ("reach('198.18.200.200', RAW)", "refused"),
        ("lookup(socket.gethostname()), lookup('localhost')", "('127."),
    ]);
    assert_eq!(net.resolver.asked(), ["api.test", "missing.example"]);
    net.raw.assert_no_connection();
}

fn connections_and_lookups_are_capped_for_each_sandbox() {
    let net = Network::start();
    let [greedy, neighbour] = [(); 2].map(|()| net.sandbox("--allow *.test:$PLAIN"));
    let probe = Probe::start(&greedy);
    probe.expect(&[
        ("(address := lookup('api.test'))", "198."),
        ("len(held := [dial(address, PLAIN) for _ in range(512)])", "512"),
        ("reach(address, PLAIN)", "refused"),
    ]);
    assert_eq!(neighbour.sh("curl -sS http://api.test:$PLAIN"), "hello");
    probe.ask("[s.close() for s in held]");
    eventually("room for a connection", || probe.ask("reach(address, PLAIN)") == "open");

    let start = Instant::now();
    probe.expect(&[("flood(3000)", "None")]);
    let asked = net.resolver.asked().len() as f64;
    let permitted = 1001.0 + 200.0 * start.elapsed().as_secs_f64();
    assert!(asked <= permitted, "{asked} names went upstream");
    assert_eq!(neighbour.sh("curl -sS http://other.test:$PLAIN"), "hello");
    eventually("a lookup after the flood", || probe.ask("reach('late.test', PLAIN)") == "open");
}
