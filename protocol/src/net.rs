//! Defines the net link's format. The host first sends a [`StackId`]; then both sides send IPv4 packets,
//! each with a length prefix.

use std::net::{Ipv4Addr, SocketAddrV4};

use bytes::{Buf, BufMut, BytesMut};
use smoltcp::phy::ChecksumCapabilities;
use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv4Repr, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber};

/// The net link uses this vsock port.
pub const PORT: u32 = 2;
/// A packet and its length fill one frame of a serial link.
pub const MTU: usize = crate::serial::MAX_PAYLOAD - 2;
/// Both addresses are in 198.18.0.0/15, which is reserved for benchmarks, so no real host has one.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
pub const GUEST: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);

/// Identifies the host's TCP stack. A new stack knows none of the guest's connections.
pub type StackId = [u8; 8];

/// Appends a packet of `len` bytes, which `fill` writes.
pub fn put_packet<T>(wire: &mut BytesMut, len: usize, fill: impl FnOnce(&mut [u8]) -> T) -> T {
    wire.put_u16(len as u16);
    let start = wire.len();
    wire.resize(start + len, 0);
    fill(&mut wire[start..])
}

/// Removes the first packet from `wire`, if it is complete.
pub fn take_packet(wire: &mut BytesMut) -> Option<BytesMut> {
    let len = usize::from(u16::from_be_bytes(*wire.first_chunk()?));
    (wire.len() >= 2 + len).then(|| {
        wire.advance(2);
        wire.split_to(len)
    })
}

/// Splits whole packets into runs that each fit one frame of a serial link, so that the agent need not join any.
pub fn runs(mut wire: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let mut end = 0;
        while let Some(len) = wire.get(end..)?.first_chunk() {
            let next = end + 2 + usize::from(u16::from_be_bytes(*len));
            if end > 0 && next > crate::serial::MAX_PAYLOAD {
                break;
            }
            end = next;
        }
        wire.split_off(..end).filter(|run| !run.is_empty())
    })
}

/// Builds an IPv4 packet, whose payload of `len` bytes `fill` writes.
pub fn packet(
    (src_addr, dst_addr): (Ipv4Addr, Ipv4Addr),
    next_header: IpProtocol,
    len: usize,
    fill: impl FnOnce(&mut [u8]),
) -> Vec<u8> {
    let header = Ipv4Repr { src_addr, dst_addr, next_header, payload_len: len, hop_limit: 64 };
    let mut packet = Ipv4Packet::new_unchecked(vec![0; header.buffer_len() + len]);
    header.emit(&mut packet, &ChecksumCapabilities::default());
    fill(packet.payload_mut());
    packet.into_inner()
}

/// A segment holds a TCP packet's header fields. Parsing doesn't verify checksums.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    pub from: SocketAddrV4,
    pub to: SocketAddrV4,
    pub control: TcpControl,
    pub sequence: TcpSeqNumber,
    pub ack: Option<TcpSeqNumber>,
}

impl Segment {
    pub fn parse(packet: &[u8]) -> Option<Self> {
        let ip = Ipv4Packet::new_checked(packet).ok()?;
        if ip.version() != 4 || ip.next_header() != IpProtocol::Tcp || ip.frag_offset() != 0 {
            return None;
        }
        let tcp = TcpPacket::new_checked(ip.payload()).ok()?;
        let flags =
            [(tcp.rst(), TcpControl::Rst), (tcp.syn(), TcpControl::Syn), (tcp.fin(), TcpControl::Fin)];
        Some(Self {
            from: SocketAddrV4::new(ip.src_addr(), tcp.src_port()),
            to: SocketAddrV4::new(ip.dst_addr(), tcp.dst_port()),
            control: flags.iter().find(|(set, _)| *set).map_or(TcpControl::None, |(_, control)| *control),
            sequence: tcp.seq_number(),
            ack: tcp.ack().then(|| tcp.ack_number()),
        })
    }

    /// Returns the reset that this segment's sender will accept.
    pub fn refusal(&self) -> Self {
        Self {
            from: self.to,
            to: self.from,
            control: TcpControl::Rst,
            sequence: self.ack.unwrap_or_default(),
            ack: self.ack.is_none().then(|| self.sequence + 1),
        }
    }

    pub fn to_packet(&self, payload: &[u8]) -> Vec<u8> {
        let tcp = TcpRepr {
            src_port: self.from.port(),
            dst_port: self.to.port(),
            control: self.control,
            seq_number: self.sequence,
            ack_number: self.ack,
            window_len: 0,
            window_scale: None,
            max_seg_size: None,
            sack_permitted: false,
            sack_ranges: [None; 3],
            timestamp: None,
            payload,
        };
        let from = *self.from.ip();
        let to = *self.to.ip();
        packet((from, to), IpProtocol::Tcp, tcp.buffer_len(), |out| {
            tcp.emit(&mut TcpPacket::new_unchecked(out), &from.into(), &to.into(), &Default::default())
        })
    }
}

#[test]
fn packets_come_off_only_whole() {
    let mut wire = BytesMut::new();
    put_packet(&mut wire, 3, |packet| packet.copy_from_slice(b"abc"));
    put_packet(&mut wire, 2, |packet| packet.copy_from_slice(b"de"));
    let last = wire.split_off(wire.len() - 1);
    assert_eq!(take_packet(&mut wire).unwrap(), &b"abc"[..]);
    assert_eq!(take_packet(&mut wire), None);
    wire.unsplit(last);
    assert_eq!(take_packet(&mut wire).unwrap(), &b"de"[..]);
}

#[test]
fn runs_end_between_packets() {
    let mut wire = BytesMut::new();
    [3, 4, MTU, 40_000, 40_000, 1].into_iter().for_each(|len| put_packet(&mut wire, len, |_| ()));
    assert_eq!(Vec::from_iter(runs(&wire).map(<[u8]>::len)), [11, MTU + 2, 40_002, 40_005]);
}
