//! Forwards packets between the guest's only interface, a TUN device, and the host's gateway.

mod connections;

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;

use airlock_protocol::net::{self, GUEST, MTU, StackId};
use anyhow::{Context, Result};
use bytes::BytesMut;
use nix::errno::Errno;
use nix::fcntl::{OFlag, open};
use nix::sys::stat::Mode;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, Interest};
use tokio::sync::mpsc;

use self::connections::Connections;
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
        resets.iter().for_each(|reset| self.deliver(reset));
        let (from_host, to_host) = tokio::io::split(link);
        tokio::select! {
            ended = self.receive(from_host) => ended,
            ended = self.send(to_host) => ended,
        }
    }

    /// The write fails only if root has taken the device down, and then the packet should be lost.
    fn deliver(&self, packet: &[u8]) {
        let _ = nix::unistd::write(self.device.get_ref(), packet);
    }

    async fn receive(&self, mut link: impl AsyncRead + Unpin) -> io::Result<()> {
        let mut wire = BytesMut::new();
        loop {
            wire.reserve(BATCH_SIZE);
            if link.read_buf(&mut wire).await? == 0 {
                return Ok(());
            }
            while let Some(packet) = net::take_packet(&mut wire) {
                self.connections.borrow_mut().track_received(&packet);
                self.deliver(&packet);
            }
        }
    }

    async fn send(&self, mut link: impl AsyncWrite + Unpin) -> io::Result<()> {
        let mut wire = BytesMut::new();
        let mut packet = vec![0; u16::MAX.into()];
        loop {
            let mut ready = self.device.readable().await?;
            while wire.len() < BATCH_SIZE {
                match nix::unistd::read(self.device.get_ref(), &mut packet[..]) {
                    Ok(len) => {
                        self.connections.borrow_mut().track_sent(&packet[..len]);
                        net::put_packet(&mut wire, len, |out| out.copy_from_slice(&packet[..len]));
                    }
                    Err(Errno::EAGAIN) => {
                        ready.clear_ready();
                        break;
                    }
                    // Root has deleted the device. Dropping the link would only make the host reconnect.
                    Err(_) => return std::future::pending().await,
                }
            }
            link.write_all_buf(&mut wire).await?;
        }
    }
}
