//! The host's end of one TCP connection from the guest.
//!
//! Each has a smoltcp interface of its own, since smoltcp looks at every socket for every packet.

use std::io::ErrorKind::ConnectionReset;
use std::io::{self};
use std::pin::Pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use airlock_common::ids;
use airlock_common::locks::lock;
use airlock_protocol::net::Segment;
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::socket::tcp::{self, RecvError, SocketBuffer, State};
use smoltcp::wire::{HardwareAddress, IpCidr, Ipv4Packet, TcpControl, TcpPacket, TcpSeqNumber};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Notify;

use super::outbox::{Device, Outbox};

const RECEIVE_BUFFER_BYTES: usize = 128 << 10;
pub const SEND_BUFFER_BYTES: usize = 256 << 10;
/// With the smaller buffer, a guest that downloads waits for the gateway a fifth of the time.
pub const LARGE_SEND_BUFFER_BYTES: usize = 1 << 20;
pub const SOCKET_BYTES: usize = RECEIVE_BUFFER_BYTES + SEND_BUFFER_BYTES;
/// More is likely to follow a write this large, and can fill its last packet.
const BULK_WRITE_BYTES: usize = 16 << 10;
/// Keep-alives find the connections that the guest has silently dropped.
const KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(60);
/// This is longer than a guest is paused for a snapshot.
pub const PEER_TIMEOUT: Duration = Duration::from_secs(900);
/// What was written before a failure has this long to arrive ahead of the reset.
pub const RESET_GRACE: Duration = Duration::from_secs(1);
/// The guest has this long to close its side once ours is closed and dropped.
const CLOSE_GRACE: Duration = Duration::from_secs(10);

pub struct Socket {
    inner: Mutex<Inner>,
    /// This is notified when there may be something new to send.
    wake_driver: Notify,
    /// This is notified when the guest may have closed its side.
    closing: Notify,
    outbox: Arc<Outbox>,
}

struct Inner {
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    /// This is the sequence number of the first byte in the receive buffer, which smoltcp keeps to itself.
    first_unread: TcpSeqNumber,
    close_reason: Option<CloseReason>,
    abandoned: Option<Instant>,
    /// [`Socket::drive`] polls again at this time, unless it is woken first.
    next_poll: smoltcp::time::Instant,
}

#[derive(Clone, Copy, PartialEq)]
pub enum CloseReason {
    Closed,
    Reset,
}

/// Counts bytes from the guest's point of view.
#[derive(Default)]
pub struct Traffic {
    pub sent: AtomicU64,
    pub received: AtomicU64,
}

/// Unlike smoltcp's own clock, this one never jumps.
fn now() -> smoltcp::time::Instant {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    smoltcp::time::Instant::from_micros(START.elapsed().as_micros() as i64)
}

impl Inner {
    fn tcp(&mut self) -> &mut tcp::Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    /// Returns how many bytes `take` took from the receive buffer.
    fn read(&mut self, take: impl FnOnce(&[u8]) -> usize) -> Result<usize, RecvError> {
        let len = self.tcp().recv(|data| {
            let len = take(data);
            (len, len)
        })?;
        self.first_unread += len;
        Ok(len)
    }

    /// Moves a bare ACK or reset that lies past the receive window to the window's start.
    ///
    /// Window scaling rounds down, so a full window can end a few bytes before what the guest has sent. smoltcp
    /// would then drop all its ACKs, and a stalled upload would stall the download too. RFC 9293, 3.10.7.4, allows for them.
    fn moved_into_window(&mut self, segment: &Segment, packet: &[u8]) -> Option<Vec<u8>> {
        let is_receiving =
            matches!(self.tcp().state(), State::Established | State::FinWait1 | State::FinWait2);
        let expected = self.first_unread + self.tcp().recv_queue();
        let is_ahead = segment.sequence > expected && segment.sequence <= expected + RECEIVE_BUFFER_BYTES;
        if !(is_receiving && is_ahead && matches!(segment.control, TcpControl::None | TcpControl::Rst)) {
            return None;
        }
        // `Segment::parse` has checked the lengths. smoltcp doesn't verify the checksum.
        let ip = Ipv4Packet::new_unchecked(packet);
        TcpPacket::new_unchecked(ip.payload()).payload().is_empty().then(|| {
            let mut moved = packet.to_vec();
            TcpPacket::new_unchecked(&mut moved[ip.header_len().into()..]).set_seq_number(expected);
            moved
        })
    }

