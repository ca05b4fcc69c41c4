//! The entry point of `fuzz/egress.rs`.

use std::sync::{Arc, LazyLock};

use airlock_common::{text, units};
use smoltcp::wire::Ipv4Packet;
use tokio::runtime::{Builder, Runtime};

use crate::inspect::scrub::{Patterns, Scrubber};
use crate::policy::rule::{Rule, WEB_PORTS, host_name};
use crate::secrets::Revealed;
use crate::stack::datagram;

/// The first byte picks a parser for the rest.
pub fn parse(data: &[u8]) {
    static RUNTIME: LazyLock<Runtime> =
        LazyLock::new(|| Builder::new_current_thread().enable_time().build().unwrap());
    let Some((kind, mut data)) = data.split_first() else { return };
    let text = String::from_utf8_lossy(data);
    match kind % 5 {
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
        _ => scrub(data),
    }
}

fn scrub(data: &[u8]) {
    static PATTERNS: LazyLock<Arc<Patterns>> = LazyLock::new(|| {
        let value = String::from("ab/ab+ab\"c");
        let header = (hyper::header::AUTHORIZATION, 0.into());
        let secret = Revealed { name: "KEY".into(), token: value.clone(), value, header, is_scrubbed: true };
        Patterns::of([&secret].into_iter()).unwrap().into()
    });
    let mut scrubber = Scrubber::new(PATTERNS.clone());
    let mut clean: Vec<u8> = data.chunks(data.len() % 13 + 1).flat_map(|part| scrubber.push(part)).collect();
    clean.extend(scrubber.finish());
    assert_eq!(clean, PATTERNS.replace(data));
}
