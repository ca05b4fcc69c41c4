//! Handles packets that are not TCP. DNS is answered, and the rest is refused so that it fails at once.

use std::net::SocketAddrV4;

use airlock_protocol::net::{self, GATEWAY, GUEST};
use smoltcp::wire::{
    Icmpv4DstUnreachable, Icmpv4Message, Icmpv4Packet, IpProtocol, Ipv4Packet, UDP_HEADER_LEN, UdpPacket,
    UdpRepr,
};

const ICMP_HEADER_LEN: usize = 8;
/// This is enough of the refused packet for the guest to find its socket.
const MAX_QUOTED_BYTES: usize = 68;

pub struct Datagram<'a> {
    pub guest_port: u16,
    pub to: SocketAddrV4,
    pub payload: &'a [u8],
}

impl<'a> Datagram<'a> {
    pub fn parse(ip: &Ipv4Packet<&'a [u8]>) -> Option<Self> {
        let udp =
            UdpPacket::new_checked(ip.payload()).ok().filter(|_| ip.next_header() == IpProtocol::Udp)?;
        Some(Self {
            guest_port: udp.src_port(),
            to: SocketAddrV4::new(ip.dst_addr(), udp.dst_port()),
            payload: udp.payload(),
        })
    }
}

pub fn reply(from: SocketAddrV4, guest_port: u16, payload: &[u8]) -> Vec<u8> {
    net::packet((*from.ip(), GUEST), IpProtocol::Udp, UDP_HEADER_LEN + payload.len(), |out| {
        UdpRepr { src_port: from.port(), dst_port: guest_port }.emit(
            &mut UdpPacket::new_unchecked(out),
            &(*from.ip()).into(),
            &GUEST.into(),
            payload.len(),
            |out| out.copy_from_slice(payload),
            &Default::default(),
        )
    })
}

/// Builds an ICMP "unreachable" message, unless the packet is itself an ICMP error or reply.
pub fn refusal(ip: &Ipv4Packet<&[u8]>) -> Option<Vec<u8>> {
    let reason = match ip.next_header() {
        IpProtocol::Udp => Icmpv4DstUnreachable::PortUnreachable,
        IpProtocol::Icmp
            if Icmpv4Packet::new_checked(ip.payload()).ok()?.msg_type() != Icmpv4Message::EchoRequest =>
        {
            return None;
        }
        _ => Icmpv4DstUnreachable::CommProhibited,
    };
    let quoted = &ip.as_ref()[..ip.as_ref().len().min(MAX_QUOTED_BYTES)];
    Some(net::packet((GATEWAY, GUEST), IpProtocol::Icmp, ICMP_HEADER_LEN + quoted.len(), |out| {
        out[ICMP_HEADER_LEN..].copy_from_slice(quoted);
        let mut icmp = Icmpv4Packet::new_unchecked(out);
        icmp.set_msg_type(Icmpv4Message::DstUnreachable);
        icmp.set_msg_code(reason.into());
        icmp.fill_checksum();
    }))
}
