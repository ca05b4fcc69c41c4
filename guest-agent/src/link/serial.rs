//! Accepts links on a virtio-serial port. Only a new hello ends one: the port's disconnect notification
//! travels separately from the data, and can arrive after the next link has begun.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use airlock_protocol::serial::{Decoder, Received};
use anyhow::Result;
use bytes::{Buf, Bytes, BytesMut};
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use nix::sys::stat::Mode;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::sync::mpsc;

use super::io::Io;
use super::pages::{self, PAGE_SIZE};

struct Port {
    device: OwnedFd,
    readable: AsyncFd<OwnedFd>,
    writable: AsyncFd<OwnedFd>,
}

impl Port {
    fn open(name: &str) -> Result<Self> {
        let node = crate::device::find_device("/sys/class/virtio-ports", "name", name)?;
        let device = open(&node, OFlag::O_RDWR | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC, Mode::empty())
            .map_err(io::Error::from)?;
        // Tokio treats a hang-up as final, but a port recovers from one. A nested epoll hides it.
        let watch = |event: EpollFlags| -> io::Result<AsyncFd<OwnedFd>> {
            let inner = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
            inner.add(&device, EpollEvent::new(event, 0))?;
            airlock_protocol::readiness::watch(inner.0, Interest::READABLE)
        };
        Ok(Self { readable: watch(EpollFlags::EPOLLIN)?, writable: watch(EpollFlags::EPOLLOUT)?, device })
    }

    async fn read(&self, decoder: &mut Decoder) -> io::Result<usize> {
        loop {
            let mut guard = self.readable.readable().await?;
            let missing = decoder.missing();
            match pages::read(&self.device, &mut decoder.wire, missing) {
                Ok(0) | Err(Errno::EAGAIN) => guard.clear_ready(),
                result => return Ok(result?),
            }
        }
    }

    fn poll_write(&self, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            match nix::unistd::write(&self.device, data) {
                // The driver needs contiguous kernel memory for each write.
                Err(Errno::ENOMEM) if data.len() > PAGE_SIZE => {
                    return self.poll_write(cx, &data[..PAGE_SIZE]);
                }
                Err(Errno::EAGAIN) => ready!(self.writable.poll_read_ready(cx))?.clear_ready(),
                result => return Poll::Ready(Ok(result?)),
            }
        }
    }
}

/// Passes each new link on the named port to `on_link`, and routes data to the newest.
pub async fn accept_links(name: &str, mut on_link: impl FnMut(Link)) -> Result<()> {
    let port = Arc::new(Port::open(name)?);
    let mut decoder = Decoder::default();
    let mut current_link = None;
    loop {
        port.read(&mut decoder).await?;
        while let Some(received) = decoder.decode() {
            match received {
                Received::Hello(hello) => {
                    let (sender, frames) = mpsc::channel(16);
                    current_link = Some(sender);
                    on_link(Link {
                        port: port.clone(),
                        echo: Bytes::copy_from_slice(&hello),
                        frames,
                        frame: BytesMut::new(),
                    });
                }
                Received::Data(frame) => {
                    if let Some(link) = &current_link {
                        // If the link's server has failed, the host will open another.
                        let _ = link.send(frame).await;
                    }
                }
            }
        }
    }
}

pub struct Link {
    port: Arc<Port>,
    /// The rest of the hello's echo must be sent before any data.
    echo: Bytes,
    frames: mpsc::Receiver<BytesMut>,
    frame: BytesMut,
}

impl Link {
    fn poll_echo(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.frames.is_closed() {
            return Poll::Ready(Err(io::ErrorKind::ConnectionReset.into()));
        }
        while !self.echo.is_empty() {
            let written = ready!(self.port.poll_write(cx, &self.echo))?;
            self.echo = self.echo.slice(written..);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_echo(cx))?;
        while self.frame.is_empty() {
            self.frame = ready!(self.frames.poll_recv(cx)).ok_or(io::ErrorKind::ConnectionReset)?;
        }
        Poll::Ready(Ok(()))
    }
}

impl Io for Link {
    fn poll_append(&mut self, cx: &mut Context<'_>, wire: &mut BytesMut) -> Poll<io::Result<usize>> {
        ready!(self.poll_frame(cx))?;
        let len = self.frame.len();
        wire.unsplit(std::mem::take(&mut self.frame));
        Poll::Ready(Ok(len))
    }
}

impl AsyncRead for Link {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_frame(cx))?;
        let len = self.frame.len().min(buf.remaining());
        buf.put_slice(&self.frame[..len]);
        self.frame.advance(len);
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Link {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.poll_echo(cx))?;
        self.port.poll_write(cx, data)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
