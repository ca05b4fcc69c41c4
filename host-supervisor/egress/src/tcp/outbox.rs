//! Packets on their way to the guest, in one bounded buffer.

use std::sync::Mutex;

use airlock_common::locks::lock;
use airlock_protocol::net::{self, MTU};
use bytes::BytesMut;
use smoltcp::phy::{self, Checksum, DeviceCapabilities, Medium};
use smoltcp::time::Instant;
use tokio::sync::Notify;

/// Above this, connections wait before they send more.
const BACKPRESSURE_BYTES: usize = 256 << 10;
/// Above this, even answers are dropped. The guest asks again.
const MAX_QUEUED_BYTES: usize = 2 * BACKPRESSURE_BYTES;

#[derive(Default)]
pub struct Outbox {
    buffer: Mutex<BytesMut>,
    filled: Notify,
    /// This wakes one waiting connection, which wakes the next if it leaves room. Waking all would cost more than
    /// the packets do.
    pub has_room: Notify,
}

impl Outbox {
    pub fn push(&self, packet: &[u8]) {
        self.put(packet.len(), |out| out.copy_from_slice(packet));
    }

    fn put<T>(&self, len: usize, fill: impl FnOnce(&mut [u8]) -> T) -> T {
        let mut buffer = lock(&self.buffer);
        let before = buffer.len();
        let result = net::put_packet(&mut buffer, len, fill);
        if before > MAX_QUEUED_BYTES {
            buffer.truncate(before);
        }
        self.filled.notify_one();
        result
    }

    /// Waits for packets, and swaps them into `buffer`, which must be empty.
    pub async fn take(&self, buffer: &mut BytesMut) {
        loop {
            std::mem::swap(buffer, &mut lock(&self.buffer));
            if !buffer.is_empty() {
                return self.has_room.notify_one();
            }
            self.filled.notified().await;
        }
    }
}

/// smoltcp uses this as its network card, for the length of one call.
pub struct Device<'a> {
    outbox: &'a Outbox,
    received: Option<&'a [u8]>,
    /// There was more to send than the outbox would take.
    pub was_busy: bool,
}

impl<'a> Device<'a> {
    pub fn new(outbox: &'a Outbox, received: Option<&'a [u8]>) -> Self {
        Self { outbox, received, was_busy: false }
    }
}

pub struct ReceivedPacket<'a>(&'a [u8]);

impl phy::RxToken for ReceivedPacket<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for &Outbox {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, fill: F) -> R {
        self.put(len, fill)
    }
}

impl phy::Device for Device<'_> {
    type RxToken<'a>
        = ReceivedPacket<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = &'a Outbox
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(ReceivedPacket<'_>, &Outbox)> {
        Some((ReceivedPacket(self.received.take()?), self.outbox))
    }

    fn transmit(&mut self, _: Instant) -> Option<&Outbox> {
        self.was_busy = lock(&self.outbox.buffer).len() > BACKPRESSURE_BYTES;
        (!self.was_busy).then_some(self.outbox)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = MTU;
        // The link is memory, which damages nothing.
        capabilities.checksum.tcp = Checksum::Tx;
        capabilities
    }
}
