//! Addresses that aren't ours, and a guest that attacks its link. The supervisor runs in a namespace
//! whose only neighbour is another, which plays every other host.

use airlock_tests::network::{Log, Namespace, Network, Port, Probe};
use airlock_tests::{Home, status_field};
use serde_json::json;

use crate::{Test, test};

const HOST: &str = "11.0.0.2";
const ALSO_HOST: &str = "11.0.0.3";
const PUBLIC: &str = "11.1.2.3";
const NOT_PUBLIC: [&str; 7] =
    ["10.1.2.3", "172.16.0.1", "192.168.1.1", "100.64.0.1", "169.254.169.254", HOST, ALSO_HOST];

pub fn tests() -> Vec<Test> {
    vec![
        test!(only_the_operator_opens_addresses_that_are_not_public).needs_root(),
        test!(a_guest_that_takes_over_its_link_gets_nothing_out).needs_root(),
    ]
}

/// `test` gets a listener that stands for `$RAW` on every other host. `net.raw` is that port on this one.
fn in_a_sealed_world(test: impl FnOnce(&Network, &Port) + Send) {
    let home = Home::fresh();
    let host = Namespace::sealed();
    let world = Namespace::sealed();
    host.route_to(&world, HOST, "11.0.0.1");
    host.ip(&format!("address add {ALSO_HOST}/24 dev out"));
    host.enter(|| {
        // As on hosts with a floating address. A bind then succeeds for any address, ours or not.
        std::fs::write("/proc/sys/net/ipv4/ip_nonlocal_bind", "1").unwrap();
        let mut net = Network::around(home);
        net.raw = Port::on("[::]:7000");
        test(&net, &world.enter(|| Port::on("0.0.0.0:7000")));
    });
}

fn only_the_operator_opens_addresses_that_are_not_public() {
    in_a_sealed_world(|net, world| {
        net.configure("");
        let sandbox = net.sandbox("--allow *:* --allow *.test:* --allow 0.0.0.0/0:*");
        let probe = Probe::start(&sandbox);
        let reaches = |host: &str, address: &str| {
            probe.expect(&[(&format!("reach('{host}', RAW)"), "open")]);
            assert_eq!(world.accept().local_addr().unwrap().ip().to_string(), address);
        };
        let misses = |host: &str| {
            let outcome = probe.ask(&format!("reach('{host}', RAW)"));
            assert!(outcome == "refused" || outcome == "unknown", "{host}: {outcome}");
            world.assert_no_connection();
            net.raw.assert_no_connection();
        };
        net.resolver.point("public.example", PUBLIC);
        reaches(PUBLIC, PUBLIC);
        reaches("public.example", PUBLIC);
        NOT_PUBLIC.into_iter().for_each(misses);
        let by_name_only = ["127.0.0.1", "0.0.0.0", "::1", "::ffff:127.0.0.1", "::ffff:169.254.169.254"];
        for (index, address) in NOT_PUBLIC.iter().chain(&by_name_only).enumerate() {
            net.resolver.point(&format!("n{index}.test"), address);
            misses(&format!("n{index}.test"));
            Log(&sandbox).find(json!({"host": format!("n{index}.test"), "verdict": "denied"}));
        }

        // A name that turns private after the guest has looked it up.
        net.resolver.point("turncoat.test", PUBLIC);
        let address = probe.ask("lookup('turncoat.test')");
        net.resolver.point("turncoat.test", "169.254.169.254");
        if probe.ask(&format!("reach('{address}', RAW)")) == "open" {
            assert_eq!(world.accept().local_addr().unwrap().ip().to_string(), PUBLIC);
        }
        world.assert_no_connection();

        net.configure("private = ['10.0.0.0/8:$RAW', '192.168.0.0/16:80']");
        reaches("10.1.2.3", "10.1.2.3");
        reaches("n0.test", "10.1.2.3");
        misses("192.168.1.1");
        net.set(&sandbox, "--allow *:*");
        ["10.1.2.3", "n0.test"].into_iter().for_each(misses);
        net.set(&sandbox, "--deny 11.1.0.0/16");
        [PUBLIC, "public.example"].into_iter().for_each(misses);
        net.set(&sandbox, "--clear --allow 11.1.0.0/16:$RAW");
        reaches(PUBLIC, PUBLIC);
        ["11.2.0.1", "public.example"].into_iter().for_each(misses);

        // Every guest has the same address, so a neighbour can only be sought through the host.
        let neighbour = net.sandbox("");
        let mut forward = neighbour.airlock("forward").arg("0.0.0.0:7001:7001").start();
        forward.line();
        net.set(&sandbox, "--allow *:* --allow 0.0.0.0/0:*");
        for address in [HOST, "198.18.0.1", "198.18.0.3"] {
            probe.expect(&[(&format!("reach('{address}', 7001)"), "refused")]);
        }
    });
}

fn a_guest_that_takes_over_its_link_gets_nothing_out() {
    in_a_sealed_world(|net, world| {
        net.resolver.point("allowed.test", PUBLIC);
        let hostile = net.sandbox("--allow allowed.test:$RAW");
        let neighbour = net.sandbox("--allow api.test:$PLAIN");
        let supervisor = net.home.supervisor_pid();
        let resident_kib = || -> u64 {
            status_field(supervisor, "RssAnon").unwrap().trim_end_matches(" kB").parse().unwrap()
        };
        let before = resident_kib();

        let mut attack = hostile.python("-i", include_str!("hostile.py")).start();
        assert_eq!(attack.line(), "taken", "{}", attack.finish().stderr);
        // Its first forged packet is one that the policy allows, which shows that forged packets are heard.
        assert_eq!(world.accept().local_addr().unwrap().ip().to_string(), PUBLIC);
        for seed in 1..=4 {
            attack.send(format!("{seed}\n"));
            assert_eq!(neighbour.sh("curl -sS http://api.test:$PLAIN/"), "hello");
            assert_eq!(attack.line(), "sent", "seed {seed}");
        }
        attack.finish().ok();

        Log(&hostile).find(json!({"kind": "connect", "host": "169.254.169.254", "verdict": "denied"}));
        world.assert_no_connection();
        net.raw.assert_no_connection();
        assert_eq!(net.resolver.asked(), ["allowed.test", "api.test"]);
        assert_eq!(net.home.supervisor_pid(), supervisor);
        assert!(resident_kib() < before + (128 << 10));
        assert_eq!(neighbour.sh("curl -sS http://api.test:$PLAIN/"), "hello");
        let log = std::fs::read_to_string(net.home.path().join("supervisor.log")).unwrap();
        assert!(!log.contains("panicked"), "{log}");
    });
}
