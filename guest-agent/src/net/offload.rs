//! Spares the guest's kernel the checksums of the gateway's TCP packets. The link is memory, which damages nothing.

use smoltcp::wire::{IpProtocol, Ipv4Packet, TcpPacket, checksum};

/// The TUN device puts a `virtio_net_hdr` before each packet.
pub const HEADER_LEN: usize = 10;
const NEEDS_CHECKSUM: u8 = 1;
const TCP_CHECKSUM_OFFSET: u8 = 16;

/// Returns the packet's header. The kernel trusts a packet whose checksum is yet to be made, and finishes that only
/// if it forwards the packet to a device that needs it.
pub fn skip_checksum(packet: &mut [u8]) -> [u8; HEADER_LEN] {
    let mut mark = || {
        let mut ip =
            Ipv4Packet::new_checked(&mut *packet).ok().filter(|ip| ip.next_header() == IpProtocol::Tcp)?;
        let len = ip.payload_mut().len() as u32;
        let partial = checksum::pseudo_header_v4(&ip.src_addr(), &ip.dst_addr(), IpProtocol::Tcp, len);
        TcpPacket::new_checked(ip.payload_mut()).ok()?.set_checksum(partial);
        Some([NEEDS_CHECKSUM, 0, 0, 0, 0, 0, ip.header_len(), 0, TCP_CHECKSUM_OFFSET, 0])
    };
    mark().unwrap_or_default()
}

#[test]
fn finishing_a_skipped_checksum_gives_the_gateways_packet() {
    use airlock_protocol::net::Segment;

    let [from, to] = ["198.18.1.0:443", "198.18.0.2:5"].map(|address| address.parse().unwrap());
    let segment = Segment {
        from,
        to,
        control: smoltcp::wire::TcpControl::Psh,
        sequence: Default::default(),
        ack: None,
    };
    let sent = segment.to_packet(b"hello");
    let mut packet = sent.clone();
    let header = skip_checksum(&mut packet);
    let tcp = &mut packet[header[6].into()..];
    let sum = !checksum::data(tcp);
    tcp[header[8].into()..][..2].copy_from_slice(&sum.to_be_bytes());
    assert_eq!(packet, sent);
    assert_eq!(skip_checksum(&mut [1, 2, 3]), [0; HEADER_LEN]);
}
