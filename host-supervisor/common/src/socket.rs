//! Unix sockets at paths of any length. An address holds only 108 bytes, so these go by descriptor.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use rustix::fs::{FileType, Mode, OFlags, fstat, open};
use tokio::net::UnixStream;

fn short_path(fd: &OwnedFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_raw_fd()).into()
}

pub fn bind(path: &Path) -> io::Result<UnixListener> {
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    let folder = open(folder, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    UnixListener::bind(short_path(&folder).join(name))
}

/// Follows no link at `path`, which a VMM could have aimed at some other socket of the host.
pub async fn connect(path: &Path) -> io::Result<UnixStream> {
    let socket = open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())?;
    if FileType::from_raw_mode(fstat(&socket)?.st_mode) != FileType::Socket {
        return Err(io::Error::other("it is not a socket"));
    }
    UnixStream::connect(short_path(&socket)).await
}
