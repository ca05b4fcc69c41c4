//! TLS that passes through, and HTTP that the gateway reads.

use airlock_tests::network::{Log, Network, Probe, TOKEN};
use airlock_tests::{eventually, noise};
use serde_json::json;

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(tls_passes_untouched_if_it_names_the_allowed_host),
        test!(requests_are_judged_by_method_path_and_host),
        test!(both_http_versions_carry_bodies_and_stream_events),
        test!(requests_in_flight_are_capped_and_end_with_their_rule).slow(),
    ]
}

fn tls_passes_untouched_if_it_names_the_allowed_host() {
    let net = Network::start();
    let sandbox = net.sandbox("--allow api.test:* --allow other.test:*");
    let probe = Probe::start(&sandbox);
    let shown = probe.ask("ssl.DER_cert_to_PEM_cert(secure('api.test', TLS, 'api.test').getpeercert(True))");
    assert_eq!(shown, net.web.certificate);
    probe.expect(&[
        ("send(session('api.test', BAD, unchecked))", "200 hello"),
        ("secure('api.test', RAW, 'denied.test')", "ConnectionResetError"),
        ("secure('api.test', RAW, 'other.test')", "ConnectionResetError"),
        ("hello_in_pieces('api.test', RAW, 'split.test')", "cut"),
        ("hello_in_pieces('api.test', TLS, 'api.test')", "answered"),
    ]);
    for name in ["denied.test", "other.test", "split.test"] {
        let refusals = Log(&sandbox).all(&json!({"verdict": "denied"}));
        assert!(refusals.iter().any(|entry| entry.to_string().contains(name)), "{name}: {refusals:?}");
        assert!(std::io::Read::read(&mut net.raw.accept(), &mut [0]).unwrap_or(0) == 0, "{name} got through");
    }
}

fn requests_are_judged_by_method_path_and_host() {
    let net = Network::start();
    let sandbox = net.sandbox(
        "--allow GET,HEAD api.test:*/v1 --deny api.test/v1/admin --allow other.test:* --deny DELETE other.test",
    );
    let probe = Probe::start(&sandbox);
    for port in ["TLS", "PLAIN"] {
        probe.expect(&[
            (&format!("send(c := session('api.test', {port}), '/v1')"), "200 hello"),
            ("send(c, '/v1/items?next=/../admin')", "200 hello"),
            ("send(c, '/v1/items', 'POST')", "403 airlock: "),
            ("send(c, '/v1', Host='other.test')", "421 airlock: "),
            ("send(c, '/v1/administrators')", "200 hello"),
        ]);
        for path in ["/", "/v10", "/v1/admin/x", "/v1/../x", "/v1/%2e%2E/x", "/v1/%61dmin", "/v1//admin"] {
            probe.expect(&[(&format!("send(c, '{path}')"), "403 airlock: ")]);
        }
        probe.expect(&[
            (&format!("send(c := session('other.test', {port}), '/x', 'POST')"), "200 hello"),
            ("send(c, '/x', 'DELETE')", "403 airlock: "),
            ("send(c, '/x', 'delete')", "403 airlock: "),
        ]);
        let paths: Vec<_> = net.web.take_seen().into_iter().map(|request| request.path).collect();
        assert_eq!(paths, ["/v1", "/v1/items", "/v1/administrators", "/x"]);
    }
    probe.expect(&[
        ("secure('api.test', TLS, 'other.test')", "ConnectionResetError"),
        ("get('api.test', BAD, '/v1')", "502 airlock: "),
    ]);
    let log = Log(&sandbox);
    log.find(json!({"kind": "request", "status": 421, "verdict": "denied"}));
    log.find(json!({"kind": "request", "method": "POST", "path": "/v1/items", "verdict": "denied"}));
    let failure = log.find(json!({"kind": "request", "status": 502, "verdict": "failed"}));
    assert!(failure["reason"].as_str().unwrap().contains("certificate"), "{failure}");
    assert!(net.web.take_seen().is_empty());

    // A new name, so that its certificate is made after the clock has gone back.
    net.set(&sandbox, "--allow GET late.api.test:*");
    probe.expect(&[
        ("bool(inspected.verify_flags & ssl.VERIFY_X509_STRICT)", "True"),
        ("time.clock_settime(time.CLOCK_REALTIME, time.time() - 3600)", "None"),
        ("get('late.api.test', TLS)", "200 hello"),
    ]);
}

fn both_http_versions_carry_bodies_and_stream_events() {
    let net = Network::start();
    net.secret("KEY", "--host api.test:$TLS,$OLD", TOKEN);
    let sandbox = net.sandbox("--secret KEY");
    sandbox.exec("-i", "cat >/data").input(noise(1, 1 << 20)).ok();
    for (flag, version, port) in
        [("--http1.1", "1.1", "$TLS"), ("--http2", "2", "$TLS"), ("--http2", "1.1", "$OLD")]
    {
        let curl = format!("$CURL {flag}");
        let site = format!("https://api.test:{port}");
        let echo = format!("{curl} -T /data -o /back -w '%{{http_version}}' {site}/echo && cmp /data /back");
        assert_eq!(sandbox.sh(&echo), version);
        let seen = net.web.take_seen();
        assert_eq!(seen[0].header("authorization"), format!("Bearer {TOKEN}"));
        assert_eq!(seen[0].http2, version == "2");

        // Each event is sent only once the guest has printed the one before.
        let feed = net.web.feed();
        let mut events = sandbox.exec("", &format!("{curl} -N {site}/feed")).start();
        for token in ["one", "two", &TOKEN[..5]] {
            feed.send(format!("data: {token}\n\n").into()).unwrap();
            assert_eq!([events.line(), events.line()], [format!("data: {token}"), String::new()]);
        }
        drop(feed);
        assert_eq!(events.finish().ok(), "");
        net.web.take_seen();
    }
    let many = sandbox.sh("$CURL --no-progress-meter --parallel 'https://api.test:'$TLS'/[1-40]'");
    assert_eq!(many, ["hello"; 40].join("\n"));
}

fn requests_in_flight_are_capped_and_end_with_their_rule() {
    let net = Network::start();
    let sandbox = net.sandbox("--allow GET api.test:$TLS");
    let hang = "$CURL --fail-early --parallel --parallel-max 256 https://api.test:$TLS/never/[1-256]";
    let hanging = [(); 2].map(|()| sandbox.exec("", hang).start());
    let mut arrived = 0;
    eventually("512 requests", || {
        arrived += net.web.take_seen().len();
        arrived == 512
    });
    let one_more = "$CURL -o /dev/null -w '%{http_code}' https://api.test:$TLS/";
    assert_eq!(sandbox.sh(one_more), "429");

    net.set(&sandbox, "--deny api.test/never");
    for curl in hanging {
        assert_ne!(curl.finish().code, 0);
    }
    eventually("room for a request", || sandbox.sh(one_more) == "200");
}
