//! Accepts the links that the host opens.

mod serial;

use anyhow::{Context, Result};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_vsock::{VMADDR_CID_ANY, VMADDR_CID_HOST, VsockAddr, VsockListener};

#[derive(Clone, Copy)]
pub enum Transport {
    Vsock,
    Serial,
}

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}

/// Hands each new link to `take`: those on the vsock `port`, or on the serial port called `name`.
pub async fn accept(
    transport: Transport,
    port: u32,
    name: &str,
    mut take: impl FnMut(Box<dyn Io>),
) -> Result<()> {
    match transport {
        Transport::Vsock => {
            let listener =
                VsockListener::bind(VsockAddr::new(VMADDR_CID_ANY, port)).context("listening on vsock")?;
            loop {
                match listener.accept().await {
                    Ok((stream, peer)) if peer.cid() == VMADDR_CID_HOST => take(Box::new(stream)),
                    // A process in the guest, by way of vsock's loopback.
                    Ok(_) => {}
                    Err(_) => tokio::time::sleep(std::time::Duration::from_millis(50)).await,
                }
            }
        }
        Transport::Serial => serial::accept_links(name, |link| take(Box::new(link))).await,
    }
}
