//! Accepts the links that the host opens.

mod io;
mod pages;
mod serial;

use std::time::Duration;

use anyhow::{Context, Result};
use tokio_vsock::{VMADDR_CID_ANY, VMADDR_CID_HOST, VsockAddr, VsockListener};

pub use self::io::Io;

const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub enum Transport {
    Vsock,
    Serial,
}

/// Passes each new link to `on_link`. vsock listens on `port`, and serial on the port called `name`.
pub async fn accept(
    transport: Transport,
    port: u32,
    name: &str,
    mut on_link: impl FnMut(Box<dyn Io>),
) -> Result<()> {
    match transport {
        Transport::Vsock => {
            let listener =
                VsockListener::bind(VsockAddr::new(VMADDR_CID_ANY, port)).context("listening on vsock")?;
            loop {
                match listener.accept().await {
                    Ok((stream, peer)) if peer.cid() == VMADDR_CID_HOST => on_link(Box::new(stream)),
                    // Any other peer is a process in the guest, connecting over vsock's loopback.
                    Ok(_) => {}
                    Err(_) => tokio::time::sleep(ACCEPT_RETRY_INTERVAL).await,
                }
            }
        }
        Transport::Serial => serial::accept_links(name, |link| on_link(Box::new(link))).await,
    }
}
