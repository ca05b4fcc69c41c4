//! Plays a guest's TCP against one socket, packet by packet.

use std::sync::Arc;

use airlock_protocol::net::{self, GATEWAY, GUEST, Segment};
use bytes::BytesMut;
use smoltcp::wire::{IpProtocol, TcpControl, TcpPacket, TcpRepr, TcpSeqNumber};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::{Outbox, SEND_BUFFER_BYTES, Socket, Stream};

struct Guest {
    socket: Arc<Socket>,
    outbox: Arc<Outbox>,
    sequence: TcpSeqNumber,
    ack: TcpSeqNumber,
}

fn packet(
    control: TcpControl,
    seq_number: TcpSeqNumber,
    ack_number: Option<TcpSeqNumber>,
    window_len: u16,
    payload: &[u8],
) -> Vec<u8> {
    let tcp = TcpRepr {
        src_port: 1,
        dst_port: 2,
        control,
        seq_number,
        ack_number,
        window_len,
        window_scale: (control == TcpControl::Syn).then_some(0),
        max_seg_size: None,
        sack_permitted: false,
        sack_ranges: [None; 3],
        timestamp: None,
        payload,
    };
    net::packet((GUEST, GATEWAY), IpProtocol::Tcp, tcp.buffer_len(), |out| {
        tcp.emit(&mut TcpPacket::new_unchecked(out), &GUEST.into(), &GATEWAY.into(), &Default::default())
    })
}

impl Guest {
    /// Connects with a closed window, and fills the gateway's to one byte past its end.
    async fn stalled() -> (Self, Stream) {
        let outbox = Arc::<Outbox>::default();
        // The sequence numbers wrap during the upload.
        let sequence = TcpSeqNumber(i32::MAX - 70_000);
        let syn = packet(TcpControl::Syn, sequence, None, 0, &[]);
        let socket =
            Socket::from_syn(&Segment::parse(&syn).unwrap(), &syn, outbox.clone(), SEND_BUFFER_BYTES);
        let driven = socket.clone();
        tokio::spawn(async move { driven.drive().await });
        let mut guest = Self { socket, outbox, sequence: sequence + 1, ack: sequence };
        guest.ack = Segment::parse(&guest.received().await[0]).unwrap().sequence + 1;
        guest.send(TcpControl::None, 0, b"read").await;
        let mut stream = guest.socket.established(Arc::default()).await.unwrap();
        stream.read_exact(&mut [0; 4]).await.unwrap();
        for len in [32_769, 32_768, 32_768, 32_767] {
            guest.send(TcpControl::None, 0, &vec![0; len]).await;
        }
        let last = guest.received().await.pop().unwrap();
        let last = TcpPacket::new_unchecked(&last[20..]);
        assert!(last.window_len() == 0 && last.ack_number() < guest.sequence);
        (guest, stream)
    }

    async fn send(&mut self, control: TcpControl, window: u16, payload: &[u8]) {
        let packet = packet(control, self.sequence, Some(self.ack), window, payload);
        self.socket.receive(&Segment::parse(&packet).unwrap(), &packet);
        self.sequence += payload.len();
        tokio::task::yield_now().await;
    }

    async fn received(&self) -> Vec<Vec<u8>> {
        let mut buffer = BytesMut::new();
        self.outbox.take(&mut buffer).await;
        std::iter::from_fn(|| net::take_packet(&mut buffer)).map(|packet| packet.to_vec()).collect()
    }
}

#[tokio::test]
async fn a_download_goes_on_while_an_upload_is_stalled_past_the_window() {
    let (mut guest, mut stream) = Guest::stalled().await;
    stream.write_all(b"download").await.unwrap();
    guest.send(TcpControl::None, 100, &[]).await;
    assert_eq!(TcpPacket::new_unchecked(&guest.received().await[0][20..]).payload(), b"download");
}

#[tokio::test]
async fn a_reset_ends_an_upload_that_is_stalled_past_the_window() {
    let (mut guest, mut stream) = Guest::stalled().await;
    guest.send(TcpControl::Rst, 0, &[]).await;
    assert!(stream.write_all(b"download").await.is_err());
}
