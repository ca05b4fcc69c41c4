//! `serve`, driven by curl, so that the Firecracker lane covers it too. The SDKs' tests are in `tests/sdk`.

use airlock_tests::{Cmd, Home, eventually};
use serde_json::{Value, json};

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![
        test!(a_sandbox_runs_pauses_forks_and_serves_over_http),
        test!(builds_logs_and_metrics_are_served).slow(),
    ]
}

const ENVD_PORT: u16 = 49983;
const FRAME_HEADER: usize = 5;

struct Server {
    url: String,
    key: String,
}

impl Server {
    /// It serves until the second result is dropped.
    fn start(home: &Home) -> (Self, impl Sized + use<>) {
        let key = home.airlock("key create").ok();
        let mut serve = home.airlock("serve --listen 127.0.0.1:0").start();
        (Self { url: serve.line().strip_prefix("export E2B_API_URL=").unwrap().into(), key }, serve)
    }

    fn curl(&self, method: &str, path: &str) -> Cmd {
        Cmd::new("curl").words("-sS --fail-with-body --noproxy * -X").arg(method).arg(self.url.clone() + path)
    }

    fn api(&self, method: &str, path: &str, body: Value) -> Cmd {
        let curl = self.curl(method, path).arg("-H").arg(format!("X-API-Key: {}", self.key));
        curl.words("-H Content-Type:application/json -d").arg(body.to_string())
    }

    fn inside(&self, sandbox: &Value, port: u16, method: &str, path: &str) -> Cmd {
        let id = text(&sandbox["sandboxID"]);
        let token = text(&sandbox["envdAccessToken"]);
        self.curl(method, path).words(&format!("-H Host:{port}-{id}.sbx.localhost -H X-Access-Token:{token}"))
    }

    /// Runs a script, and returns the event that tells of its end.
    fn sh(&self, sandbox: &Value, script: &str) -> Value {
        let request = json!({"process": {"cmd": "/bin/sh", "args": ["-c", script]}}).to_string();
        let frame = [&[0][..], &(request.len() as u32).to_be_bytes(), request.as_bytes()].concat();
        let start = self.inside(sandbox, ENVD_PORT, "POST", "/process.Process/Start");
        let reply =
            start.words("-H Content-Type:application/connect+json --data-binary @-").input(frame).run();
        let frames = reply.fails(0, "").stdout;
        let mut rest = &frames[..];
        loop {
            let length = u32::from_be_bytes(rest[1..FRAME_HEADER].try_into().unwrap()) as usize;
            let message: Value = serde_json::from_slice(&rest[FRAME_HEADER..][..length]).unwrap();
            if let Some(end) = message["event"].get("end") {
                return end.clone();
            }
            rest = &rest[FRAME_HEADER + length..];
        }
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn a_sandbox_runs_pauses_forks_and_serves_over_http() {
    let home = Home::fresh();
    let (server, _serving) = Server::start(&home);
    server.curl("GET", "/sandboxes").fails(22, "401");

    let lifetime = json!({"timeout": 3600});
    let parent = server.api("POST", "/sandboxes", json!({"templateID": "base", "timeout": 3600})).json();
    let path = format!("/sandboxes/{}", text(&parent["sandboxID"]));
    let oversized = server.curl("POST", "/sandboxes").arg("-H").arg(format!("X-API-Key: {}", server.key));
    let refusal = oversized.words("--data-binary @-").input(vec![b' '; (2 << 20) + 1]).fails(22, "413");
    let refusal: Value = serde_json::from_slice(&refusal.stdout).unwrap();
    assert!(refusal["code"] == 413 && text(&refusal["message"]).contains("2 MiB"), "{refusal}");
    assert!(server.api("GET", "/secrets/%ff", json!({})).fails(22, "400").text().contains(r#""code":400"#));
    let upload = server.inside(&parent, ENVD_PORT, "POST", "/files?path=in");
    upload.words("-H Content-Type:application/octet-stream --data-binary hello").ok();
    let script = "tr a-z A-Z < in > out; python -m http.server 8000 > /dev/null 2>&1 & exit 3";
    assert_eq!(server.sh(&parent, script)["exitCode"], 3);
    let read = || server.inside(&parent, ENVD_PORT, "GET", "/files?path=out");
    assert_eq!(read().ok(), "HELLO");
    eventually("the guest's server", || server.inside(&parent, 8000, "GET", "/out").run().code == 0);

    server.api("POST", &format!("{path}/pause"), json!({})).ok();
    read().fails(22, "502");
    server.api("POST", &format!("{path}/connect"), lifetime.clone()).ok();
    let forks = server.api("POST", &format!("{path}/fork"), lifetime).json();
    server.api("DELETE", &path, json!({})).ok();
    read().fails(22, "502");
    let child = &forks[0]["sandbox"];
    assert_eq!(server.inside(child, 8000, "GET", "/out").ok(), "HELLO");

    let path = format!("/sandboxes/{}", text(&child["sandboxID"]));
    server.api("POST", &format!("{path}/pause"), json!({})).ok();
    let connect = |body| server.api("POST", &format!("{path}/connect"), body);
    assert!(connect(json!({"memoryMB": 640})).fails(22, "400").text().contains("memory: false"));
    assert_eq!(connect(json!({"memoryMB": 640, "memory": false, "timeout": 3600})).json()["memoryMB"], 640);
    assert_eq!(server.inside(child, ENVD_PORT, "GET", "/files?path=out").ok(), "HELLO");
}

fn builds_logs_and_metrics_are_served() {
    let home = Home::fresh();
    home.configure("builds.running = 1\ne2b.public_ports = true");
    let (server, _serving) = Server::start(&home);
    let get = |path: &str| server.api("GET", path, json!({})).json();
    let builds = ["app:old", "app"].map(|name| {
        let build = server.api("POST", "/v3/templates", json!({"name": name})).json()["buildID"].clone();
        let start = format!("/v2/templates/app/builds/{}", text(&build));
        server.api("POST", &start, json!({"fromTemplate": "base"})).ok();
        build
    });
    eventually("both builds", || get("/templates/app/builds?statuses=ready")[1]["buildID"] == builds[0]);
    assert_eq!(get("/v2/templates/app")["defaultBuild"]["buildID"], builds[1]);

    let sandbox = server.api("POST", "/sandboxes", json!({"templateID": "app", "timeout": 3600})).json();
    assert_eq!(sandbox["network"]["allowPublicTraffic"], true);
    let id = text(&sandbox["sandboxID"]);
    server.sh(&sandbox, "exit 3");
    let latest = get(&format!("/sandboxes/metrics?sandbox_ids={id}"));
    assert!(latest["sandboxes"][id]["memUsed"].as_u64().unwrap() > 0, "{latest}");
    server.api("DELETE", &format!("/sandboxes/{id}"), json!({})).ok();
    let logs = get(&format!("/v2/sandboxes/{id}/logs"));
    assert!(logs["logs"][0]["message"] == "removed" && logs.to_string().contains("code 3"), "{logs}");
}
