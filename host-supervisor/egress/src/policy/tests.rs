use std::net::Ipv4Addr;
use std::sync::Arc;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::rule::{ALL_PORTS, Hosts, Ports, Rule, TLS_PORT, WEB_PORTS};
use super::*;

const PUBLIC: [&str; 3] = ["93.184.216.34", "::ffff:93.184.216.34", "2606:2800::1"];
const PRIVATE: [&str; 20] = [
    "127.0.0.1",
    "0.0.0.0",
    "10.1.2.3",
    "172.31.0.1",
    "192.168.0.1",
    "100.100.100.200",
    "169.254.169.254",
    "168.63.129.16",
    "198.18.0.2",
    "224.0.0.1",
    "255.255.255.255",
    "::",
    "::1",
    "fe80::1",
    "fd00:ec2::254",
    "::ffff:127.0.0.1",
    "::ffff:169.254.169.254",
    "64:ff9b::a00:1",
    "2002:7f00:1::",
    "::127.0.0.1",
];
const NAMES: [&str; 4] = ["a.test", "b.a.test", "ba.test", "other.example"];
const PORTS: [u16; 8] = [1, 22, 23, 80, 81, 443, 444, 501];

fn rules(texts: &[&str], default_ports: &[Ports]) -> Vec<Rule> {
    texts.iter().map(|text| Rule::parse(text, default_ports).unwrap()).collect()
}

fn policy(allow: &[&str], deny: &[&str]) -> Policy {
    Policy { allow: rules(allow, WEB_PORTS), deny: rules(deny, ALL_PORTS), ..Policy::default() }
}

fn to(host: &str, port: u16) -> Destination {
    Destination { target: host.parse().map_or_else(|_| Target::Name(host.into()), Target::Address), port }
}

fn at(address: &str) -> ResolvedAddress {
    ResolvedAddress { address: address.parse().unwrap(), is_own: false }
}

fn request(method: &str, path: &str, over_tls: bool) -> Request {
    Request { method: method.into(), path: path.into(), over_tls }
}

#[test]
fn a_wildcard_covers_whole_labels_below_it_on_the_web_ports() {
    let policy = policy(&["*.a.test"], &[]);
    let allowed = |host, port| policy.check_connection(&to(host, port), Some(at(PUBLIC[0]))).is_ok();
    assert!(allowed("b.a.test", 443) && allowed("c.b.a.test", 80));
    assert!(!allowed("a.test", 443) && !allowed("ba.test", 443) && !allowed("b.a.test", 22));
}

#[test]
fn a_denied_range_covers_what_a_name_resolves_to() {
    let policy = policy(&["a.test"], &["93.184.0.0/16"]);
    for address in [PUBLIC[0], PUBLIC[1], "64:ff9b::5db8:d822"] {
        let refusal = policy.check_connection(&to("a.test", 443), Some(at(address)));
        assert_eq!(refusal, Err(Refusal::DeniedBy("93.184.0.0/16".into())), "{address}");
    }
}

#[test]
fn the_operator_opens_a_private_address_only_for_rules_that_name_the_host() {
    let pins = [("a.test".into(), Pin { address: Ipv4Addr::LOCALHOST.into(), port: Some(443) })].into();
    let limits =
        Arc::new(Limits { pins, private: rules(&["10.0.0.0/8:22"], ALL_PORTS), ..Limits::default() });
    let allowed = |rule, host, port, address| {
        let policy = Policy { limits: limits.clone(), ..policy(&[rule], &[]) };
        policy.check_connection(&to(host, port), Some(at(address))).is_ok()
    };
    assert!(
        allowed("a.test", "a.test", 443, "127.0.0.1") && allowed("10.1.2.3:22", "10.1.2.3", 22, "10.1.2.3")
    );
    assert!(!allowed("*:*", "a.test", 443, "127.0.0.1") && !allowed("*:*", "10.1.2.3", 22, "10.1.2.3"));
    assert!(
        !allowed("a.test", "a.test", 80, "127.0.0.1") && !allowed("10.1.2.3:*", "10.1.2.3", 23, "10.1.2.3")
    );
    assert!(
        !allowed("127.0.0.1", "127.0.0.1", 443, "127.0.0.1")
            && !allowed("b.test", "b.test", 443, "127.0.0.1")
    );
}

