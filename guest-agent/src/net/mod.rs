//! Forwards packets between the guest's only interface, a TUN device, and the host's gateway.

mod connections;
mod offload;

use std::cell::RefCell;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::pin::Pin;

use airlock_protocol::net::{self, GUEST, MTU, StackId};
use anyhow::{Context, Result};
use bytes::{Buf, BytesMut};
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncReadExt, AsyncWrite, Interest};
use tokio::sync::mpsc;

use self::connections::Connections;
use self::offload::HEADER_LEN;
use crate::ioctl;
use crate::link::{self, Transport};

const INTERFACE: &str = "airlock0";
/// Packets are batched, since each write to the link costs a VM exit.
const BATCH_SIZE: usize = 64 << 10;

/// Makes the device, and the default route through it.
pub fn create_device() -> Result<OwnedFd> {
    let device = open("/dev/net/tun", OFlag::O_RDWR | OFlag::O_NONBLOCK | OFlag::O_CLOEXEC, Mode::empty())
        .map_err(io::Error::from)
        .context("opening /dev/net/tun")?;
    ioctl::create_tun(&device, INTERFACE).context("making the TUN device")?;
    // This write fails on a kernel without IPv6, where it isn't needed.
    let _ = std::fs::write(format!("/proc/sys/net/ipv6/conf/{INTERFACE}/disable_ipv6"), "1");
    ioctl::configure_default_interface(INTERFACE, GUEST, MTU).context("setting up the TUN device")?;
    Ok(device)
}

/// Forwards packets over the newest link that the host has opened.
pub async fn serve(transport: Transport, device: OwnedFd) -> Result<()> {
    let tun = Tun {
        device: airlock_protocol::readiness::watch(device, Interest::READABLE)?,
        connections: RefCell::default(),
    };
    let (opened, mut links) = mpsc::unbounded_channel();
    let forwarding = async {
        let mut next = links.recv().await;
        while let Some(link) = next {
            next = tokio::select! {
                biased;
                newer = links.recv() => newer,
                _ = tun.forward(link) => links.recv().await,
            };
        }
        Ok(())
    };
    tokio::select! {
        failed = link::accept(transport, net::PORT, "net", |link| drop(opened.send(link))) => failed,
        ended = forwarding => ended,
    }
}

struct Tun {
    device: AsyncFd<OwnedFd>,
    connections: RefCell<Connections>,
}

impl Tun {
    async fn forward(&self, mut link: Box<dyn link::Io>) -> io::Result<()> {
        let mut stack = StackId::default();
        link.read_exact(&mut stack).await?;
        let resets = self.connections.borrow_mut().switch_stack(stack);
        resets.into_iter().for_each(|mut reset| self.deliver(&mut reset));
        let link = RefCell::new(link);
        tokio::select! {
            ended = self.receive(&link) => ended,
            ended = self.send(&link) => ended,
        }
    }

    /// The write fails only if root has taken the device down, and then the packet should be lost.
    fn deliver(&self, packet: &mut [u8]) {
        let header = offload::skip_checksum(packet);
        let _ = nix::sys::uio::writev(self.device.get_ref(), &[IoSlice::new(&header), IoSlice::new(packet)]);
    }

    async fn receive(&self, link: &RefCell<Box<dyn link::Io>>) -> io::Result<()> {
        let mut wire = BytesMut::new();
        while poll_fn(|cx| link.borrow_mut().poll_append(cx, &mut wire)).await? > 0 {
            while let Some(mut packet) = net::take_packet(&mut wire) {
                self.connections.borrow_mut().track_received(&packet);
                self.deliver(&mut packet);
            }
        }
        Ok(())
    }

    async fn send(&self, link: &RefCell<Box<dyn link::Io>>) -> io::Result<()> {
        let mut wire = BytesMut::new();
        let mut buffer = vec![0; HEADER_LEN + usize::from(u16::MAX)];
        loop {
            let mut ready = self.device.readable().await?;
            while wire.len() < BATCH_SIZE {
                match nix::unistd::read(self.device.get_ref(), &mut buffer[..]) {
                    Ok(len) => {
                        let packet = buffer.get(HEADER_LEN..len).unwrap_or_default();
                        self.connections.borrow_mut().track_sent(packet);
                        net::put_packet(&mut wire, packet.len(), |out| out.copy_from_slice(packet));
                    }
                    Err(Errno::EAGAIN) => {
                        ready.clear_ready();
                        break;
                    }
                    // Root has deleted the device. Dropping the link would only make the host reconnect.
                    Err(_) => return std::future::pending().await,
                }
            }
            while !wire.is_empty() {
                match poll_fn(|cx| Pin::new(&mut *link.borrow_mut()).poll_write(cx, &wire)).await? {
                    0 => return Ok(()),
                    len => wire.advance(len),
                }
            }
        }
    }
}
