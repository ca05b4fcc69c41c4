//! `--ask`, and `egress add`.

use airlock_tests::eventually;
use airlock_tests::network::{Log, Network};
use serde_json::json;

use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![test!(a_connection_waits_for_its_answer_and_nothing_is_looked_up_first).short()]
}

fn a_connection_waits_for_its_answer_and_nothing_is_looked_up_first() {
    let net = Network::start();
    net.configure("private = ['127.0.0.1:$PLAIN']\n[egress.hosts]\n'pin.test' = '127.0.0.1:$TLS'");
    let sandbox = net.sandbox("--ask --deny denied.test --allow pin.test:$TLS");
    let egress = |words: &str, rule: &str| sandbox.airlock(&format!("egress {words}")).words(&net.fill(rule));
    let get = |host: &str| sandbox.exec("", &format!("$CURL http://{host}/"));
    let pending = || net.home.airlock("egress pending --json").json();

    get("denied.test:$PLAIN").fails(6, "Could not resolve");
    get("pin.test:$OLD").fails(7, "");
    let pinned = Log(&sandbox).find(json!({"host": "pin.test", "kind": "connect", "verdict": "denied"}));
    assert!(pinned["reason"].as_str().unwrap().contains(&net.fill("pinned only for port $TLS")), "{pinned}");
    egress("approve", "api.test").fails(125, "nothing waits");

    let [approved, rejected] = ["api.test:$PLAIN", "other.test:$PLAIN"].map(|host| get(host).start());
    eventually("two questions", || pending().as_array().unwrap().len() == 2);
    assert_eq!(pending()[0]["sandbox"], sandbox.id.as_str());
    assert!(egress("pending", "").ok().contains(&net.fill("other.test:$PLAIN")));
    assert_eq!(net.resolver.asked(), [""; 0]);
    egress("approve", "api.test").fails(125, "covers nothing that waits");

    egress("reject", "other.test").ok();
    rejected.finish().fails(7, "");
    egress("approve", "api.test:$PLAIN").ok();
    assert_eq!(pending(), json!([]));
    assert_eq!(approved.finish().ok(), "hello");
    get("other.test:$PLAIN").fails(7, "");
    assert_eq!(Log(&sandbox).all(&json!({"verdict": "pending"})).len(), 2);
    assert_eq!(net.resolver.asked(), ["api.test"]);

    egress("add", "third.test a..b").fails(125, "is not a rule");
    egress("add", "other.test:$PLAIN api.test:$PLAIN").ok();
    assert_eq!(get("other.test:$PLAIN").ok(), "hello");
    let allowed = ["pin.test:$TLS", "api.test:$PLAIN", "other.test:$PLAIN"].map(|rule| net.fill(rule));
    assert_eq!(sandbox.inspect()["allow"], json!(allowed));

    // A rule for checkpoints allows nothing, and `--clear` has ended the asking.
    net.set(&sandbox, "--clear --checkpoint-on api.test:$PLAIN");
    get("api.test:$PLAIN").fails(6, "Could not resolve");
}