#[test]
fn only_what_an_allow_rule_would_open_is_asked_about() {
    let pins = [("pin.test".into(), Pin { address: Ipv4Addr::LOCALHOST.into(), port: Some(8443) })].into();
    let limits = Arc::new(Limits { pins, private: rules(&["10.0.0.0/8"], ALL_PORTS), ..Limits::default() });
    let policy = Policy { ask: true, limits, ..policy(&["allowed.test"], &["denied.test", "a.test:1-22"]) };
    let asks = |host, port| policy.asks_about(&to(host, port), None);
    assert!(asks("a.test", 443) && asks("allowed.test", 22) && asks("pin.test", 8443));
    assert!(
        !asks("a.test", 22)
            && !asks("allowed.test", 443)
            && !asks("denied.test", 443)
            && !asks("pin.test", 443)
    );
    assert!(policy.may_ask_about("a.test") && !policy.may_ask_about("denied.test"));
    let asks_at = |address: &&str| policy.asks_about(&to(address, 443), Some(at(address)));
    assert!(PUBLIC.iter().all(asks_at) && !PRIVATE.iter().any(asks_at));
    assert_eq!(
        policy.check_connection(&to("pin.test", 443), Some(at("127.0.0.1"))),
        Err(Refusal::PinnedPort(8443))
    );
}

#[test]
fn the_hosts_own_public_address_is_blocked() {
    let own = ResolvedAddress { is_own: true, ..at(PUBLIC[0]) };
    let refusal = policy(&["a.test"], &[]).check_connection(&to("a.test", 443), Some(own));
    assert_eq!(refusal, Err(Refusal::NotPublic(own.address)));
}

#[test]
fn a_secret_goes_only_within_its_scope() {
    let grants =
        vec![Grant { secret: "KEY".into(), allows: true, hosts: rules(&["GET,TRACE a.test/v1"], TLS_PORT) }];
    let sent = |allow: &[&str], request: Request| {
        let policy = Policy { grants: grants.clone(), ..policy(allow, &[]) };
        policy
            .check_request(&to("a.test", 443), at(PUBLIC[0]), &request)
            .map(|approval| approval.secrets.len())
    };
    assert_eq!(sent(&[], request("GET", "/v1/x", true)), Ok(1));
    assert_eq!(sent(&[], request("GET", "/v1/x", false)), Err(Refusal::NeedsTls("KEY".into())));
    assert_eq!(sent(&["a.test"], request("GET", "/v1/../x", true)), Err(Refusal::AmbiguousPath));
    for outside in [request("POST", "/v1", true), request("GET", "/v10", true), request("TRACE", "/v1", true)]
    {
        assert_eq!((sent(&[], outside.clone()), sent(&["a.test"], outside)), (Err(Refusal::NoRule), Ok(0)));
    }
}

#[test]
fn a_header_rule_allows_nothing_by_itself() {
    let grants = vec![Grant { secret: "KEY".into(), allows: false, hosts: rules(&["a.test"], TLS_PORT) }];
    let blocked = Policy { grants: grants.clone(), ..Policy::default() };
    let open = Policy { grants, ..policy(&["*"], &[]) };
    assert!(
        blocked.check_lookup("a.test").is_err()
            && blocked.check_connection(&to("a.test", 443), None).is_err()
    );
    assert_eq!(
        open.check_request(&to("a.test", 443), at(PUBLIC[0]), &request("GET", "/", true)).unwrap().secrets,
        [0]
    );
}

fn any_rule() -> impl Strategy<Value = Rule> {
    let hosts =
        vec!["*", "a.test", "*.a.test", "*.test", "0.0.0.0/0", "[::/0]", "93.184.0.0/16", "127.0.0.1"];
    let parts = (
        select(vec!["", "", "GET "]),
        select(hosts),
        select(vec![":80,443", ":22", ":*", ":23-500"]),
        select(vec!["", "", "/v1"]),
    );
    parts.prop_map(|(method, host, ports, path)| {
        Rule::parse(&[method, host, ports, path].concat(), &[]).unwrap()
    })
}

