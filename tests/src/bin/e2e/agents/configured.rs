//! Agents that the config defines, as small scripts on `base`.

use airlock_tests::network::Network;
use airlock_tests::{Folder, Home, Sandbox, Terminal};

use super::provider::{LANE, agent, repository, table};
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(an_agent_edits_a_copy_alone_or_in_attempts).short(),
        test!(a_template_is_built_again_only_when_it_must_be).in_lane(LANE),
    ]
}

const TOY: &str = r#"
[agents.toy]
setup = 'pwd >/tmp/set-up'
command = ['sh', '-c', 'mode=$1; shift $(($# - 1)); eval "$1"', 'toy']
batch = ['batch']
env = { COLOUR = 'red', SHAPE = 'round' }
keys = [{ variable = 'ANTHROPIC_API_KEY', service = 'anthropic' }]
checkpoint_on = ['POST api.test/v1']

[agents.broken]
setup = 'echo no luck; exit 3'
command = ['true']

[agents.empty]
"#;

fn an_agent_edits_a_copy_alone_or_in_attempts() {
    let home = Home::fresh();
    home.configure(TOY);
    let project = repository();
    let toy = |flags: &str, task: &str| agent(&home, &project, &format!("toy {flags} --")).arg(task);
    agent(&home, &project, "clod").fails(125, "choose from broken, claude, codex, empty, opencode, toy");
    agent(&home, &project, "empty").fails(125, "agents.empty has no command");
    agent(&home, &project, "toy -n 2").fails(125, "give the task");
    home.airlock("agent toy").arg("Fix it").fails(125, "put a task after --");
    agent(&home, &project, "broken").fails(125, "ended with 3\n  no luck");
    toy("", "true").fails(125, "airlock secret set ANTHROPIC_API_KEY --for anthropic");
    toy("-e ANTHROPIC_API_KEY=sk-made-up", "true").fails(125, "would put the key in the sandbox");
    assert_eq!(home.airlock("ls -q").ok(), "");

    let task = "cat >>notes.txt; echo $mode $COLOUR $SHAPE $(cat /tmp/set-up) $ANTHROPIC_API_KEY; exit 7";
    let ran = toy("--name one -e SHAPE=flat", task).env("ANTHROPIC_API_KEY", "sk-made-up").input("more\n");
    let ran = ran.fails(7, "stored $ANTHROPIC_API_KEY as a secret");
    assert_eq!(ran.text(), "batch red flat /work airlock-secret-ANTHROPIC_API_KEY");
    for hint in ["notes.txt", "workspace apply one", "airlock rm one"] {
        assert!(ran.stderr.contains(hint), "{hint}: {}", ran.stderr);
    }
    home.airlock("rm one").ok();
    assert_eq!(project.sh("git status --short"), "");
    home.airlock("workspace apply one").ok();
    assert_eq!(project.sh("tail -1 notes.txt"), "more");

    let task = r"seq $AIRLOCK_ATTEMPT >new; printf 'did\033 it'; [ $AIRLOCK_ATTEMPT = 2 ]";
    let ran = toy("--name try -n 2", task).fails(0, r"try-2 | did\u{1b} it");
    assert_eq!(table(&ran), ["try-1 1 1 1 0", "try-2 0 1 2 0"]);
    assert_eq!(home.airlock("ls -q").ok().lines().count(), 2, "the attempts' source is removed");

    let on_terminal = toy("--name two", "echo ready; read word; test -t 1 && echo $word >typed");
    let mut terminal = Terminal::start(on_terminal, 24, 200);
    terminal.shows_line("ready");
    terminal.press("hello\r");
    terminal.shows("workspace apply two");
    assert_eq!(terminal.finish(), Some(0));
    assert_eq!(Sandbox { home: home.clone(), id: "two".into() }.sh("cat typed"), "hello");
}

fn a_template_is_built_again_only_when_it_must_be() {
    let net = Network::start();
    let home = &net.home;
    home.airlock("ls").env("NPM_CONFIG_REGISTRY", "unknown").ok();
    let project = Folder::with("echo plain >folder.txt");
    let define = |word: &str| {
        let install = format!("echo {word} $(cat /proc/sys/kernel/random/uuid) >/built");
        net.configure(&format!("[agents.toy]\ninstall = '{install}'\ncommand = ['cat', '/built']"));
    };
    let run = |flags: &str| {
        let ran = agent(home, &project, &format!("toy {flags}")).run().fails(0, "");
        (ran.text(), ran.stderr.contains("installing toy"))
    };
    define("first");
    let (first, was_built) = run("");
    assert!(first.starts_with("first ") && was_built);
    assert_eq!(run(""), (first.clone(), false));
    let (updated, _) = run("--update");
    assert!(updated.starts_with("first ") && updated != first);
    define("second");
    assert!(run("").0.starts_with("second "));
    agent(home, &project, "toy --template pyhton")
        .fails(125, "no template that an agent can be installed on");
    assert_eq!(home.airlock("template ls -q").ok(), "agent-toy\nbase");

    // The build gets past the lack of a registry on the host, as far as apt, whose mirror no name leads to here.
    net.configure("[agents.toy]\nnpm = 'toy'\ncommand = ['toy']");
    let failed = agent(home, &project, "toy").fails(125, "this host has no npm");
    assert!(failed.stderr.contains("Unable to locate package nodejs"), "{}", failed.stderr);
}
