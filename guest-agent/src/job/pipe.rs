//! Adapts a job's input and output to blocking `Read` and `Write`.

use std::io::{self, Read, Write};
use std::sync::Arc;

use airlock_protocol::CHUNK;
use bytes::{Buf, Bytes};
use tokio::runtime::Handle;

use super::handle::Job;

pub struct Pipe {
    pub job: Arc<Job>,
    pub runtime: Handle,
    unread: Bytes,
}

impl Pipe {
    pub fn new(job: Arc<Job>) -> Self {
        Self { job, runtime: Handle::current(), unread: Bytes::new() }
    }

    pub fn receive(&mut self) -> io::Result<Option<Bytes>> {
        self.runtime.block_on(self.job.read())
    }

    pub fn send(&mut self, data: Bytes) -> io::Result<()> {
        self.runtime.block_on(self.job.write(false, data))
    }

    /// Fails if the job is cancelled first.
    pub fn wait_for<T>(&self, event: impl Future<Output = T>) -> io::Result<T> {
        self.runtime.block_on(self.job.until_cancelled(event))
    }
}

impl Read for Pipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.unread.is_empty() {
            self.unread = self.receive()?.unwrap_or_default();
        }
        let len = self.unread.len().min(buffer.len());
        self.unread.copy_to_slice(&mut buffer[..len]);
        Ok(len)
    }
}

impl Write for Pipe {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        let len = data.len().min(CHUNK);
        self.send(Bytes::copy_from_slice(&data[..len])).map(|()| len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
