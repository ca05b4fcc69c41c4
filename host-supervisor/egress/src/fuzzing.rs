//! The entry point of `fuzz/egress.rs`.

use std::sync::{Arc, LazyLock};
use std::time::SystemTime;

use airlock_common::{text, units};
use aws_credential_types::Credentials;
use smoltcp::wire::Ipv4Packet;
use tokio::runtime::{Builder, Runtime};

use crate::inspect::scrub::{Patterns, Scrubber};
use crate::inspect::{sigv4, stray_placeholder};
use crate::policy::rule::{Rule, WEB_PORTS, host_name};
use crate::secrets::Revealed;
use crate::secrets::place::{Place, parameters};
use crate::stack::datagram;

/// The first byte picks a parser for the rest.
pub fn parse(data: &[u8]) {
    static RUNTIME: LazyLock<Runtime> =
        LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());
    let Some((kind, mut data)) = data.split_first() else { return };
    let text = String::from_utf8_lossy(data);
    match kind % 6 {
        0 => drop(RUNTIME.block_on(crate::sniff::sniff(&mut data))),
        1 => {
            let (rule, path) = text.split_once('\n').unwrap_or_default();
            if let Ok(rule) = Rule::parse(rule, WEB_PORTS) {
                assert!(rule.may_match("GET", path) || !rule.surely_matches("GET", path));
            }
        }
        2 => {
            let _ = (units::parse_size(&text), units::parse_time(&text));
            assert!(host_name(&text).is_none_or(|name| text::escape(name.as_bytes()) == name));
            assert!(!text::line(data).contains(char::is_control));
        }
        3 => drop(
            Ipv4Packet::new_checked(data).map(|ip| (datagram::Datagram::parse(&ip), datagram::refusal(&ip))),
        ),
        4 => scrub(data),
        _ => credentials(&text),
    }
}

/// The text is a request's target, and then its Authorization header.
fn credentials(text: &str) {
    let (target, authorization) = text.split_once('\n').unwrap_or_default();
    let request = hyper::Request::get(target).header("host", "a.test").header("authorization", authorization);
    let Ok((mut head, ())) = request.body(()).map(hyper::Request::into_parts) else { return };
    let _ = stray_placeholder::find(&head, "airlock-secret-KEY");
    if let Some(claim) = sigv4::Claim::of(&head) {
        let keys = Credentials::new("id", "key", None, None, "fuzz");
        let _ = claim.sign(&mut head, &keys, "UNSIGNED-PAYLOAD".into(), SystemTime::UNIX_EPOCH);
    }
    if (Place::Query { name: "key".into() }).fill(&mut head, "value").is_some() {
        assert_eq!(
            parameters(&head).filter(|(name, _)| *name == "key").collect::<Vec<_>>(),
            [("key", "value")]
        );
    }
}

fn scrub(data: &[u8]) {
    static PATTERNS: LazyLock<Arc<Patterns>> = LazyLock::new(|| {
        let value = String::from("ab/ab+ab\"c");
        let secret = Revealed { name: "KEY".into(), value, is_scrubbed: true, ..Revealed::default() };
        Patterns::of([&secret].into_iter()).unwrap().into()
    });
    let mut scrubber = Scrubber::new(PATTERNS.clone());
    let mut clean: Vec<u8> = data.chunks(data.len() % 13 + 1).flat_map(|part| scrubber.push(part)).collect();
    clean.extend(scrubber.finish());
    assert_eq!(clean, PATTERNS.replace(data));
}
