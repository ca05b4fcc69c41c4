//! Opens a link from the host's side, on either transport. The caller sets the timeout.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::UnixStream;

use crate::serial;

const MAX_VSOCK_REPLY_LEN: usize = "OK 4294967295\n".len();

/// Asks the VMM behind `socket` for a connection to a vsock port of its guest.
pub async fn vsock(mut socket: UnixStream, port: u32) -> io::Result<UnixStream> {
    socket.write_all(format!("CONNECT {port}\n").as_bytes()).await?;
    // The reply is read byte by byte, since the guest's first data may follow it at once.
    let mut line = Vec::new();
    while line.last() != Some(&b'\n') && line.len() < MAX_VSOCK_REPLY_LEN {
        line.push(socket.read_u8().await?);
    }
    if line.starts_with(b"OK ") && line.ends_with(b"\n") {
        Ok(socket)
    } else {
        Err(io::Error::other(format!("the VMM answered CONNECT with \"{}\"", line.escape_ascii())))
    }
}

/// Opens a new link on the serial port behind `socket`, and drops all that comes before the echo.
pub async fn serial(mut socket: UnixStream, nonce: u128) -> io::Result<SerialLink> {
    let hello = serial::hello(nonce);
    socket.write_all(&hello).await?;
    let mut buffered = BytesMut::new();
    loop {
        buffered.reserve(16 << 10);
        if socket.read_buf(&mut buffered).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if let Some(index) = memchr::memmem::find(&buffered, &hello) {
            buffered.advance(index + hello.len());
            return Ok(SerialLink { socket, buffered, unsent: BytesMut::new() });
        }
        buffered.advance(buffered.len().saturating_sub(hello.len()));
    }
}

/// The host's end of a link on a serial port.
pub struct SerialLink {
    socket: UnixStream,
    /// These bytes arrived together with the echo, and are read first.
    buffered: BytesMut,
    unsent: BytesMut,
}

impl AsyncRead for SerialLink {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.buffered.is_empty() {
            return Pin::new(&mut self.socket).poll_read(cx, buf);
        }
        let len = self.buffered.len().min(buf.remaining());
        buf.put_slice(&self.buffered.split_to(len));
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for SerialLink {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        ready!(self.as_mut().poll_flush(cx))?;
        Poll::Ready(Ok(serial::encode(data, &mut self.unsent)))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { socket, unsent, .. } = &mut *self;
        while !unsent.is_empty() {
            let written = ready!(Pin::new(&mut *socket).poll_write(cx, unsent))?;
            unsent.advance(written);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
