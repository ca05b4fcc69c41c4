//! The kernel's process connector, a netlink socket that announces each `exec`. The layouts are those of
//! `linux/connector.h` and `linux/cn_proc.h`.
//!
//! Two calls go straight to libc: nix doesn't list this protocol, and can't set a scheduling policy.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::errno::Errno;
use nix::sys::socket::{MsgFlags, NetlinkAddr, bind, recv, send};

/// These are CN_IDX_PROC, which is also the multicast group, and CN_VAL_PROC.
const PROC_ID: [u32; 2] = [1, 1];
const LISTEN: u32 = 1;
const EVENT_EXEC: u32 = 2;
/// An event follows a netlink header of 16 bytes, and a connector header of 20.
const EVENT_OFFSET: usize = 36;
/// In an event, the kind, the CPU, the time and the thread's id come first.
const PID_OFFSET: usize = EVENT_OFFSET + 20;

pub struct Connector(OwnedFd);

impl Connector {
    pub fn open() -> io::Result<Self> {
        let kind = libc::SOCK_DGRAM | libc::SOCK_CLOEXEC;
        // SAFETY: `socket` takes no pointers.
        let raw = Errno::result(unsafe { libc::socket(libc::AF_NETLINK, kind, libc::NETLINK_CONNECTOR) })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        let socket = unsafe { OwnedFd::from_raw_fd(raw) };
        bind(raw, &NetlinkAddr::new(0, PROC_ID[0]))?;
        // The 16-bit type and length each share a little-endian word with flags, which are zero.
        let data_len = size_of_val(&LISTEN) as u32;
        let netlink_header = [EVENT_OFFSET as u32 + data_len, libc::NLMSG_DONE as u32, 0, 0];
        let connector_header = [PROC_ID[0], PROC_ID[1], 0, 0, data_len];
        let words = netlink_header.into_iter().chain(connector_header).chain([LISTEN]);
        send(raw, &words.flat_map(u32::to_le_bytes).collect::<Vec<u8>>(), MsgFlags::empty())?;
        Ok(Self(socket))
    }

    /// Waits for a process to run a program, and returns its pid. `None` means that the kernel has dropped events.
    pub fn next_exec(&self) -> Option<u32> {
        let mut message = [0; 128];
        loop {
            let len = match recv(self.0.as_raw_fd(), &mut message, MsgFlags::empty()) {
                Err(Errno::EINTR) => continue,
                received => received.ok()?,
            };
            let word = |at: usize| Some(u32::from_le_bytes(*message[..len].get(at..)?.first_chunk()?));
            if word(EVENT_OFFSET) == Some(EVENT_EXEC) {
                return word(PID_OFFSET);
            }
        }
    }
}

/// Gives this thread real-time priority, so that it reads a short-lived process's arguments before that ends.
pub fn run_ahead_of_others() {
    // SAFETY: the structure holds only integers.
    let mut priority: libc::sched_param = unsafe { std::mem::zeroed() };
    priority.sched_priority = 1;
    // SAFETY: the pointer is valid for the call, which only reads it.
    unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &priority) };
}
