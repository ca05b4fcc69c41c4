//! The host's end of one TCP connection from the guest.
//!
//! Each has a smoltcp interface of its own, since smoltcp looks at every socket for every packet.

use std::io::{self, ErrorKind::ConnectionReset};
use std::pin::Pin;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use airlock_protocol::net::Segment;
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::socket::tcp::{self, RecvError, SocketBuffer, State};
use smoltcp::wire::{HardwareAddress, IpCidr, TcpControl};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::Notify;

use super::outbox::{Device, Outbox};
use crate::egress::lock;
use crate::ids;

const FROM_GUEST_BUFFER: usize = 128 << 10;
const TO_GUEST_BUFFER: usize = 256 << 10;
/// More is likely to follow a write this large, and can fill its last packet.
const BULK_WRITE: usize = 16 << 10;
/// Finds the connections that the guest has forgotten without a word.
const KEEP_ALIVE: Duration = Duration::from_secs(60);
/// Longer than a guest stands still for a snapshot.
pub const LONGEST_SILENCE: Duration = Duration::from_secs(900);
/// What was written before a failure has this long to arrive ahead of the reset.
pub const RESET_GRACE: Duration = Duration::from_secs(1);
/// How long the guest has to close its side once ours is closed and dropped.
const CLOSE_GRACE: Duration = Duration::from_secs(10);

pub struct Socket {
    engine: Mutex<Engine>,
    /// There may be something new to send.
    stirred: Notify,
    outbox: Arc<Outbox>,
}

struct Engine {
    interface: Interface,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    ending: Option<Ending>,
    abandoned: Option<Instant>,
    /// When [`Socket::drive`] will look again, if it isn't stirred.
    alarm: smoltcp::time::Instant,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Ending {
    Closed,
    Reset,
}

/// Counted as the guest sees it.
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

impl Engine {
    fn tcp(&mut self) -> &mut tcp::Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    fn take_in(&mut self, segment: &Segment, packet: &[u8], outbox: &Outbox) {
        self.interface.poll_ingress_single(now(), &mut Device::new(outbox, Some(packet)), &mut self.sockets);
        self.ending = match self.tcp().state() {
            State::Listen => Some(Ending::Reset),
            State::Closed if segment.control == TcpControl::Rst => Some(Ending::Reset),
            State::Closed | State::TimeWait => Some(Ending::Closed),
            _ => None,
        };
    }

