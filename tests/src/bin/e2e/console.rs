//! The console's routes and terminal, so that the Firecracker lane covers them too. `tests/console` has the browser.

use std::net::TcpStream;

use airlock_tests::network::Network;
use airlock_tests::{Cmd, Folder, Home, Running, Sandbox, eventually};
use serde_json::{Value, json};
use tungstenite::{ClientRequestBuilder, Message, WebSocket};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(the_shell_outlasts_a_checkpoint_a_flood_a_pause_and_the_console).short(),
        test!(forks_are_compared_and_applied_and_a_request_is_approved),
    ]
}

struct Console {
    host: String,
    session: String,
    command: Running,
}

impl Console {
    fn start(home: &Home) -> Self {
        let mut command = home.airlock("console").start();
        let link = command.line();
        let (host, token) = link.strip_prefix("http://").unwrap().split_once("/#token=").unwrap();
        let mut console = Self { host: host.into(), session: token.into(), command };
        console.session = text(&console.curl("POST", "/session").json()["session"]);
        console
    }

    fn curl(&self, method: &str, path: &str) -> Cmd {
        let Self { host, session, .. } = self;
        let curl = Cmd::new("curl")
            .words(&format!("-sS --fail-with-body --noproxy * -X {method} -H Origin:http://{host}"));
        curl.arg("-H").arg(format!("Authorization: Bearer {session}")).arg(format!("http://{host}/api{path}"))
    }

    fn get(&self, path: &str) -> Value {
        self.curl("GET", path).json()
    }

    fn post(&self, path: &str, form: Value) -> Cmd {
        self.curl("POST", path).words("-H Content-Type:application/json -d").arg(form.to_string())
    }

    fn terminal(&self, sandbox: &Sandbox) -> Terminal {
        let Self { host, session, .. } = self;
        let url = format!("ws://{host}/api/sandboxes/{}/terminal?rows=10&columns=60", sandbox.id);
        let request = ClientRequestBuilder::new(url.parse().unwrap())
            .with_header("origin", format!("http://{host}"))
            .with_sub_protocol("airlock")
            .with_sub_protocol(session);
        Terminal {
            socket: tungstenite::client(request, TcpStream::connect(host).unwrap()).unwrap().0,
            rows: Vec::new(),
        }
    }
}

struct Terminal {
    socket: WebSocket<TcpStream>,
    rows: Vec<String>,
}

impl Terminal {
    fn type_keys(&mut self, keys: &str) {
        self.socket.send(Message::binary(keys.to_owned())).unwrap();
    }

    /// The reason for an end counts as a row. The server's pings keep each read short.
    fn until(&mut self, wanted: &str) {
        eventually(wanted, || {
            let Message::Text(message) = self.socket.read().unwrap() else { return false };
            let frame: Value = serde_json::from_str(&message).unwrap();
            self.rows.resize(frame["height"].as_u64().unwrap_or(0) as usize, String::new());
            for row in frame["rows"].as_array().into_iter().flatten() {
                let runs = row[1].as_array().unwrap();
                self.rows[row[0].as_u64().unwrap() as usize] = runs.iter().map(|run| text(&run[0])).collect();
            }
            self.rows.extend(frame.get("ended").map(text));
            self.rows.iter().any(|row| row.contains(wanted))
        });
    }
}

fn text(value: &Value) -> String {
    value.as_str().unwrap().into()
}

fn the_shell_outlasts_a_checkpoint_a_flood_a_pause_and_the_console() {
    let sandbox = Sandbox::create("");
    let console = Console::start(&sandbox.home);
    let mut terminal = console.terminal(&sandbox);
    terminal.type_keys("kept=4; stty size\r");
    terminal.until("10 60");
    let checkpoint = text(&console.post(&format!("/sandboxes/{}/checkpoint", sandbox.id), json!({})).json());
    sandbox.home.airlock("snapshot rm").arg(checkpoint).ok();
    terminal.socket.send(Message::text(r#"{"resize": {"rows": 20, "columns": 9000}}"#)).unwrap();
    terminal.type_keys("until stty size | grep 400; do sleep 1; done\r");
    terminal.until("20 400");

    terminal.type_keys("yes $'\\e[2Jflood\\e[999b'\r");
    terminal.until("dddddddd");
    terminal.type_keys("\x03");
    sandbox.until("! grep -qx yes /proc/[0-9]*/comm");
    terminal.type_keys("echo $((6 * 7))\r");
    terminal.until("42");

    console.post(&format!("/sandboxes/{}/pause", sandbox.id), json!({})).ok();
    terminal.until("paused");
    console.post(&format!("/sandboxes/{}/resume", sandbox.id), json!({})).ok();
    let mut terminal = console.terminal(&sandbox);
    terminal.type_keys("echo $((kept * 111))\r");
    terminal.until("444");
    sandbox.sh("echo newest");
    assert_eq!(sandbox.airlock("logs").ok(), "newest");
    drop(console.command);
    terminal.until("the session has ended");
}

fn forks_are_compared_and_applied_and_a_request_is_approved() {
    let net = Network::start();
    net.configure("private = ['127.0.0.1:$PLAIN']");
    let project = Folder::with("echo one >notes; echo true >tool");
    let id = project.inside(net.with(net.home.airlock("create"), "--workspace . --ask")).ok();
    let source = Sandbox { id, home: net.home.clone() };
    let console = Console::start(&net.home);
    let at = |sandbox: &Sandbox, rest: &str| format!("/sandboxes/{}/{rest}", sandbox.id);

    let id = text(&console.post(&at(&source, "fork"), json!({"count": 1})).json()[0]);
    let fork = Sandbox { id, home: net.home.clone() };
    let tree = console.get(&at(&source, "tree"));
    assert_eq!((text(&tree[1]["id"]), &tree[1]["depth"]), (fork.id.clone(), &json!(1)));
    fork.sh("ln -sf tool notes; echo false >tool; seq 5000 >wide");
    let seen = console.get(&at(&fork, "changes"));
    assert!(text(&seen["files"][1]["patch"]).ends_with("-true\n+false\n"), "{seen}");
    assert_eq!([1, 2].map(|at| &seen["files"][at]["is_cut"]), [false, true]);
    assert_eq!(console.get(&at(&source, "changes"))["files"], json!([]));

    let apply = |changes: &Value| {
        console.post(&at(&fork, "apply"), json!({"result": changes["workspace"]["result"]}))
    };
    fork.sh("echo unseen >tool");
    let newer = console.get(&at(&fork, "changes"));
    assert!(apply(&seen).fails(22, "409").text().contains("has changed since"));
    assert_eq!(project.sh("cat tool"), "true");
    apply(&newer).ok();
    assert_eq!(project.sh("cat notes"), "unseen");

    let request = source.exec("", &net.fill("curl -sS http://api.test:$PLAIN/")).start();
    eventually("the question", || console.get("/waiting") != json!([]));
    let rule = &console.get("/waiting")[0]["rule"];
    console.post(&at(&source, "answer"), json!({"rule": rule, "approve": true})).ok();
    assert_eq!(request.finish().ok(), "hello");
}
