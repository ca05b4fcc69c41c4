//! Opens links to a guest, through the Unix sockets of its VMM.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;

use airlock_protocol::handshake;
use tokio::io::{AsyncRead, AsyncWrite};

use crate::{ids, socket};

pub trait Io: AsyncRead + AsyncWrite + Send + Sync + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Sync + Unpin> Io for T {}

/// Opens links of one kind to one guest.
#[derive(Clone)]
pub enum Dialer {
    Vsock(PathBuf, u32),
    Serial(PathBuf),
}

impl Dialer {
    /// Returns the link, and its socket, by which it can be cut.
    pub async fn dial(&self) -> io::Result<(Box<dyn Io>, OwnedFd)> {
        let (Self::Vsock(path, _) | Self::Serial(path)) = self;
        let stream = socket::connect(path).await?;
        let socket = stream.as_fd().try_clone_to_owned()?;
        let link: Box<dyn Io> = match self {
            Self::Vsock(_, port) => Box::new(handshake::vsock(stream, *port).await?),
            Self::Serial(_) => Box::new(handshake::serial(stream, u128::from_ne_bytes(ids::random())).await?),
        };
        Ok((link, socket))
    }
}