    fn process_packet(&mut self, segment: &Segment, packet: &[u8], outbox: &Outbox) {
        let moved = self.moved_into_window(segment, packet);
        let packet = moved.as_deref().unwrap_or(packet);
        self.interface.poll_ingress_single(now(), &mut Device::new(outbox, Some(packet)), &mut self.sockets);
        self.close_reason = match self.tcp().state() {
            State::Listen => Some(CloseReason::Reset),
            State::Closed if segment.control == TcpControl::Rst => Some(CloseReason::Reset),
            State::Closed | State::TimeWait => Some(CloseReason::Closed),
            _ => None,
        };
    }

    /// Once no one reads or writes, this finishes a close, and turns anything else into a reset.
    fn close_abandoned(&mut self, since: Instant) {
        while self.tcp().can_recv() && self.read(<[u8]>::len).is_ok() {}
        let tcp = self.tcp();
        let is_finished = match tcp.state() {
            State::FinWait1 | State::Closing | State::LastAck | State::TimeWait => false,
            State::FinWait2 => since.elapsed() > CLOSE_GRACE,
            _ => tcp.send_queue() == 0 || since.elapsed() > RESET_GRACE,
        };
        if is_finished {
            tcp.abort();
        }
    }
}

impl Socket {
    pub fn from_syn(syn: &Segment, packet: &[u8], outbox: Arc<Outbox>, send_bytes: usize) -> Arc<Self> {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = u64::from_ne_bytes(ids::random());
        let mut interface = Interface::new(config, &mut Device::new(&outbox, None), now());
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new((*syn.to.ip()).into(), 32)]));
        let mut tcp = tcp::Socket::new(
            SocketBuffer::new(vec![0; RECEIVE_BUFFER_BYTES]),
            SocketBuffer::new(vec![0; send_bytes]),
        );
        tcp.set_nagle_enabled(false);
        tcp.set_ack_delay(None);
        tcp.set_keep_alive(Some(KEEP_ALIVE_INTERVAL.into()));
        tcp.set_timeout(Some(PEER_TIMEOUT.into()));
        // Port zero fails, and leaves it closed.
        let _ = tcp.listen(syn.to);
        let mut sockets = SocketSet::new(Vec::new());
        let handle = sockets.add(tcp);
        let mut inner = Inner {
            interface,
            sockets,
            handle,
            first_unread: syn.sequence + 1,
            close_reason: None,
            abandoned: None,
            next_poll: now(),
        };
        inner.process_packet(syn, packet, &outbox);
        Arc::new(Self {
            inner: Mutex::new(inner),
            wake_driver: Notify::new(),
            closing: Notify::new(),
            outbox,
        })
    }

    pub fn receive(&self, segment: &Segment, packet: &[u8]) {
        let inner = &mut *lock(&self.inner);
        if inner.close_reason.is_some() {
            return;
        }
        inner.process_packet(segment, packet, &self.outbox);
        if inner.tcp().state() != State::Established {
            self.closing.notify_waiters();
        }
        // Data wakes its reader anyway, and the acknowledgement should follow the read.
        if inner.tcp().can_recv() { self.wake_driver.notify_one() } else { self.send_now(inner) }
    }

    /// Wakes the driver only if that leaves it something to do, since a wake costs more than a packet.
    fn send_now(&self, inner: &mut Inner) {
        let mut device = Device::new(&self.outbox, None);
        let now = now();
        inner.interface.poll(now, &mut device, &mut inner.sockets);
        let is_due_sooner =
            inner.interface.poll_at(now, &inner.sockets).is_some_and(|at| at < inner.next_poll);
        let is_closing = inner.abandoned.is_some() || inner.tcp().state() != State::Established;
        if device.was_busy || is_due_sooner || is_closing {
            self.wake_driver.notify_one();
        }
    }

    /// Sends, and resends, until the connection is over. What the guest sent can still be read after that.
    pub async fn drive(&self) -> CloseReason {
        let mut was_offered_room = false;
        loop {
            let (was_busy, delay) = {
                let inner = &mut *lock(&self.inner);
                let mut device = Device::new(&self.outbox, None);
                if let Some(since) = inner.abandoned {
                    inner.close_abandoned(since);
                }
                inner.interface.poll(now(), &mut device, &mut inner.sockets);
                if std::mem::take(&mut was_offered_room) && !device.was_busy {
                    self.outbox.has_room.notify_one();
                }
                let timed_out = (inner.tcp().state() == State::Closed).then_some(CloseReason::Reset);
                if let Some(close_reason) = inner.close_reason.or(timed_out).filter(|_| !device.was_busy) {
                    return close_reason;
                }
                let max_delay = if inner.abandoned.is_some() { RESET_GRACE } else { KEEP_ALIVE_INTERVAL };
                let delay = inner.interface.poll_delay(now(), &inner.sockets).map(Duration::from);
                // No state that a guest can cause may keep this loop spinning.
                let delay = delay.unwrap_or(max_delay).clamp(Duration::from_millis(5), max_delay);
                inner.next_poll = now() + delay.into();
                (device.was_busy, delay)
            };
            tokio::select! {
                () = self.wake_driver.notified() => {}
                () = self.outbox.has_room.notified(), if was_busy => was_offered_room = true,
                () = tokio::time::sleep(delay), if !was_busy => {}
            }
        }
    }

    /// Waits for the end of the handshake.
    pub async fn established(self: &Arc<Self>, traffic: Arc<Traffic>) -> Option<Stream> {
        let settled = |cx: &mut Context<'_>| {
            let mut inner = lock(&self.inner);
            inner.tcp().register_send_waker(cx.waker());
            if inner.tcp().state() == State::SynReceived {
                Poll::Pending
            } else {
                Poll::Ready(inner.tcp().may_send())
            }
        };
        std::future::poll_fn(settled).await.then(|| Stream { socket: self.clone(), traffic })
    }

    /// Waits until the guest has closed its side, even if some of what it sent is unread.
    pub async fn hung_up(&self) {
        loop {
            let closing = self.closing.notified();
            if lock(&self.inner).tcp().state() != State::Established {
                return;
            }
            closing.await;
        }
    }

    pub fn abandon(&self) {
        lock(&self.inner).abandoned.get_or_insert_with(Instant::now);
        self.wake_driver.notify_one();
    }
}

