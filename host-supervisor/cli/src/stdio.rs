//! The CLI's own stdin and stdout. They block, so they are used from other threads.

use std::io;
use std::os::fd::BorrowedFd;

use airlock_protocol::CHUNK;
use bytes::Bytes;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// Retries `io` until it succeeds, since the parent process may have left `fd` non-blocking.
fn retry_io<T>(
    fd: BorrowedFd<'_>,
    event: PollFlags,
    mut io: impl FnMut() -> Result<T, Errno>,
) -> io::Result<T> {
    loop {
        match io() {
            Err(Errno::AGAIN) => drop(poll(&mut [PollFd::new(&fd, event)], None)),
            Err(Errno::INTR) => {}
            result => return Ok(result?),
        }
    }
}

/// Returns no bytes at the end of input.
pub async fn read() -> io::Result<Bytes> {
    tokio::task::spawn_blocking(|| {
        let stdin = rustix::stdio::stdin();
        let mut data = Vec::with_capacity(CHUNK);
        retry_io(stdin, PollFlags::IN, || {
            rustix::io::read(stdin, rustix::buffer::spare_capacity(&mut data))
        })?;
        Ok(data.into())
    })
    .await?
}

pub async fn write(stderr: bool, data: Bytes) -> io::Result<()> {
    tokio::task::spawn_blocking(move || {
        let fd = if stderr { rustix::stdio::stderr() } else { rustix::stdio::stdout() };
        let mut rest = &data[..];
        while !rest.is_empty() {
            rest = &rest[retry_io(fd, PollFlags::OUT, || rustix::io::write(fd, rest))?..];
        }
        Ok(())
    })
    .await?
}
