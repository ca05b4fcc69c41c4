//! A WebSocket, once both sides have agreed to it. Its frames are relayed as they are.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use super::request_guard::RequestGuard;
use super::scrub::Patterns;
use crate::flow::FlowError;

const BUFFER_BYTES: usize = 32 << 10;

pub enum Upgrade {
    Requested,
    Accepted(Box<Tunnel>),
}

pub struct Tunnel {
    pub guest: OnUpgrade,
    pub server: OnUpgrade,
    pub patterns: Option<Arc<Patterns>>,
    pub guard: RequestGuard,
}

impl Tunnel {
    pub async fn relay(self) -> Result<(), FlowError> {
        let (guest, server) = tokio::try_join!(self.guest, self.server).map_err(io::Error::other)?;
        let (from_guest, to_guest) = tokio::io::split(TokioIo::new(guest));
        let (from_server, to_server) = tokio::io::split(TokioIo::new(server));
        let traffic = &self.guard.traffic;
        tokio::try_join!(
            copy(from_guest, to_server, None, &traffic.sent),
            copy(from_server, to_guest, self.patterns.as_deref(), &traffic.received),
        )?;
        Ok(())
    }
}

/// A frame states its length, so values are masked and not replaced. Nothing is held back, since a
/// message may end anywhere; so a value that is split between two reads gets through.
async fn copy(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    patterns: Option<&Patterns>,
    count: &AtomicU64,
) -> io::Result<()> {
    let mut buffer = vec![0; BUFFER_BYTES];
    loop {
        let len = match from.read(&mut buffer).await {
            // Many peers leave out TLS's close_notify, and WebSocket has its own.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => 0,
            len => len?,
        };
        if len == 0 {
            return to.shutdown().await.or(Ok(()));
        }
        patterns.inspect(|patterns| patterns.mask(&mut buffer[..len]));
        to.write_all(&buffer[..len]).await?;
        to.flush().await?;
        count.fetch_add(len as u64, Relaxed);
    }
}