    /// With no one left to read or write: finishes a close, and turns anything else into a reset.
    fn wind_down(&mut self, since: Instant) {
        let tcp = self.tcp();
        while tcp.can_recv() && tcp.recv(|data| (data.len(), ())).is_ok() {}
        let is_over = match tcp.state() {
            State::FinWait1 | State::Closing | State::LastAck | State::TimeWait => false,
            State::FinWait2 => since.elapsed() > CLOSE_GRACE,
            _ => tcp.send_queue() == 0 || since.elapsed() > RESET_GRACE,
        };
        if is_over {
            tcp.abort();
        }
    }
}

impl Socket {
    /// A socket that has had the guest's SYN.
    pub fn answering(syn: &Segment, packet: &[u8], outbox: Arc<Outbox>) -> Arc<Self> {
        let mut config = Config::new(HardwareAddress::Ip);
        config.random_seed = u64::from_ne_bytes(ids::random());
        let mut interface = Interface::new(config, &mut Device::new(&outbox, None), now());
        interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new((*syn.to.ip()).into(), 32)]));
        let mut tcp = tcp::Socket::new(
            SocketBuffer::new(vec![0; FROM_GUEST_BUFFER]),
            SocketBuffer::new(vec![0; TO_GUEST_BUFFER]),
        );
        tcp.set_nagle_enabled(false);
        tcp.set_ack_delay(None);
        tcp.set_keep_alive(Some(KEEP_ALIVE.into()));
        tcp.set_timeout(Some(LONGEST_SILENCE.into()));
        // Port zero fails, and leaves it closed.
        let _ = tcp.listen(syn.to);
        let mut sockets = SocketSet::new(Vec::new());
        let handle = sockets.add(tcp);
        let mut engine = Engine { interface, sockets, handle, ending: None, abandoned: None, alarm: now() };
        engine.take_in(syn, packet, &outbox);
        Arc::new(Self { engine: Mutex::new(engine), stirred: Notify::new(), outbox })
    }

    pub fn receive(&self, segment: &Segment, packet: &[u8]) {
        let engine = &mut *lock(&self.engine);
        if engine.ending.is_some() {
            return;
        }
        engine.take_in(segment, packet, &self.outbox);
        // Data wakes its reader anyway, and the acknowledgement had better follow the read.
        if engine.tcp().can_recv() { self.stirred.notify_one() } else { self.send_now(engine) }
    }

    /// Wakes the driver only if that leaves it something to do, since a wake costs more than a packet.
    fn send_now(&self, engine: &mut Engine) {
        let (mut device, now) = (Device::new(&self.outbox, None), now());
        engine.interface.poll(now, &mut device, &mut engine.sockets);
        let is_due_sooner =
            engine.interface.poll_at(now, &engine.sockets).is_some_and(|at| at < engine.alarm);
        let is_closing = engine.abandoned.is_some() || engine.tcp().state() != State::Established;
        if device.was_busy || is_due_sooner || is_closing {
            self.stirred.notify_one();
        }
    }

    /// Sends, and resends, until the connection is over. What the guest sent can still be read after that.
    pub async fn drive(&self) -> Ending {
        loop {
            let emptied = self.outbox.emptied.notified();
            let (was_busy, delay) = {
                let (engine, mut device) = (&mut *lock(&self.engine), Device::new(&self.outbox, None));
                if let Some(since) = engine.abandoned {
                    engine.wind_down(since);
                }
                engine.interface.poll(now(), &mut device, &mut engine.sockets);
                let timed_out = (engine.tcp().state() == State::Closed).then_some(Ending::Reset);
                if let Some(ending) = engine.ending.or(timed_out).filter(|_| !device.was_busy) {
                    return ending;
                }
                let longest = if engine.abandoned.is_some() { RESET_GRACE } else { KEEP_ALIVE };
                let delay = engine.interface.poll_delay(now(), &engine.sockets).map(Duration::from);
                // No state that a guest can bring about may keep this loop spinning.
                let delay = delay.unwrap_or(longest).clamp(Duration::from_millis(5), longest);
                engine.alarm = now() + delay.into();
                (device.was_busy, delay)
            };
            tokio::select! {
                () = self.stirred.notified() => {}
                () = emptied, if was_busy => {}
                () = tokio::time::sleep(delay), if !was_busy => {}
            }
        }
    }

    /// Waits for the end of the handshake.
    pub async fn established(self: &Arc<Self>, traffic: Arc<Traffic>) -> Option<Stream> {
        let settled = |cx: &mut Context<'_>| {
            let mut engine = lock(&self.engine);
            engine.tcp().register_send_waker(cx.waker());
            if engine.tcp().state() == State::SynReceived {
                Poll::Pending
            } else {
                Poll::Ready(engine.tcp().may_send())
            }
        };
        std::future::poll_fn(settled).await.then(|| Stream { socket: self.clone(), traffic })
    }

    pub fn abandon(&self) {
        lock(&self.engine).abandoned.get_or_insert_with(Instant::now);
        self.stirred.notify_one();
    }
}

/// To drop it without a shutdown resets the connection.
pub struct Stream {
    socket: Arc<Socket>,
    traffic: Arc<Traffic>,
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.socket.abandon();
    }
}

impl AsyncRead for Stream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let mut engine = lock(&self.socket.engine);
        let taken = engine.tcp().recv(|data| {
            let len = data.len().min(buf.remaining());
            buf.put_slice(&data[..len]);
            (len, len)
        });
        match taken {
            Ok(0) if buf.remaining() > 0 => {
                engine.tcp().register_recv_waker(cx.waker());
                Poll::Pending
            }
            Ok(len) => {
                self.traffic.sent.fetch_add(len as u64, Relaxed);
                self.socket.send_now(&mut engine);
                Poll::Ready(Ok(()))
            }
            Err(RecvError::Finished) => Poll::Ready(Ok(())),
            Err(RecvError::InvalidState) => Poll::Ready(Err(ConnectionReset.into())),
        }
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let mut engine = lock(&self.socket.engine);
        match engine.tcp().send_slice(data) {
            Ok(0) if !data.is_empty() => {
                engine.tcp().register_send_waker(cx.waker());
                Poll::Pending
            }
            Ok(len) => {
                self.traffic.received.fetch_add(len as u64, Relaxed);
                match data.len() {
                    ..BULK_WRITE => self.socket.send_now(&mut engine),
                    _ => self.socket.stirred.notify_one(),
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
        lock(&self.socket.engine).tcp().close();
        self.socket.stirred.notify_one();
        Poll::Ready(Ok(()))
    }
}