/// Dropping this without a shutdown resets the connection.
pub struct Stream {
    socket: Arc<Socket>,
    traffic: Arc<Traffic>,
}

impl Stream {
    pub fn socket(&self) -> Arc<Socket> {
        self.socket.clone()
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.socket.abandon();
    }
}

impl AsyncRead for Stream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let mut inner = lock(&self.socket.inner);
        let taken = inner.read(|data| {
            let len = data.len().min(buf.remaining());
            buf.put_slice(&data[..len]);
            len
        });
        match taken {
            Ok(0) if buf.remaining() > 0 => {
                inner.tcp().register_recv_waker(cx.waker());
                Poll::Pending
            }
            Ok(len) => {
                self.traffic.sent.fetch_add(len as u64, Relaxed);
                self.socket.send_now(&mut inner);
                Poll::Ready(Ok(()))
            }
            Err(RecvError::Finished) => Poll::Ready(Ok(())),
            Err(RecvError::InvalidState) => Poll::Ready(Err(ConnectionReset.into())),
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let mut inner = lock(&self.socket.inner);
        match inner.tcp().send_slice(data) {
            Ok(0) if !data.is_empty() => {
                inner.tcp().register_send_waker(cx.waker());
                Poll::Pending
            }
            Ok(len) => {
                self.traffic.received.fetch_add(len as u64, Relaxed);
                match data.len() {
                    ..BULK_WRITE_BYTES => self.socket.send_now(&mut inner),
                    _ => self.socket.wake_driver.notify_one(),
                }
                Poll::Ready(Ok(len))
            }
            Err(_) => Poll::Ready(Err(ConnectionReset.into())),
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        lock(&self.socket.inner).tcp().close();
        self.socket.wake_driver.notify_one();
        Poll::Ready(Ok(()))
    }
}
