//! Applies `limits.network_rate` to the host's sockets, which all relayed, inspected and downloaded bytes pass.
//!
//! A connection that is over the rate is not read or written for a while, so TCP slows its sender and nothing is
//! lost.

use std::io;
use std::pin::Pin;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::Instant;

use airlock_common::locks::lock;
use airlock_common::token_bucket::{Rate, TokenBucket};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::TcpStream;
use tokio::time::{Sleep, sleep};

/// A sandbox that has been idle may use this fraction of a second's bytes at once.
const BURSTS_PER_SECOND: u64 = 10;
/// A connection reserves this fraction of a second's bytes at most, so that the sandbox's others get their turn.
const CHUNKS_PER_SECOND: u64 = 100;
const MIN_CHUNK_BYTES: u64 = 1 << 10;

/// One sandbox's connections share this.
#[derive(Clone, Default)]
pub struct Bandwidth {
    sent: Direction,
    received: Direction,
}

#[derive(Clone, Default)]
struct Direction {
    bytes_per_second: Arc<AtomicU64>,
    bucket: Arc<Mutex<TokenBucket>>,
}

impl Direction {
    fn rate(&self) -> Option<Rate> {
        let per_second = self.bytes_per_second.load(Relaxed);
        (per_second > 0).then_some(Rate { per_second, burst: per_second / BURSTS_PER_SECOND })
    }
}

impl Bandwidth {
    /// The rate is for each direction, and may change at any time. Zero means no cap.
    pub fn new(bytes_per_second: &Arc<AtomicU64>) -> Self {
        let direction = || Direction { bytes_per_second: bytes_per_second.clone(), bucket: Arc::default() };
        Self { sent: direction(), received: direction() }
    }

    pub fn throttle(&self, stream: TcpStream) -> Throttled {
        let credit = |direction: &Direction| Credit { direction: direction.clone(), bytes: 0, wait: None };
        Throttled { stream, to_send: credit(&self.sent), to_receive: credit(&self.received) }
    }
}

/// Bytes are reserved and waited for before they move, so short connections can't get round the cap.
struct Credit {
    direction: Direction,
    bytes: usize,
    wait: Option<Pin<Box<Sleep>>>,
}

fn chunk(rate: Rate, wanted: usize) -> usize {
    (rate.per_second / CHUNKS_PER_SECOND).max(MIN_CHUNK_BYTES).min(wanted as u64) as usize
}

impl Credit {
    fn reserve(&mut self, rate: Rate, bytes: usize) {
        let wait = lock(&self.direction.bucket).reserve(rate, bytes as u64, Instant::now());
        self.bytes = bytes;
        self.wait = (!wait.is_zero()).then(|| Box::pin(sleep(wait)));
    }

    /// Returns how many of `wanted` bytes may move now.
    fn poll_usable(&mut self, cx: &mut Context<'_>, wanted: usize) -> Poll<usize> {
        if let Some(wait) = &mut self.wait {
            ready!(wait.as_mut().poll(cx));
            self.wait = None;
        }
        Poll::Ready(self.bytes.min(wanted))
    }
}

impl Drop for Credit {
    fn drop(&mut self) {
        if let Some(rate) = self.direction.rate() {
            lock(&self.direction.bucket).give_back(rate, self.bytes as u64);
        }
    }
}

pub struct Throttled {
    pub stream: TcpStream,
    to_send: Credit,
    to_receive: Credit,
}

impl AsyncRead for Throttled {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { stream, to_receive: credit, .. } = self.get_mut();
        let Some(rate) = credit.direction.rate() else { return Pin::new(stream).poll_read(cx, buf) };
        if credit.bytes == 0 {
            // Only what has arrived is reserved, so that idle connections cost nothing.
            let mut room = ReadBuf::new(buf.initialize_unfilled_to(chunk(rate, buf.remaining())));
            match ready!(stream.poll_peek(cx, &mut room))? {
                0 => return Poll::Ready(Ok(())),
                arrived => credit.reserve(rate, arrived),
            }
        }
        let usable = ready!(credit.poll_usable(cx, buf.remaining()));
        let mut room = ReadBuf::new(buf.initialize_unfilled_to(usable));
        ready!(Pin::new(stream).poll_read(cx, &mut room))?;
        let len = room.filled().len();
        credit.bytes -= len;
        buf.advance(len);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Throttled {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let Self { stream, to_send: credit, .. } = self.get_mut();
        let Some(rate) = credit.direction.rate() else { return Pin::new(stream).poll_write(cx, data) };
        if credit.bytes == 0 {
            credit.reserve(rate, chunk(rate, data.len()));
        }
        let usable = ready!(credit.poll_usable(cx, data.len()));
        let len = ready!(Pin::new(stream).poll_write(cx, &data[..usable]))?;
        credit.bytes -= len;
        Poll::Ready(Ok(len))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
