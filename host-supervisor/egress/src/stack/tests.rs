//! Feeds the real stack, policy and dialler what a hostile guest might.

use std::net::{Ipv4Addr, SocketAddrV4, TcpListener, UdpSocket};

use airlock_common::home::Home;
use airlock_protocol::net::{self, GATEWAY};
use bytes::BytesMut;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{RngSeed, TestRunner};
use smoltcp::wire::{TcpPacket, TcpSeqNumber};

use super::*;
use crate::{Egress, Gateway, Rules};

/// These are the first two synthetic IPs.
const OPEN: Ipv4Addr = Ipv4Addr::new(198, 18, 1, 0);
const BLOCKED: Ipv4Addr = Ipv4Addr::new(198, 18, 1, 1);

fn segment(
    port: u16,
    to: SocketAddrV4,
    control: TcpControl,
    sequence: i32,
    ack: Option<TcpSeqNumber>,
) -> Segment {
    Segment { from: SocketAddrV4::new(GUEST, port), to, control, sequence: TcpSeqNumber(sequence), ack }
}

async fn sent_to_guest(stack: &Stack, port: u16) -> Segment {
    loop {
        let mut buffer = BytesMut::new();
        stack.outbox.take(&mut buffer).await;
        let mut segments =
            std::iter::from_fn(|| net::take_packet(&mut buffer)).filter_map(|packet| Segment::parse(&packet));
        if let Some(segment) = segments.find(|segment| segment.to.port() == port) {
            return segment;
        }
    }
}

#[tokio::test]
async fn an_owners_sandboxes_share_its_quota_of_memory() {
    let quota = 3 * connection::CONNECTION_BYTES;
    let (folder, gateway) = crate::tests::gateway(&format!("quota.default.memory = {quota}"));
    let [first, second, strangers] = ["a", "a", "b"].map(|owner| {
        let egress = Egress::new(&gateway, owner, Rules::default(), folder.path().into());
        Stack::new(Session::new(egress, folder.path().join("names")))
    });
    let connects = async |stack: &Stack, port| {
        let resolver = SocketAddrV4::new(GATEWAY, dns::PORT);
        stack.receive(&segment(port, resolver, TcpControl::Syn, 0, None).to_packet(&[]));
        sent_to_guest(stack, port).await.control == TcpControl::Syn
    };
    assert!(connects(&first, 1).await && connects(&first, 2).await && connects(&second, 1).await);
    assert!(!connects(&second, 2).await && connects(&strangers, 1).await);
    let refusal = second.session.egress.audit.forbidden();
    assert!(refusal.contains("the gateway's memory"), "{refusal}");
    first.end().await;
    assert!(connects(&second, 3).await && connects(&second, 4).await && !connects(&second, 5).await);
}

#[test]
fn no_packets_get_past_the_policy_or_break_the_stack() {
    let [open, blocked] = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let [open_port, blocked_port] = [&open, &blocked].map(|server| server.local_addr().unwrap().port());
    std::thread::spawn(move || {
        for stream in open.incoming().flatten() {
            std::thread::spawn(move || std::io::copy(&mut &stream, &mut &stream));
        }
    });
    let resolver = UdpSocket::bind("127.0.0.1:0").unwrap();
    let folder = tempfile::tempdir().unwrap();
    let home = Home::at(folder.path()).unwrap();
    let config = format!(
        "[egress]\ndns = ['{}']\nprivate = ['127.0.0.1']\nhosts = {{ 'open.test' = '127.0.0.1', 'blocked.test' = '127.0.0.1' }}",
        resolver.local_addr().unwrap()
    );
    std::fs::write(folder.path().join("config.toml"), config).unwrap();
    std::fs::write(folder.path().join("names"), "0 open.test\n1 blocked.test\n").unwrap();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let _inside = runtime.enter();
    let gateway = Gateway::open(&home, Default::default()).unwrap();
    let rules = Rules { allow: vec![format!("open.test:{open_port}")], ..Rules::default() };
    let egress = Egress::new(&gateway, "", rules, folder.path().into());

    let bytes = || prop::collection::vec(any::<u8>(), 0..80);
    let controls = vec![TcpControl::None, TcpControl::Psh, TcpControl::Syn, TcpControl::Fin, TcpControl::Rst];
    let near = || prop_oneof![4 => 0..3, 1 => any::<i32>()];
    let place = prop_oneof![
        Just((OPEN, open_port)),
        (
            select(vec![OPEN, BLOCKED, GATEWAY, Ipv4Addr::LOCALHOST]),
            select(vec![0, 53, open_port, blocked_port])
        ),
    ];
    let damage = prop::collection::vec((any::<Index>(), any::<u8>()), 0..3);
    let step = (0..6, place, select(controls), near(), prop::option::of(near()), bytes(), damage);
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(5),
        cases: 300,
        failure_persistence: None,
        ..Default::default()
    };
    let outcome = TestRunner::new(config).run(&prop::collection::vec(step, 1..60), |steps| {
        let stack = Stack::new(Session::new(egress.clone(), folder.path().join("names")));
        let allowed = SocketAddrV4::new(OPEN, open_port);
        runtime.block_on(async {
            // One connection is really open, so that the damage reaches TCP's later states.
            stack.receive(&segment(1, allowed, TcpControl::Syn, 0, None).to_packet(&[]));
            let theirs = sent_to_guest(&stack, 1).await.sequence;
            for (kind, (address, port), control, sequence, ack, payload, damage) in steps {
                let to = SocketAddrV4::new(address, port);
                let ack = ack.map(|ack| TcpSeqNumber(theirs.0.wrapping_add(ack)));
                let mut packet = match kind {
                    0 => payload,
                    1 => net::packet((GUEST, address), IpProtocol::Udp, payload.len() + 8, |out| {
                        out.copy_from_slice(
                            &[&[0, 9, 0, 53, 0, payload.len() as u8 + 8, 0, 0], &payload[..]].concat(),
                        )
                    }),
                    2 => net::packet((GUEST, address), (port as u8).into(), payload.len(), |out| {
                        out.copy_from_slice(&payload)
                    }),
                    _ => segment(1, to, control, sequence, ack).to_packet(&payload),
                };
                if kind == 5 {
                    // From the sequence number on: it stays addressed to this test's own servers.
                    damage.iter().for_each(|(at, byte)| *at.get_mut(&mut packet[24..]) = *byte);
                    TcpPacket::new_unchecked(&mut packet[20..]).set_window_len(1000);
                }
                stack.receive(&packet);
                tokio::task::yield_now().await;
            }
            for (port, to, answer) in
                [(2, allowed, TcpControl::Syn), (3, SocketAddrV4::new(BLOCKED, open_port), TcpControl::Rst)]
            {
                stack.receive(&segment(port, to, TcpControl::Syn, 0, None).to_packet(&[]));
                assert_eq!(sent_to_guest(&stack, port).await.control, answer);
            }
            let mut tasks = std::mem::take(&mut *lock(&stack.tasks));
            tasks.abort_all();
            while let Some(ended) = tasks.join_next().await {
                assert!(!ended.is_err_and(|error| error.is_panic()));
            }
        });
        Ok(())
    });
    outcome.unwrap();
    blocked.set_nonblocking(true).unwrap();
    resolver.set_nonblocking(true).unwrap();
    assert!(blocked.accept().is_err() && resolver.recv(&mut [0; 512]).is_err());
}
