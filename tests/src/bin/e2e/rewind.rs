//! `--checkpoint-on`, and going back to a turn of a scripted agent.

use airlock_tests::network::Network;
use airlock_tests::{Sandbox, Terminal, eventually};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_batch_agent_goes_on_from_an_earlier_turn).short(),
        test!(a_terminal_agent_is_forked_at_a_turn_and_held_until_attached),
    ]
}

const FLAGS: &str = "--allow api.test:$PLAIN --checkpoint-on POST api.test:$PLAIN/v1";

/// Its conversation is in its memory, and its work in a file. Like a real agent, it has few retries.
const AGENT: &str = r#"
import os, signal, socket, sys
conversation = []
def draw(*_):
    os.write(1, f'\x1b[2J\x1b[H{conversation} in {os.get_terminal_size().columns} columns\n'.encode())
def ask(turn):
    port = os.environ['PLAIN']
    model = socket.create_connection((b'api.test', int(port)))
    model.sendall(f'POST /v1/{turn} HTTP/1.1\r\nHost: api.test:{port}\r\nContent-Length: 0\r\n\r\n'.encode())
    assert b'200' in model.recv(100)
signal.signal(signal.SIGWINCH, draw)
for turn in sys.argv[1:] or map(str.strip, sys.stdin):
    try:
        ask(turn)
    except ConnectionError:
        open('/retried', 'w').close()
        ask(turn)
    conversation.append(turn)
    with open('/work', 'a') as work:
        work.write(turn)
    if os.isatty(1):
        draw()
print(*conversation)
"#;

/// Returns the id of each automatic checkpoint with the last part of its request's path, oldest first.
fn turns(sandbox: &Sandbox) -> Vec<(String, String)> {
    let all = sandbox.airlock("snapshot ls --json").json();
    let turn = |row: &serde_json::Value| {
        let (_, turn) = row["trigger"].as_str()?.rsplit_once('/')?;
        Some((row["id"].as_str()?.to_owned(), turn.to_owned()))
    };
    all.as_array().unwrap().iter().filter_map(turn).collect()
}

/// Old checkpoints are removed after the request has gone out.
#[track_caller]
fn await_turns(sandbox: &Sandbox, wanted: &[&str]) -> Vec<String> {
    eventually(&format!("{wanted:?}"), || turns(sandbox).iter().map(|(_, turn)| turn).eq(wanted));
    turns(sandbox).into_iter().map(|(id, _)| id).collect()
}

fn seen(net: &Network) -> Vec<String> {
    net.web.take_seen().into_iter().map(|request| request.path).collect()
}

fn a_batch_agent_goes_on_from_an_earlier_turn() {
    let net = Network::start();
    let sandbox = net.sandbox(&format!("{FLAGS} --keep-checkpoints 2"));
    let own = sandbox.checkpoint("");
    assert_eq!(sandbox.python("", AGENT).words("a b c").ok(), "a b c");
    assert_eq!(seen(&net), ["/v1/a", "/v1/b", "/v1/c"]);
    let oldest = await_turns(&sandbox, &["b", "c"]).remove(0);

    sandbox.airlock("rollback --hold").arg(&oldest).fails(0, "is held");
    net.home.kill_supervisor();
    assert_eq!(sandbox.sh("cat /work; printf + >>/work; sleep 1; test ! -e /retried"), "a");
    assert_eq!((sandbox.inspect()["held"].as_bool(), seen(&net).len()), (Some(true), 0));

    assert_eq!(sandbox.airlock("attach").ok(), "a b c");
    assert_eq!(sandbox.sh("cat /work /retried"), "a+bc");
    assert_eq!(seen(&net), ["/v1/b", "/v1/c"]);
    assert_eq!(await_turns(&sandbox, &["b", "b", "c"])[0], oldest);

    net.configure("private = ['127.0.0.1']\n[limits]\nfree_disk = '9000T'");
    assert_eq!(sandbox.python("", AGENT).arg("d").ok(), "d");
    let history = sandbox.airlock("history").ok();
    let failure = history.lines().find(|line| line.contains("checkpoint_failed")).expect(&history);
    assert!(failure.contains("the host's disk has") && failure.ends_with("/v1/d"), "{failure}");

    sandbox.airlock("rm").ok();
    assert_eq!(net.home.airlock("snapshot ls -q").ok(), own.id);
}

fn a_terminal_agent_is_forked_at_a_turn_and_held_until_attached() {
    let net = Network::start();
    let source = net.sandbox(FLAGS);
    let terminal = Terminal::start(source.python("-it", AGENT), 24, 80);
    terminal.press("a\rb\r");
    terminal.shows_line("['a', 'b'] in 80 columns");
    let second = await_turns(&source, &["a", "b"]).remove(1);
    let child = Sandbox { home: net.home.clone(), id: net.home.airlock("fork --hold").arg(second).ok() };
    drop((terminal, source));
    seen(&net);

    // A command that starts during the hold runs, but its matching requests wait too. They share a checkpoint.
    let url = "http://api.test:$PLAIN";
    let burst = format!("$CURL -v -Z --parallel-immediate -d '' {url}/v1/x'?[1-5]' >/dev/null 2>/burst");
    let burst = child.exec("-d", &burst).ok();
    child.until("test $(grep -c '^> POST' /burst) = 5");
    assert_eq!(child.sh(&format!("$CURL {url}/v1/get; cat /work")), "hello\na");
    assert_eq!(seen(&net), ["/v1/get"]);

    let mut terminal = Terminal::start(child.airlock("attach"), 30, 100);
    terminal.shows_line("['a', 'b'] in 100 columns");
    assert_eq!(child.ended(&burst)["exit_code"], 0);
    assert_eq!(turns(&child).iter().filter(|(_, turn)| turn == "x").count(), 1);
    terminal.press("c\r\x04");
    terminal.shows_line("a b c");
    assert_eq!(terminal.finish(), Some(0));
    assert_eq!(turns(&child).pop().unwrap().1, "c");
}
