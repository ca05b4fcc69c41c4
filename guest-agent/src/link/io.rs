//! What a link can do, on either transport.

use std::io;
use std::pin::pin;
use std::task::{Context, Poll};

use bytes::BytesMut;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio_vsock::VsockStream;

const READ_SIZE: usize = 128 << 10;

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {
    /// Appends to `wire`, with no copy where the transport allows. Returns zero at the link's end.
    fn poll_append(&mut self, cx: &mut Context<'_>, wire: &mut BytesMut) -> Poll<io::Result<usize>>;
}

impl Io for VsockStream {
    fn poll_append(&mut self, cx: &mut Context<'_>, wire: &mut BytesMut) -> Poll<io::Result<usize>> {
        wire.reserve(READ_SIZE);
        pin!(self.read_buf(wire)).poll(cx)
    }
}
