//! What a sandbox may reach, and who decides.

use airlock_tests::network::{Log, Network, Probe, TOKEN};
use serde_json::json;

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(only_the_allowed_is_reached_and_a_secret_is_added).short(),
        test!(rules_match_names_ports_and_addresses),
        test!(a_new_policy_cuts_only_the_flows_that_it_denies),
        test!(an_upstream_proxy_is_given_the_checked_address),
        test!(mistakes_in_rules_and_settings_are_named),
    ]
}

fn only_the_allowed_is_reached_and_a_secret_is_added() {
    let net = Network::start();
    net.secret("KEY", "--host api.test:$TLS", TOKEN);
    let sandbox = net.sandbox("--secret KEY");
    assert_eq!(sandbox.sh("$CURL https://api.test:$TLS/leak/plain"), "<airlock-secret-KEY>");
    assert_eq!(net.web.take_headers("authorization"), [format!("Bearer {TOKEN}")]);
    sandbox.exec("", "curl -sS http://denied.test").fails(6, "Could not resolve");
    sandbox.exec("", "curl -sS http://api.test:$RAW").fails(7, "connect");
    net.raw.assert_no_connection();
    assert_eq!(net.resolver.asked(), ["api.test"]);
}

fn rules_match_names_ports_and_addresses() {
    let net = Network::start();
    let sandbox = net.sandbox("");
    let probe = Probe::start(&sandbox);
    // The guest's own 127.0.0.1 is its loopback, so rules for addresses are tested in `isolation`.
    probe.expect(&[("reach('api.test', PLAIN)", "unknown"), ("reach('198.18.0.1', PLAIN)", "refused")]);
    assert_eq!(net.resolver.asked(), [""; 0]);

    net.set(
        &sandbox,
        "--allow *.api.test:$PLAIN,$TLS --allow bare.test --deny no.api.test --deny b.api.test:$TLS",
    );
    probe.expect(&[
        ("reach('a.api.test', PLAIN)", "open"),
        ("reach('Deep.A.api.test.', TLS)", "open"),
        ("reach('a.api.test', OLD)", "refused"),
        ("reach('api.test', PLAIN)", "unknown"),
        ("reach('notapi.test', PLAIN)", "unknown"),
        ("reach('no.api.test', PLAIN)", "unknown"),
        ("reach('b.api.test', PLAIN)", "open"),
        ("reach('b.api.test', TLS)", "refused"),
        ("reach('bare.test', PLAIN)", "refused"),
    ]);
    let asked = net.resolver.asked();
    assert!(["api.test", "notapi.test", "no.api.test"].iter().all(|name| !asked.contains(&name.to_string())));
    Log(&sandbox)
        .find(json!({"host": "b.api.test", "verdict": "denied", "rule": net.fill("b.api.test:$TLS")}));

    net.configure(
        "private = ['127.0.0.1:$PLAIN']
         hosts = { 'pinned.example' = '127.0.0.1:$TLS' }
         profiles = { web = ['api.test:1024-65535', 'pinned.example:*'] }",
    );
    net.set(&sandbox, "--clear --allow @web");
    probe.expect(&[
        ("reach('api.test', PLAIN)", "open"),
        ("reach('api.test', RAW)", "refused"),
        ("reach('pinned.example', TLS)", "open"),
        ("reach('pinned.example', RAW)", "refused"),
    ]);
    assert!(!net.resolver.asked().contains(&"pinned.example".into()));

    net.set(&sandbox, "--allow *:*");
    probe.expect(&[("reach('api.test', PLAIN) != 'open' != reach('pinned.example', TLS)", "True")]);
    net.configure("");
    net.set(&sandbox, "--allow api.test:*");
    probe.expect(&[("reach('api.test', PLAIN) != 'open'", "True")]);
    net.raw.assert_no_connection();
}