fn any_policy() -> impl Strategy<Value = Policy> {
    let list = |max| prop::collection::vec(any_rule(), 0..max);
    (list(4), list(2), list(2)).prop_map(|(allow, deny, mut hosts)| {
        hosts.retain(|rule| rule.hosts != Hosts::Any);
        Policy {
            allow,
            deny,
            grants: vec![Grant { secret: "KEY".into(), allows: true, hosts }],
            ..Policy::default()
        }
    })
}

/// By name or by address.
fn any_connection(
    addresses: &[&'static str],
) -> impl Strategy<Value = (Destination, ResolvedAddress)> + use<> {
    (prop::option::of(select(&NAMES[..])), select(addresses.to_vec()), select(&PORTS[..]))
        .prop_map(|(name, address, port)| (to(name.unwrap_or(address), port), at(address)))
}

fn any_request() -> impl Strategy<Value = Request> {
    (select(vec!["GET", "get", "POST"]), select(vec!["/", "/v1/a", "/V1", "/v1/../a"]), any::<bool>())
        .prop_map(|(method, path, over_tls)| request(method, path, over_tls))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), cases: 4000, ..Default::default() })]

    #[test]
    fn nothing_is_allowed_by_default(deny in any_rule(), (to, resolved) in any_connection(&PUBLIC)) {
        let policy = Policy { deny: vec![deny], ..Policy::default() };
        prop_assert!(policy.check_connection(&to, Some(resolved)).is_err() && policy.check_lookup(&to.target.to_string()).is_err());
    }

    #[test]
    fn no_sandbox_rule_opens_a_private_address(policy in any_policy(), (to, resolved) in any_connection(&PRIVATE)) {
        prop_assert!(policy.check_connection(&to, Some(resolved)).is_err());
    }

    #[test]
    fn the_operators_denial_always_holds(
        policy in any_policy(), denial in any_rule(), (to, resolved) in any_connection(&PUBLIC), request in any_request(),
    ) {
        let denied = denial.covers(&to) && denial.may_match(&request.method, &request.path);
        let before = policy.check_request(&to, resolved, &request).is_ok();
        let policy = Policy { limits: Arc::new(Limits { deny: vec![denial], ..Limits::default() }), ..policy };
        prop_assert!(policy.check_request(&to, resolved, &request).is_err() || before && !denied);
    }

    #[test]
    fn a_name_resolves_just_when_a_port_of_it_is_open(policy in any_policy(), name in select(&NAMES[..])) {
        let has_open_port = PORTS.iter().any(|&port| policy.check_connection(&to(name, port), None).is_ok());
        prop_assert_eq!(policy.check_lookup(name).is_ok(), has_open_port);
    }

    #[test]
    fn what_passes_uninspected_needs_no_secret_and_breaks_no_rule(
        policy in any_policy(), (to, resolved) in any_connection(&PUBLIC), request in any_request(),
    ) {
        if policy.check_connection(&to, Some(resolved)).is_ok_and(|approval| !approval.inspect) {
            let secrets = policy.check_request(&to, resolved, &request).map(|approval| approval.secrets.len());
            prop_assert!(matches!(secrets, Ok(0) | Err(Refusal::AmbiguousPath)));
        }
    }

    #[test]
    fn a_secret_needs_tls_and_its_own_host(
        policy in any_policy(), (to, resolved) in any_connection(&PUBLIC), request in any_request(),
    ) {
        if policy.check_request(&to, resolved, &request).is_ok_and(|approval| !approval.secrets.is_empty()) {
            prop_assert!(request.over_tls && policy.grants[0].hosts.iter().any(|rule| rule.covers(&to)));
        }
    }

    #[test]
    fn no_text_makes_the_parser_panic(text in r"[a1*.:/\[\], %é-]{0,12}|1\.2\.3\.4[/:1a]{0,5}") {
        if let Ok(rule) = Rule::parse(&text, WEB_PORTS) {
            prop_assert!(!rule.ports.is_empty());
        }
    }
}
