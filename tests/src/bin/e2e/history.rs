//! `history` and `--trace-commands`.

use std::fs;

use airlock_tests::network::{Network, TOKEN};
use airlock_tests::{Home, Sandbox, eventually};
use serde_json::Value;

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(one_timeline_outlives_the_sandbox_and_holds_no_value),
        test!(traced_processes_are_the_guests_word_through_a_restart_a_pause_and_a_fork).short(),
    ]
}

/// Returns each entry as `KIND DETAIL`, with a `?` before what is the guest's word.
#[track_caller]
fn history(home: &Home, sandbox: &str) -> Vec<String> {
    let brief = |line| {
        let entry: Value = serde_json::from_str(line).unwrap();
        let mark = if entry["from_guest"] == true { "?" } else { "" };
        format!("{mark}{} {}", entry["kind"].as_str().unwrap(), entry["detail"].as_str().unwrap_or_default())
    };
    home.airlock("history --json").arg(sandbox).ok().lines().map(brief).collect()
}

/// Says whether entries match these patterns, in this order. Each has one `*`, which matches anything.
fn has_in_order(entries: &[String], patterns: &[&str]) -> bool {
    let mut entries = entries.iter();
    let mut patterns = patterns.iter().map(|pattern| pattern.split_once('*').unwrap());
    patterns.all(|(start, end)| entries.any(|entry| entry.starts_with(start) && entry.ends_with(end)))
}

#[track_caller]
fn await_entries(sandbox: &Sandbox, patterns: &[&str]) {
    eventually(&format!("{patterns:?}"), || has_in_order(&history(&sandbox.home, &sandbox.id), patterns));
}

fn one_timeline_outlives_the_sandbox_and_holds_no_value() {
    const VALUES: [&str; 4] = ["sandbox-value", "command-value", "inline-value", TOKEN];
    let net = Network::start();
    let home = &net.home;
    net.secret("KEY", "--host api.test:$TLS", TOKEN);
    let sandbox = net.sandbox("--name job --env A=sandbox-value --allow GET api.test:$PLAIN");
    let script = "C=inline-value; $CURL http://api.test:$PLAIN/$B; $CURL http://other.test; exit 3";
    sandbox.exec("-e B=command-value", script).words("sandbox-value command-value").arg(TOKEN).fails(3, "");
    sandbox.airlock("exec").words("-- nonesuch").fails(127, "");
    sandbox.cp("- @/tmp").input(airlock_tests::tar_of("file", b"data")).ok();
    sandbox.cp("@/tmp/file -").ok();

    // No client sees these two end, and the second does so under another supervisor.
    let first = sandbox.exec("-d", "sleep 1; exit 4").ok();
    let second = sandbox.exec("-d", "sleep 1000").ok();
    await_entries(&sandbox, &[&format!("exit {first} *code 4")]);
    home.kill_supervisor();
    sandbox.airlock("kill").arg(&second).ok();
    await_entries(&sandbox, &[&format!("exit {second} *signal 9")]);

    let mut follower = home.airlock("history -f job").start();
    assert!(follower.line().contains("created"));
    net.set(&sandbox, "--deny other.test");
    sandbox.airlock("rm").ok();
    assert!(follower.finish().ok().ends_with("removed"));

    let entries = history(home, "job");
    let expected = [
        "created base*",
        "command *exit 3' $A $B $KEY",
        "egress allowed GET api.test:*/$B, status 200",
        "egress denied *",
        "exit *code 3",
        "exit *failed: command not found",
        "upload /tmp, *KiB",
        "download /tmp/file, *KiB",
        "adopted *",
        "rules *deny other.test",
        "removed *",
    ];
    assert!(has_in_order(&entries, &expected), "{entries:#?}");
    assert!(entries.iter().all(|entry| !entry.starts_with('?')), "{entries:#?}");
    assert_eq!(history(home, &sandbox.id[..6]), entries);
    assert_eq!(home.airlock("history").ok().matches(" job ").count(), entries.len());
    let stored = ["history.db", "history.db-wal"].map(|name| fs::read(home.path().join(name)).unwrap());
    let stored = String::from_utf8_lossy(&stored.concat()).into_owned();
    assert!(stored.contains("nonesuch") && VALUES.iter().all(|value| !stored.contains(value)));

    home.configure("[history]\nkeep = '1ms'");
    assert_eq!(home.airlock("history").ok(), "");
    home.airlock("history job").fails(125, "no sandbox \"job\" is here, or in the history");
}

fn traced_processes_are_the_guests_word_through_a_restart_a_pause_and_a_fork() {
    let home = Home::fresh();
    let source = Sandbox::create_in(&home, "--trace-commands");
    let forgery = r#"/bin/true "$(printf '\n2000-01-01T00:00:00Z  removed')""#;
    let script = format!("{forgery}; mkfifo /go; while read step </go; do /bin/true $step $A; done");
    source.exec("-d -e A=command-value", &script).ok();
    await_entries(
        &source,
        &[r"?process */bin/true '\n2000-01-01T00:00:00Z removed'", "?process *mkfifo /go"],
    );

    home.kill_supervisor();
    source.sh("until test -p /go; do :; done; echo adopted >/go");
    await_entries(&source, &["adopted *", "?process */bin/true adopted $A"]);
    source.airlock("pause").ok();
    source.airlock("resume").ok();
    let [child] = source.fork();
    source.sh("echo resumed >/go");
    await_entries(&source, &["resumed *", "?process */bin/true resumed $A"]);
    let entries = history(&home, &source.id);
    assert_eq!(entries.iter().filter(|entry| entry.ends_with(" mkfifo /go")).count(), 1, "{entries:#?}");

    // The last processes are fetched before the VM goes.
    child.sh("/bin/true last");
    child.airlock("rm").ok();
    let entries = history(&home, &child.id);
    let expected = [&format!("forked from {}*", source.id), "?process */bin/true last", "removed *"];
    assert!(has_in_order(&entries, &expected), "{entries:#?}");
    assert!(child.airlock("history").ok().contains("  guest: process  "));
}
