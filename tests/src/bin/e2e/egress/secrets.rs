//! A secret reaches its host, and nowhere else.

use std::fs;

use airlock_tests::network::{Log, Network, Probe, TOKEN};
use airlock_tests::search::files_containing;
use airlock_tests::{Checkpoint, Sandbox};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(the_api_gets_the_token_and_no_file_or_memory_holds_it),
        test!(an_echoed_secret_comes_back_as_its_placeholder),
        test!(a_secret_goes_only_where_it_is_scoped),
        test!(grants_rotations_and_removals_apply_from_the_next_request),
        test!(a_value_may_come_from_a_variable_a_file_or_a_command),
        test!(forks_inherit_grants_and_an_export_carries_none),
    ]
}

fn bearer(value: &str) -> String {
    format!("Bearer {value}")
}

fn the_api_gets_the_token_and_no_file_or_memory_holds_it() {
    // No escaping changes these, so a search for them misses no JSON or log.
    let token = "sk-4fQz81LmXw0pRt7VbN3c";
    let marker = "mk-9dHs62KjYe5oUa1GiC8x";
    let net = Network::start();
    net.secret("KEY", "--host api.test:$TLS,$BAD", token);
    let sandbox = net.sandbox("--secret KEY");
    let program = "
import os, urllib.request as web
url = f'https://api.test:{os.environ['TLS']}/leak/plain'
reply = web.urlopen(web.Request(url, headers={'Authorization': 'Bearer ' + os.environ['KEY']})).read()
open('/python-reply', 'wb').write(reply)";
    sandbox.python("", program).ok();
    let mut shown = sandbox.sh(
        r#"$CURL -v -H "Authorization: Bearer $KEY" https://api.test:$TLS/leak/plain https://api.test:$BAD/ 2>&1 |
           tee /curl-reply; cat /python-reply /proc/1/environ; env"#,
    );
    assert_eq!(net.web.take_headers("authorization"), [bearer(token), bearer(token)]);
    assert!(shown.contains("KEY=airlock-secret-KEY") && shown.contains("502"), "{shown}");

    sandbox.exec("-i", "cat >/marker").input(marker.repeat(2)).ok();
    let checkpoint = sandbox.checkpoint("");
    sandbox.airlock("pause").ok();
    for words in ["secret ls", "secret ls --json", "ls --json", "snapshot ls --json"] {
        shown += &net.home.airlock(words).ok();
    }
    for words in ["inspect --json", "egress log", "egress log --json", "egress suggest"] {
        shown += &sandbox.airlock(words).ok();
    }
    assert!(!shown.contains(token), "{shown}");

    net.home.airlock("shutdown").ok();
    let encoded = BASE64_STANDARD.encode(token);
    let hex = hex::encode(token);
    let [marked, leaks @ ..] = files_containing(net.home.path(), [marker, token, &encoded[..28], &hex]);
    assert!(leaks.iter().all(Vec::is_empty), "{leaks:?}");
    for file in ["disk", "memory"] {
        let saved = net.home.path().join("snapshots").join(&checkpoint.id).join(file);
        assert!(marked.contains(&saved), "the search missed the marker in {file}: {marked:?}");
    }
}

fn an_echoed_secret_comes_back_as_its_placeholder() {
    let net = Network::start();
    net.secret("KEY", "--host api.test:$TLS,$OLD", TOKEN);
    net.secret("LOGIN", "--host other.test:$TLS --basic git", "correct-horse-battery");
    let sandbox = net.sandbox("--secret KEY --secret LOGIN");
    for flags in ["--http2 https://api.test:$TLS", "--http1.1 -H 'TE: trailers' https://api.test:$OLD"] {
        let leak = |forms: &str| sandbox.sh(&format!("$CURL -D - --compressed {flags}/leak/{{{forms}}}"));
        let shown = leak("plain,split,gzip,deflate,base64,percent,json,header,trailer");
        let leaked: Vec<_> =
            shown.lines().filter_map(|line| line.trim_end().split_once('<')?.1.split_once('>')).collect();
        assert_eq!(leaked, [("airlock-secret-KEY", ""); 9], "{shown}");
        let refusal = leak("unknown");
        assert!(
            refusal.contains(" 502") && refusal.contains("airlock: ") && !refusal.contains(TOKEN),
            "{refusal}"
        );
    }
    net.web.take_seen();
    let shown = sandbox.sh("$CURL https://other.test:$TLS/leak/{plain,decoded}");
    assert_eq!(shown, "<airlock-secret-LOGIN>\n<git:airlock-secret-LOGIN>");
    let basic = format!("Basic {}", BASE64_STANDARD.encode("git:correct-horse-battery"));
    assert_eq!(net.web.take_headers("authorization"), [basic.as_str(); 2]);

    let probe = Probe::start(&sandbox);
    for port in ["TLS", "OLD"] {
        let greeting = probe.ask(&format!("frame(w := websocket('api.test', {port}))"));
        assert_eq!(greeting, bearer(&"*".repeat(TOKEN.len())));
        assert_eq!(net.web.take_headers("authorization"), [bearer(TOKEN)]);
        // The last one ends as the secret starts, and must not be held back for that.
        for text in ["one", "two", &TOKEN[..3]] {
            assert_eq!(probe.ask(&format!("frame(w, '{text}')")), text);
        }
    }
    net.set(&sandbox, "--clear");
    probe.expect(&[("w.read(1) or 'ConnectionEnded'", "Connection")]);
}

