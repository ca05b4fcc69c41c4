//! Suggests the narrowest rules that would allow everything in an audit log.

use std::collections::{BTreeMap, BTreeSet};

use crate::audit::Entry;
use crate::rules::Rules;

pub fn suggest(log: &[Entry]) -> Rules {
    let mut ports: BTreeMap<&str, BTreeSet<u32>> = BTreeMap::new();
    let mut request_rules = BTreeSet::new();
    for entry in log.iter().filter(|entry| !entry.needs.is_empty()) {
        if entry.needs == format!("{}:{}", entry.host, entry.port) {
            ports.entry(&entry.host).or_default().insert(entry.port);
        } else if entry.kind != "lookup" {
            request_rules.insert((entry.host.as_str(), entry.port, entry.needs.as_str()));
        }
    }
    // A refused lookup names no port, so it counts only if the guest never got further.
    let reached: BTreeSet<&str> =
        log.iter().filter(|entry| entry.port != 0).map(|entry| entry.host.as_str()).collect();
    let only_looked_up =
        log.iter().filter(|entry| entry.kind == "lookup" && !reached.contains(entry.host.as_str()));
    let by_port = ports.iter().map(|(host, ports)| {
        format!("{host}:{}", ports.iter().map(u32::to_string).collect::<Vec<_>>().join(","))
    });
    let by_request = request_rules
        .iter()
        .filter(|(host, port, _)| !ports.get(host).is_some_and(|open| open.contains(port)));
    let allow: BTreeSet<String> = by_port
        .chain(by_request.map(|(.., rule)| (*rule).to_owned()))
        .chain(only_looked_up.map(|entry| entry.needs.clone()).filter(|rule| !rule.is_empty()))
        .collect();
    let secrets: BTreeSet<String> = log.iter().flat_map(|entry| entry.secrets.clone()).collect();
    Rules { allow: allow.into_iter().collect(), secrets: secrets.into_iter().collect(), ..Rules::default() }
}

#[test]
fn each_host_appears_once_with_the_ports_that_it_used() {
    let entry = |kind: &str, host: &str, port, needs: &str| Entry {
        kind: kind.into(),
        host: host.into(),
        port,
        needs: needs.into(),
        ..Entry::default()
    };
    let rules = suggest(&[
        entry("lookup", "a.test", 0, "a.test"),
        entry("lookup", "b.test", 0, "b.test"),
        entry("lookup", "denied.test", 0, ""),
        entry("connect", "a.test", 443, "a.test:443"),
        entry("connect", "a.test", 22, "a.test:22"),
        entry("connect", "a.test", 22, "a.test:22"),
        entry("request", "a.test", 443, "GET a.test:443/x"),
        entry("request", "c.test", 443, "GET c.test:443/x"),
        Entry { secrets: vec!["KEY".into()], ..entry("request", "d.test", 443, "") },
    ]);
    assert_eq!(rules.allow, ["GET c.test:443/x", "a.test:22,443", "b.test"]);
    assert_eq!(rules.secrets, ["KEY"]);
}
