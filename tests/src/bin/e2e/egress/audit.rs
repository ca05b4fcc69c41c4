//! `egress log`, `egress suggest`, and the hint that `run` gives.

use airlock_tests::network::{Log, Network, TOKEN};
use serde_json::{Value, json};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(the_log_tells_all_and_suggests_what_to_allow),
        test!(run_says_which_flag_allows_what_was_blocked),
    ]
}

const WORK: &str = "$CURL -d 12345 https://api.test:$TLS/echo?private=query &&
    $CURL --fail-early http://other.test:$PLAIN/ http://other.test:$PLAIN/ http://new.test:$PLAIN/";

fn the_log_tells_all_and_suggests_what_to_allow() {
    let net = Network::start();
    net.secret("KEY", "--host api.test:$TLS", TOKEN);
    net.secret("UNUSED", "--host unused.test", TOKEN);
    let sandbox =
        net.sandbox("--secret KEY --secret UNUSED --allow *.test:$PLAIN --allow spare.test --deny bad.test");
    let mut followed = sandbox.airlock("egress log --json -f").start();
    sandbox.sh(WORK);
    sandbox.exec("", "curl -sS http://bad.test/").fails(6, "");
    sandbox.exec("", "curl -sS http://new.test:$RAW/").fails(7, "");

    let log = Log(&sandbox);
    let rule = net.fill("*.test:$PLAIN");
    let address = "127.0.0.1";
    log.find(json!({"kind": "lookup", "host": "other.test", "verdict": "allowed"}));
    log.find(json!({"kind": "lookup", "host": "bad.test", "verdict": "denied", "rule": "bad.test"}));
    log.find(json!({"kind": "connect", "host": "other.test", "rule": rule, "address": address}));
    log.find(json!({"kind": "connect", "port": net.raw.number(), "verdict": "denied", "rule": null}));
    let close = log.find(json!({"kind": "close", "host": "other.test"}));
    assert!(
        close["sent_bytes"].as_u64() > Some(50) && close["received_bytes"].as_u64() > Some(50),
        "{close}"
    );
    log.find(json!({
        "kind": "request", "host": "api.test", "method": "POST", "path": "/echo", "status": 200,
        "verdict": "allowed", "secrets": ["KEY"], "sent_bytes": 5, "received_bytes": 5,
    }));
    let entries = log.all(&json!({}));
    for entry in &entries {
        assert_eq!(serde_json::from_str::<Value>(&followed.line()).unwrap(), *entry);
    }
    let text = sandbox.airlock("egress log").ok();
    assert!(text.contains("bad.test") && text.contains("KEY") && !text.contains("query"), "{text}");

    let suggested = sandbox.airlock("egress suggest --json").json();
    assert_eq!(suggested["secrets"], json!(["KEY"]));
    let hosts =
        suggested["allow"].as_array().unwrap().iter().map(|rule| rule.as_str().unwrap().split(':').next());
    assert_eq!(hosts.flatten().collect::<Vec<_>>(), ["new.test", "other.test"]);
    let flags = sandbox.airlock("egress suggest").ok();
    net.sandbox(&flags.replace('\n', " ")).sh(&format!("{WORK} && bash -c ': </dev/tcp/new.test/$RAW'"));

    // The log outlives the VM, and a follower ends with the sandbox.
    sandbox.airlock("pause").ok();
    assert_eq!(log.all(&json!({}))[..entries.len()], entries);
    drop(sandbox);
    followed.finish().ok();
}

fn run_says_which_flag_allows_what_was_blocked() {
    let net = Network::start();
    let run = |flags: &str, url: &str| {
        net.with(net.home.airlock("run"), flags).words("-- curl -s").arg(net.fill(url))
    };
    let said = |flags: &str, url: &str, code| {
        let stderr = run(flags, url).fails(code, "").stderr;
        stderr.lines().filter(|line| line.contains("blocked")).collect::<Vec<_>>().join("\n")
    };
    assert_eq!(
        said("", "http://api.test/", 6),
        "airlock: blocked api.test; allow it with --allow api.test (add :PORT unless it is 80 or 443)"
    );
    assert_eq!(
        said("--allow api.test", "http://api.test:$PLAIN/", 7),
        net.fill("airlock: blocked api.test:$PLAIN; allow it with --allow api.test:$PLAIN")
    );
    assert_eq!(said("--allow api.test:$PLAIN", "http://api.test:$PLAIN/", 0), "");
    // No flag would help here, so none is offered.
    net.configure("");
    let hint = said("--allow api.test:$PLAIN", "http://api.test:$PLAIN/", 7);
    assert!(hint.contains("config.toml") && !hint.contains("--allow"), "{hint}");
}