fn a_secret_goes_only_where_it_is_scoped() {
    let net = Network::start();
    net.secret("KEY", "--host api.test:$TLS,$PLAIN,$BAD", TOKEN);
    net.secret("NARROW", "--host POST other.test:$TLS/v1 --header X-Key: key={}", "narrow-value");
    net.secret("UNGRANTED", "--host api.test:$TLS --header X-Key: {}", "ungranted-value");
    let sandbox = net.sandbox("--secret KEY --secret NARROW --allow other.test:$TLS --allow api.test:$OLD");
    let sent = |script: &str, header: &str| {
        sandbox.sh(script);
        net.web.take_headers(header)
    };

    let redirect = "$CURL -L https://api.test:$TLS/redirect?https://other.test:$TLS/";
    assert_eq!(sent(redirect, "authorization"), [bearer(TOKEN), String::new()]);
    let twice = "$CURL -H 'Authorization: a' -H 'Authorization: b' -H 'Connection: authorization' --http1.1";
    assert_eq!(sent(&format!("{twice} https://api.test:$TLS/"), "authorization"), [bearer(TOKEN)]);
    let elsewhere = r#"$CURL -H "X-Key: $KEY" https://api.test:$TLS/"#;
    assert_eq!(sent(elsewhere, "x-key"), ["airlock-secret-KEY"]);
    assert_eq!(sent("$CURL -k https://api.test:$OLD/", "authorization"), [""]);
    let scoped = "$CURL -d x https://other.test:$TLS/{v1/a,v10}; $CURL https://other.test:$TLS/v1/a";
    assert_eq!(sent(scoped, "x-key"), ["key=narrow-value", "", ""]);
    let escape = "$CURL -d x --path-as-is https://other.test:$TLS/v1/../admin";
    assert!(sent(escape, "x-key").iter().all(String::is_empty));

    // No server that isn't proven to be the host gets it.
    let unproven = "$CURL https://api.test:$BAD/ http://api.test:$PLAIN/";
    assert!(sent(unproven, "authorization").iter().all(String::is_empty));
    net.configure("private = ['127.0.0.1']\nplain = ['api.test:$PLAIN']");
    assert_eq!(sent(unproven, "authorization"), [bearer(TOKEN)]);
    assert_eq!(sandbox.sh("$CURL http://api.test:$PLAIN/leak/plain"), "<airlock-secret-KEY>");
    net.web.take_seen();

    net.set(&sandbox, "--deny api.test");
    sandbox.exec("", "$CURL https://api.test:$TLS/").fails(6, "Could not resolve");
}

fn grants_rotations_and_removals_apply_from_the_next_request() {
    let net = Network::start();
    net.secret("KEY", "--host api.test:$TLS", "first-value");
    let sandbox = net.sandbox("--allow api.test:$TLS --allow other.test:$TLS");
    let probe = Probe::start(&sandbox);
    probe.expect(&[
        ("send(before := session('api.test', TLS, unchecked))", "200"),
        ("send(other := session('other.test', TLS, unchecked))", "200"),
    ]);
    net.set(&sandbox, "--secret KEY");
    probe.expect(&[
        ("read(before.sock)", "cut"),
        ("send(other)", "200"),
        ("send(c := session('api.test', TLS))", "200"),
    ]);
    assert_eq!(net.web.take_headers("authorization"), ["", "", "", "Bearer first-value"]);
    assert_eq!(sandbox.sh("echo $KEY"), "airlock-secret-KEY");

    net.secret("KEY", "--host api.test:$TLS", "second-value\n");
    probe.expect(&[("send(c, '/leak/plain')", "200 <airlock-secret-KEY>")]);
    Log(&sandbox).find(json!({"kind": "request", "path": "/leak/plain", "secrets": ["KEY"]}));
    net.home.kill_supervisor();
    net.home.supervisor_pid();
    probe.expect(&[("read(c.sock)", "cut"), ("send(c := session('api.test', TLS))", "200")]);
    assert_eq!(net.web.take_headers("authorization"), ["Bearer second-value"; 2]);

    net.home.airlock("secret rm KEY").ok();
    assert_eq!(net.home.airlock("secret ls --json").json(), json!([]));
    probe.ask("send(c)");
    probe.expect(&[("send(session('api.test', TLS, unchecked))", "200")]);
    assert!(net.web.take_headers("authorization").iter().all(String::is_empty));
}