fn a_new_policy_cuts_only_the_flows_that_it_denies() {
    let net = Network::start();
    let sandbox = net.sandbox("--allow *.test:*");
    let probe = Probe::start(&sandbox);
    probe.ask("(flows := {name: session(name + '.test', PLAIN) for name in 'abc'})");
    probe.expect(&[("{send(flow) for flow in flows.values()}", "{'200 hello\\n'}")]);

    net.set(&sandbox, "--deny a.test");
    let details = sandbox.inspect();
    assert_eq!((&details["allow"], &details["deny"]), (&json!(["*.test:*"]), &json!(["a.test"])));
    probe.expect(&[("read(flows['a'].sock)", "cut"), ("send(flows['b'])", "200 hello")]);

    probe.ask("(address := lookup('b.test'))");
    net.configure("private = ['127.0.0.1']\ndeny = ['b.test']");
    probe.expect(&[("read(flows['b'].sock)", "cut"), ("send(flows['c'])", "200 hello")]);
    net.set(&sandbox, "--clear --allow a.test:* --allow b.test:$PLAIN");
    probe.expect(&[
        ("reach('a.test', PLAIN)", "open"),
        ("reach('b.test', PLAIN)", "unknown"),
        ("reach(address, PLAIN)", "refused"),
        ("read(flows['c'].sock)", "cut"),
    ]);
    net.configure("private = ['127.0.0.1']\ndeny = ['127.0.0.0/8']");
    probe.expect(&[("reach('a.test', PLAIN) != 'open'", "True")]);
}

fn an_upstream_proxy_is_given_the_checked_address() {
    let net = Network::start();
    let through = |user: &str| {
        format!(
            "private = ['127.0.0.1:$TLS', '127.0.0.1:$PLAIN']\nproxy = 'http://{user}@{}'",
            net.proxy.address
        )
    };
    net.configure(&through("user:pass"));
    net.secret("KEY", "--host api.test:$TLS", TOKEN);
    let sandbox = net.sandbox("--secret KEY --allow other.test:*");
    assert_eq!(sandbox.sh("$CURL https://api.test:$TLS/ http://other.test:$PLAIN/"), "hello\nhello");
    sandbox.exec("", "curl -sS http://other.test:$RAW").fails(7, "connect");
    assert_eq!(net.proxy.take_targets().join(" "), net.fill("127.0.0.1:$TLS 127.0.0.1:$PLAIN"));

    net.configure(&through("user:mistaken"));
    sandbox.exec("", "curl -sS http://other.test:$PLAIN").fails(7, "connect");
    let entry = Log(&sandbox).find(json!({"verdict": "failed"})).to_string();
    assert!(entry.contains("407") && !entry.contains("mistaken"), "{entry}");
    assert_eq!(net.web.take_seen().len(), 2);
}

fn mistakes_in_rules_and_settings_are_named() {
    let net = Network::start();
    for rule in ["api.test:99999", "api.test:9-1", "a*.test", "10.0.0.0/33", "@nothing", "https://api.test"] {
        net.home.airlock("create --allow").arg(rule).fails(125, rule.trim_start_matches('@'));
    }
    net.home.airlock("create --secret MISSING").fails(125, "MISSING");
    net.home.airlock("secret set KEY --host *").input(TOKEN).fails(125, "the hosts that it is for");
    net.home.airlock("secret set KEY --host api.test").fails(125, "empty");
    net.home.airlock("secret set KEY --host api.test --header X-Key:none").input(TOKEN).fails(125, "{}");
    let split =
        net.home.airlock("secret set KEY --host api.test").input("first\r\nX-Second: line").fails(125, "");
    assert!(!split.stderr.contains("first"), "{}", split.stderr);
    net.home.airlock("secret rm KEY").fails(125, "KEY");
    assert_eq!(net.home.airlock("ls -q").ok(), "");

    // A broken file never opens more than the last good one did.
    net.configure("private = ['127.0.0.1']\ndeny = ['api.test']");
    let sandbox = net.sandbox("--allow api.test:$RAW");
    net.with(sandbox.airlock("egress set"), "--allow @nothing").fails(125, "nothing");
    assert_eq!(sandbox.inspect()["allow"], json!([net.fill("api.test:$RAW")]));
    net.configure("private = ['127.0.0.1']\ndeny = ['api.test:port']");
    net.home.airlock("create").fails(125, "config.toml");
    sandbox.exec("", "curl -sS http://api.test:$RAW").fails(6, "Could not resolve");
    net.raw.assert_no_connection();
}
