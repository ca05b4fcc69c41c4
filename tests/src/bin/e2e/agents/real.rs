//! The real agents from npm, against a scripted model.

use std::cell::Cell;
use std::thread::sleep;
use std::time::{Duration, Instant};

use airlock_tests::search::files_containing;
use airlock_tests::{Checkpoint, Cmd, DEADLINE, Sandbox, Terminal};
use serde_json::json;

use super::provider::{KEY, LANE, Provider, agent, repository, table};
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    [test!(claude_edits_and_is_rewound), test!(codex_makes_three_attempts), test!(opencode_edits)]
        .map(|test| test.in_lane(LANE).needs_root())
        .into()
}

const LAST_WORDS: &str = "The script has ended.";
/// The command doesn't hold what it writes, so a search that finds that has read the guest's own data.
const EDIT: &str = "echo edited-$((6 * 7)) >>notes.txt; sync; env | grep _API_KEY";
const DESTROY: &str = "rm precious.txt; touch /usr/local/litter; echo destroyed";

fn claude_edits_and_is_rewound() {
    let provider = Provider::start(1);
    let home = &provider.home;
    let project = repository();
    provider.script(&[EDIT, DESTROY]);
    let run = agent(home, &project, "claude --name job -- Edit").env("ANTHROPIC_API_KEY", KEY);
    let ran = run.fails(0, "to rewind");
    provider.keep_layers();
    assert_eq!(ran.text(), LAST_WORDS);
    assert!(ran.stderr.contains("precious.txt") && !ran.stderr.contains("blocked"), "{}", ran.stderr);
    let job = Sandbox { home: home.clone(), id: "job".into() };
    assert_only_the_model_got_the_key(&provider, &job, KEY);

    rewind(&provider, &job);
    job.airlock("workspace apply").ok();
    assert_eq!(project.sh("tail -1 notes.txt; cat precious.txt better.txt"), "edited-42\ngold\ngold");
    drop(job);

    converse(&provider, agent(home, &project, "claude --name chat"), "bypass permissions on", "/exit");
}

fn codex_makes_three_attempts() {
    let provider = Provider::start(2);
    let home = &provider.home;
    home.airlock("secret set WORK --for openai").input(KEY).ok();
    let project = repository();
    provider.script(&[&format!("seq $AIRLOCK_ATTEMPT >attempt.txt; {EDIT}"), DESTROY]);
    let ran =
        agent(home, &project, "codex -n 3 --name try -- Edit").fails(0, &format!("try-3 | {LAST_WORDS}"));
    provider.keep_layers();
    assert_eq!(table(&ran), ["try-1 0 3 2 1", "try-2 0 3 3 1", "try-3 0 3 4 1"]);
    assert!(!ran.stderr.contains("blocked"), "{}", ran.stderr);
    let [first, second, third] = [1, 2, 3].map(|n| Sandbox { home: home.clone(), id: format!("try-{n}") });
    let between = home.airlock("workspace diff try-2 try-3").ok();
    assert!(between.ends_with("\n 2\n+3") && !between.contains("notes.txt"), "{between}");
    assert_only_the_model_got_the_key(&provider, &first, &format!("Bearer {KEY}"));

    project.sh("sed -i 1s/1/newer/ notes.txt && git commit -qam Newer");
    second.airlock("workspace apply").ok();
    assert_eq!(project.sh("sed -n '1p; $p' notes.txt; cat attempt.txt"), "newer\nedited-42\n1\n2");
    assert_eq!(project.sh("git log --format=%s; ls"), "Newer\nFirst\nattempt.txt\nnotes.txt");
    drop([first, second]);

    rewind(&provider, &third);
    drop(third);

    converse(&provider, agent(home, &project, "codex --name chat"), "? for shortcuts", "/exit");
}

