//! Tracks the guest's outbound TCP connections, so that they can be reset when the host loses its side.
//!
//! Tracking reads the packets, and so also finds the connections of other network namespaces.

use std::collections::BTreeMap;
use std::net::SocketAddrV4;

use airlock_protocol::net::{Segment, StackId};
use smoltcp::wire::TcpControl;

/// The gateway allows far fewer, so only connections whose close was missed can fill the table.
const MAX_CONNECTIONS: usize = 8192;

#[derive(Default)]
pub struct Connections {
    stack: StackId,
    /// The key is the guest's address, then the remote one.
    open: BTreeMap<(SocketAddrV4, SocketAddrV4), Connection>,
}

struct Connection {
    /// A reset's sequence number must be this segment's ack. If the guest has received more since, it still
    /// owes an acknowledgement, and the new stack answers that with a reset.
    last_sent: Segment,
    sent_fin: bool,
    received_fin: bool,
}

impl Connections {
    /// If `stack` is a new one, returns a reset packet for every open connection.
    pub fn switch_stack(&mut self, stack: StackId) -> Vec<Vec<u8>> {
        if std::mem::replace(&mut self.stack, stack) == stack {
            return Vec::new();
        }
        std::mem::take(&mut self.open).values().map(|old| old.last_sent.refusal().to_packet(&[])).collect()
    }

    pub fn track_sent(&mut self, packet: &[u8]) {
        let Some(segment) = Segment::parse(packet) else { return };
        let key = (segment.from, segment.to);
        if self.open.len() >= MAX_CONNECTIONS && !self.open.contains_key(&key) {
            self.open.pop_first();
        }
        let fresh = || Connection { last_sent: segment, sent_fin: false, received_fin: false };
        let connection = self.open.entry(key).or_insert_with(fresh);
        if segment.control == TcpControl::Syn {
            *connection = fresh();
        }
        connection.last_sent = segment;
        connection.sent_fin |= segment.control == TcpControl::Fin;
        // With both ends closed, nothing can be waiting on it.
        if segment.control == TcpControl::Rst || connection.sent_fin && connection.received_fin {
            self.open.remove(&key);
        }
    }

    pub fn track_received(&mut self, packet: &[u8]) {
        let Some(segment) = Segment::parse(packet) else { return };
        let key = (segment.to, segment.from);
        match (segment.control, self.open.get_mut(&key)) {
            (TcpControl::Rst, _) => drop(self.open.remove(&key)),
            (TcpControl::Fin, Some(connection)) => connection.received_fin = true,
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use smoltcp::wire::TcpSeqNumber;

    use super::*;

    fn sent(port: u16, control: TcpControl, ack: i32) -> Segment {
        let from = SocketAddrV4::new([198, 18, 0, 2].into(), port);
        let to = "198.18.1.0:443".parse().unwrap();
        Segment { from, to, control, sequence: TcpSeqNumber(1), ack: Some(TcpSeqNumber(ack)) }
    }

    #[test]
    fn only_a_new_stack_resets_and_only_what_is_open() {
        let mut connections = Connections::default();
        connections.switch_stack([1; 8]);
        for (port, ack) in [(1, 10), (2, 20), (3, 30), (1, 11)] {
            connections.track_sent(&sent(port, TcpControl::None, ack).to_packet(&[]));
        }
        connections.track_received(&sent(2, TcpControl::None, 0).refusal().to_packet(&[]));
        let fin = Segment { control: TcpControl::Fin, ..sent(3, TcpControl::None, 0).refusal() };
        connections.track_received(&fin.to_packet(&[]));
        connections.track_sent(&sent(3, TcpControl::Fin, 31).to_packet(&[]));

        assert!(connections.switch_stack([1; 8]).is_empty());
        let resets: Vec<_> =
            connections.switch_stack([2; 8]).iter().map(|p| Segment::parse(p).unwrap()).collect();
        let [reset] = resets[..] else { panic!("{resets:?}") };
        assert_eq!((reset.to.port(), reset.control, reset.sequence.0), (1, TcpControl::Rst, 11));
    }
}
