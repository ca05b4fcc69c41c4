//! `airlock mcp`, spoken to as a client would.

use airlock_tests::{Folder, Home, Running, eventually, signal};
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_client_works_only_in_what_it_made_and_leaves_nothing),
        test!(shutdown_waits_until_a_clients_checkpoint_is_gone),
        test!(a_client_sees_its_diff_and_only_the_user_applies_it),
    ]
}

struct Mcp {
    server: Running,
    last_id: u64,
}

impl Mcp {
    fn start(home: &Home, flags: &str) -> Self {
        let mut mcp = Self { server: home.airlock("mcp").words(flags).start(), last_id: 0 };
        let client = json!({"name": "test", "version": "1"});
        mcp.ask(
            "initialize",
            json!({"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}),
        );
        assert_eq!(mcp.result()["serverInfo"]["name"], "airlock");
        mcp.tell("notifications/initialized", json!({}));
        mcp
    }

    fn tell(&mut self, method: &str, params: Value) {
        self.server.send(format!("{}\n", json!({"jsonrpc": "2.0", "method": method, "params": params})));
    }

    fn ask(&mut self, method: &str, params: Value) -> u64 {
        self.last_id += 1;
        let request = json!({"jsonrpc": "2.0", "id": self.last_id, "method": method, "params": params});
        self.server.send(format!("{request}\n"));
        self.last_id
    }

    /// Of the last request. Every line on the way must be JSON too.
    fn result(&mut self) -> Value {
        loop {
            let mut message: Value = serde_json::from_str(&self.server.line()).unwrap();
            if message["id"] == self.last_id {
                return message["result"].take();
            }
        }
    }

    #[track_caller]
    fn call(&mut self, tool: &str, arguments: Value, fails: bool) -> String {
        self.ask("tools/call", json!({"name": tool, "arguments": arguments}));
        let result = self.result();
        assert_eq!(result["isError"], fails, "{result}");
        result["content"][0]["text"].as_str().unwrap().into()
    }

    #[track_caller]
    fn ok(&mut self, tool: &str, arguments: Value) -> String {
        self.call(tool, arguments, false)
    }

    #[track_caller]
    fn fails(&mut self, tool: &str, arguments: Value, text: &str) {
        let said = self.call(tool, arguments, true);
        assert!(said.contains(text), "{said}");
    }

    #[track_caller]
    fn sh(&mut self, command: &str) -> String {
        self.ok("run_command", json!({"command": command, "timeout_seconds": 500}))
    }
}

fn a_client_works_only_in_what_it_made_and_leaves_nothing() {
    let home = Home::fresh();
    let mut mcp = Mcp::start(&home, "-e WHO=me --max-output 1K --max-forks 1 --max-checkpoints 1");
    assert_eq!(home.airlock("ls -q").ok(), "");
    assert_eq!(mcp.sh("echo $WHO >&2; exit 3"), "me\n[exit code 3]");
    let main = home.airlock("ls -q").ok();
    let long = mcp.sh("seq 10000");
    assert!(long.starts_with("1\n2\n") && long.ends_with("\n10000\n[exit code 0]"), "{long}");
    assert!(long.contains("[47870 bytes left out]"), "{long}");
    assert!(mcp.sh("getent ahostsv4 shut.test").contains("gateway blocked shut.test"));
    mcp.fails("run_command", json!({"command": "true", "allow": "*"}), "unknown field `allow`");

    let endless = json!({"command": "seq 3; sleep 9999", "timeout_seconds": 9999, "cwd": null});
    let running = mcp.ask(
        "tools/call",
        json!({"name": "run_command", "arguments": endless, "_meta": {"progressToken": "t"}}),
    );
    let mut seconds = 0.0;
    eventually("a report of the last line", || {
        let report: Value = serde_json::from_str(&mcp.server.line()).unwrap();
        assert!(
            report["method"] == "notifications/progress" && report["params"]["progressToken"] == "t",
            "{report}"
        );
        let earlier = std::mem::replace(&mut seconds, report["params"]["progress"].as_f64().unwrap());
        assert!(seconds > earlier, "{report}");
        report["params"]["message"] == "3"
    });
    let is_idle = || home.airlock("ps --json").arg(&main).json() == json!([]);
    assert!(!is_idle());
    mcp.tell("notifications/cancelled", json!({"requestId": running}));
    eventually("the cancelled command's end", is_idle);

    mcp.ok("write_file", json!({"path": "a/f", "content": "one\ntwo\n"}));
    let checkpoint = mcp.ok("checkpoint", json!({}));
    mcp.fails("checkpoint", json!({}), "the limit is 1 checkpoints");
    mcp.ok("edit_file", json!({"path": "a/f", "old_text": "two", "new_text": "three"}));
    let fork = mcp.ok("fork", json!({}));
    mcp.fails("fork", json!({}), "the limit is 1 forks");
    mcp.ok("rollback", json!({"checkpoint": checkpoint}));
    assert_eq!(mcp.ok("read_file", json!({"path": "a/f", "first_line": 2})), "two\n");
    assert_eq!(mcp.ok("read_file", json!({"path": "a/f", "sandbox": fork})), "one\nthree\n");

    // The operator's own are out of reach, and outlast the server.
    let other = home.airlock("create").ok();
    let kept = home.airlock("checkpoint").arg(&fork).ok();
    mcp.fails("run_command", json!({"command": "true", "sandbox": other}), "made no fork");
    mcp.fails("rollback", json!({"checkpoint": kept}), "made no checkpoint");
    for id in [&other, &kept] {
        mcp.fails("remove", json!({"id": id}), "made no fork or checkpoint");
    }
    signal(mcp.server.pid(), Signal::KILL);
    eventually("the removal of all that the server made", || {
        home.airlock("ls -q").ok() == other && home.airlock("snapshot ls -q").ok() == kept
    });
}

fn shutdown_waits_until_a_clients_checkpoint_is_gone() {
    let home = Home::fresh();
    let mut mcp = Mcp::start(&home, "");
    mcp.sh("true");
    let checkpoint = mcp.ok("checkpoint", json!({}));
    // These make the folder slow to remove, as a busy disk would.
    let folder = home.path().join("snapshots").join(checkpoint);
    for number in 0..20_000 {
        std::fs::create_dir(folder.join(number.to_string())).unwrap();
    }
    home.airlock("shutdown").ok();
    assert!(!folder.exists());
}

fn a_client_sees_its_diff_and_only_the_user_applies_it() {
    let host = Folder::with("echo old >file");
    let home = Home::shared();
    let mut mcp = Mcp::start(&home, &format!("--name mcp-work --workspace {}", host.join("").display()));
    mcp.ask("tools/list", json!({}));
    let tools = mcp.result()["tools"].take();
    let names: Vec<_> = tools.as_array().unwrap().iter().map(|tool| tool["name"].as_str().unwrap()).collect();
    assert!(!names.iter().any(|name| name.contains("apply") || name.contains("egress")), "{names:?}");
    mcp.ok("edit_file", json!({"path": "file", "old_text": "old", "new_text": "new"}));
    let diff = mcp.ok("workspace_diff", json!({}));
    assert!(diff.starts_with("1 file changed, +1 -1.") && diff.ends_with("\n-old\n+new\n"), "{diff}");

    signal(mcp.server.pid(), Signal::TERM);
    eventually("the sandbox's end", || home.airlock("inspect mcp-work").run().code != 0);
    assert_eq!(host.sh("cat file"), "old");
    home.airlock("workspace apply mcp-work").ok();
    assert_eq!(host.sh("cat file"), "new");
}
