//! Opens and resizes pseudo-terminals.
//!
//! portable-pty's `CommandBuilder` must stay unused here. It calls `getpwuid`, for which a static glibc
//! would load the image's NSS libraries.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Mutex, PoisonError};

use airlock_protocol::guest::TerminalSize;
use nix::sys::termios::{InputFlags, SetArg, tcgetattr, tcsetattr};
use portable_pty::{MasterPty, PtySize, native_pty_system};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer};

/// The handle that resizes a terminal. It has a lock only because `MasterPty` is not `Sync`.
pub struct Terminal(Mutex<Box<dyn MasterPty + Send>>);

/// A new terminal, with a close-on-exec descriptor for each of its ends.
pub struct Pty {
    pub terminal: Terminal,
    pub master: OwnedFd,
    pub slave: OwnedFd,
}

pub fn open(size: TerminalSize) -> io::Result<Pty> {
    let pair = native_pty_system().openpty(pty_size(size)).map_err(to_io_error)?;
    let master = pair.master.as_raw_fd().ok_or(io::ErrorKind::Unsupported)?;
    // SAFETY: `pair.master` keeps the descriptor open for longer than this borrow.
    let master = unsafe { BorrowedFd::borrow_raw(master) }.try_clone_to_owned()?;
    // portable-pty doesn't expose its slave's descriptor, so the slave is opened a second time.
    let slave = ioctl_tiocgptpeer(&master, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
    let mut modes = tcgetattr(&slave)?;
    modes.input_flags |= InputFlags::IUTF8;
    tcsetattr(&slave, SetArg::TCSANOW, &modes)?;
    Ok(Pty { terminal: Terminal(Mutex::new(pair.master)), master, slave })
}

impl Terminal {
    pub fn resize(&self, size: TerminalSize) -> io::Result<()> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).resize(pty_size(size)).map_err(to_io_error)
    }
}

fn pty_size(size: TerminalSize) -> PtySize {
    let clamp = |cells: u32| u16::try_from(cells).unwrap_or(u16::MAX);
    PtySize { rows: clamp(size.rows), cols: clamp(size.columns), pixel_width: 0, pixel_height: 0 }
}

/// Recovers the errno, which decides a `Failure`'s kind. portable-pty keeps it only in its message.
fn to_io_error(error: anyhow::Error) -> io::Error {
    let message = error.to_string();
    let errno = message.split_once("Os { code: ").and_then(|(_, rest)| rest.split_once(',')?.0.parse().ok());
    errno.map_or_else(|| io::Error::other(message), io::Error::from_raw_os_error)
}

#[cfg(test)]
mod tests {
    use nix::fcntl::{FcntlArg, fcntl};
    use rustix::termios::{self, InputModes};

    use super::*;

    #[test]
    fn a_terminal_has_the_default_modes_with_utf8_and_closes_on_exec() {
        let pty = open(TerminalSize { rows: 24, columns: 80 }).unwrap();
        let untouched = rustix::pty::openpt(OpenptFlags::RDWR | OpenptFlags::NOCTTY).unwrap();
        let mut expected = termios::tcgetattr(untouched).unwrap();
        expected.input_modes |= InputModes::IUTF8;
        assert_eq!(format!("{:?}", termios::tcgetattr(&pty.slave).unwrap()), format!("{expected:?}"));
        for fd in [&pty.master, &pty.slave] {
            assert_eq!(fcntl(fd, FcntlArg::F_GETFD), Ok(libc::FD_CLOEXEC));
        }
    }

    #[test]
    fn the_slave_sees_each_size() {
        let pty = open(TerminalSize { rows: 24, columns: 80 }).unwrap();
        let size = || termios::tcgetwinsize(&pty.slave).map(|size| (size.ws_row, size.ws_col)).unwrap();
        assert_eq!(size(), (24, 80));
        pty.terminal.resize(TerminalSize { rows: 40, columns: 1 << 20 }).unwrap();
        assert_eq!(size(), (40, u16::MAX));
    }

    #[test]
    fn an_errno_is_recovered_from_its_message() {
        let error = anyhow::anyhow!("failed to openpty: {:?}", io::Error::from_raw_os_error(libc::ENOSPC));
        assert_eq!(to_io_error(error).raw_os_error(), Some(libc::ENOSPC));
    }
}