fn a_value_may_come_from_a_variable_a_file_or_a_command() {
    let net = Network::start();
    net.home.airlock("ls").env("VAULT_TOKEN", "from-the-variable").ok();
    let folder = &net.web.folder;
    folder.sh("echo from-the-file >file; echo echo from-the-command >vault");
    let set = |name: &str, flags: &str| {
        let flags = format!("--host api.test:$TLS --header X-{name}: {{}} {flags}");
        folder.inside(net.with(net.home.airlock("secret set").arg(name), &flags)).ok();
    };
    set("VARIABLE", "--from-env VAULT_TOKEN");
    set("FILE", "--from-file file");
    set("COMMAND", &format!("--from-command sh '{}'", folder.join("vault").display()));
    let listed = net.home.airlock("secret ls --json").json();
    assert_eq!(listed.as_array().unwrap().len(), 3);
    assert!(!listed.to_string().contains("from-the"), "{listed}");

    let sandbox = net.sandbox("--secret VARIABLE --secret FILE --secret COMMAND");
    let values = |paths: &str| {
        sandbox.sh(&format!("$CURL https://api.test:$TLS/{paths}"));
        let last = net.web.take_seen().pop().unwrap();
        ["x-variable", "x-file", "x-command"].map(|name| last.header(name))
    };
    assert_eq!(values(""), ["from-the-variable", "from-the-file", "from-the-command"]);
    folder.sh("echo new-in-the-file >file; echo echo new-in-the-vault >vault");
    assert_eq!(values("{status/401,again}"), ["from-the-variable", "new-in-the-file", "new-in-the-vault"]);

    folder.sh("echo 'echo half-written; echo half-written >&2; exit 3' >vault");
    sandbox.sh("$CURL https://api.test:$TLS/status/401");
    net.web.take_seen();
    let refusal = sandbox.sh("$CURL -w '%{http_code}' https://api.test:$TLS/");
    assert!(refusal.starts_with("airlock: ") && refusal.ends_with("502"), "{refusal}");
    assert!(net.web.take_seen().is_empty());
    let log = fs::read_to_string(net.home.path().join("supervisor.log")).unwrap();
    let said = [refusal, log, sandbox.airlock("egress log --json").ok()].concat();
    assert!(said.contains("secret COMMAND") && !said.contains("half-written"), "{said}");
}

fn forks_inherit_grants_and_an_export_carries_none() {
    let net = Network::start();
    net.secret("KEY", "--host api.test:$TLS", TOKEN);
    let source = net.sandbox("--secret KEY --allow api.test:$TLS");
    let fork = |words: &str| Sandbox { home: net.home.clone(), id: net.home.airlock(words).ok() };
    let sent_by = |sandbox: &Sandbox| {
        sandbox.sh("$CURL -k https://api.test:$TLS/");
        net.web.take_headers("authorization").concat()
    };
    let checkpoint = source.checkpoint("");
    assert_eq!(sent_by(&fork(&format!("fork {}", source.id))), bearer(TOKEN));
    assert_eq!(sent_by(&fork(&format!("fork {}", checkpoint.id))), bearer(TOKEN));
    let bare = fork(&format!("fork --no-secrets {}", checkpoint.id));
    assert_eq!((sent_by(&bare).as_str(), &bare.inspect()["secrets"]), ("", &json!([])));
    drop(bare);

    net.set(&source, "--clear --allow api.test:$TLS");
    source.rollback("", &checkpoint).ok();
    assert_eq!(sent_by(&source), "");

    let file = net.web.folder.join("export");
    checkpoint.airlock("snapshot export").arg(&file).ok();
    let id = net.home.airlock("snapshot import --trust").arg(&file).ok();
    let [stranger] = Checkpoint { home: net.home.clone(), id }.fork();
    let details = stranger.inspect();
    assert_eq!((&details["secrets"], &details["allow"]), (&json!([]), &json!([])));
    stranger.exec("", "$CURL https://api.test:$TLS/").fails(6, "Could not resolve");
}