fn opencode_edits() {
    let provider = Provider::start(3);
    let home = &provider.home;
    let project = repository();
    provider.script(&[EDIT]);
    let ran = agent(home, &project, "opencode --name job -- Edit").env("ANTHROPIC_API_KEY", KEY).ok();
    provider.keep_layers();
    assert!(ran.contains(LAST_WORDS), "{ran}");
    let job = Sandbox { home: home.clone(), id: "job".into() };
    assert_only_the_model_got_the_key(&provider, &job, KEY);
    job.airlock("workspace apply").ok();
    assert_eq!(project.sh("tail -1 notes.txt"), "edited-42");
}

/// Lists the checkpoints of a sandbox's turns, oldest first.
fn turns(sandbox: &Sandbox) -> Vec<String> {
    sandbox.airlock("snapshot ls -q").ok().lines().map(String::from).collect()
}

/// It searches the last turn's checkpoint, in which the agent is running and has had replies.
fn assert_only_the_model_got_the_key(provider: &Provider, sandbox: &Sandbox, header: &str) {
    let requests = provider.requests();
    assert!(requests.iter().all(|request| request["keys"] == json!([header])), "{requests:?}");
    let seen = requests.last().unwrap()["results"][0].to_string();
    assert!(seen.contains("_API_KEY=airlock-secret-"), "{seen}");

    let last = sandbox.home.path().join("snapshots").join(turns(sandbox).last().unwrap());
    let [marked, leaks] = files_containing(&last, ["edited-42", KEY]);
    assert!(leaks.is_empty(), "{leaks:?}");
    assert!(["disk", "memory"].iter().all(|file| marked.contains(&last.join(file))), "{marked:?}");
}

/// Goes back to the turn at which the model asked for `DESTROY`, and has it ask for something else.
fn rewind(provider: &Provider, sandbox: &Sandbox) {
    let state = "tail -1 notes.txt; ls precious.txt /usr/local/litter 2>/dev/null; true";
    assert_eq!(sandbox.sh(state), "edited-42\n/usr/local/litter");
    let turns = turns(sandbox);
    assert_eq!(turns.len(), 3, "each request to the model has a checkpoint");
    let turn = Checkpoint { home: sandbox.home.clone(), id: turns[1].clone() };
    provider.script(&["false", "cp precious.txt better.txt; echo improved"]);
    sandbox.rollback("--hold", &turn).ok();
    assert_eq!(sandbox.sh(state), "edited-42\nprecious.txt");
    assert!(provider.requests().is_empty(), "the agent waits for the user");

    assert!(sandbox.airlock("attach").within_minutes(30).ok().contains(LAST_WORDS));
    assert_eq!(sandbox.sh(&format!("cat better.txt; {state}")), "gold\nedited-42\nprecious.txt");
    let conversation = provider.requests().last().unwrap()["results"].to_string();
    let has = |text| conversation.contains(text);
    assert!(has("_API_KEY=") && has("improved") && !has("destroyed"), "{conversation}");
}

/// The agent's screen must take a task with no question before it, and run its command with none either.
fn converse(provider: &Provider, cmd: Cmd, ready: &str, quit: &str) {
    provider.script(&["echo hello >greeting.txt"]);
    let mut terminal = Terminal::start(cmd, 40, 160);
    let enter = |text: &str| {
        terminal.press(text);
        terminal.shows(text);
        // An Enter that comes with the text counts as part of a paste.
        sleep(Duration::from_secs(2));
        terminal.press("\r");
    };
    shows_at_last(&terminal, ready);
    enter("Greet them");
    shows_at_last(&terminal, LAST_WORDS);
    enter(quit);
    shows_at_last(&terminal, "workspace apply chat");
    assert_eq!(terminal.finish(), Some(0));
    assert!(provider.home.airlock("workspace diff chat").ok().contains("+hello"));
}

/// An emulated agent can take longer to draw its screen than `Terminal::shows` waits.
#[track_caller]
fn shows_at_last(terminal: &Terminal, text: &str) {
    let start = Instant::now();
    let is_shown = Cell::new(false);
    while !is_shown.get() {
        assert!(start.elapsed() < 2 * DEADLINE, "never shown: {text}");
        sleep(Duration::from_millis(200));
        terminal.until(text, |screen| {
            is_shown.set(screen.contents().contains(text));
            true
        });
    }
}
