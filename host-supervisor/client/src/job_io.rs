//! Adapts a job's input and output to blocking `Write` and `Read`, for use off the async threads.

use std::io::{self, Read, Write};
use std::time::Duration;

use airlock_common::error::Result;
use airlock_common::job::{Input, Job};
use airlock_protocol::CHUNK;
use bytes::{Buf, Bytes};
use tokio::runtime::Handle;

/// This sends whole chunks, and the rest when it is flushed.
pub struct JobWriter {
    input: Input,
    runtime: Handle,
    timeout: Duration,
    unsent: Vec<u8>,
    is_refused: bool,
}

impl JobWriter {
    /// The guest has `timeout` to take each chunk.
    pub fn new(input: Input, runtime: Handle, timeout: Option<Duration>) -> Self {
        let timeout = timeout.unwrap_or(Duration::MAX);
        Self { input, runtime, timeout, unsent: Vec::with_capacity(CHUNK), is_refused: false }
    }

    /// Ends the input, unless the sender itself failed. If the guest stopped listening, the job's result says why.
    pub fn finish(self, sent: Result<()>) -> Result<()> {
        if !self.is_refused {
            sent?;
        }
        self.input.close();
        Ok(())
    }
}

impl Write for JobWriter {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        if self.unsent.len() == CHUNK {
            self.flush()?;
        }
        let len = data.len().min(CHUNK - self.unsent.len());
        self.unsent.extend_from_slice(&data[..len]);
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        let data = std::mem::replace(&mut self.unsent, Vec::with_capacity(CHUNK));
        let sent =
            self.runtime.block_on(async { tokio::time::timeout(self.timeout, self.input.write(data)).await });
        sent?.inspect_err(|_| self.is_refused = true).map_err(io::Error::other)
    }
}

/// This reads a job's output.
pub struct JobReader {
    job: Job,
    runtime: Handle,
    unread: Bytes,
    end: Option<Result<()>>,
}

impl JobReader {
    /// The job must not be a process.
    pub fn new(job: Job, runtime: Handle) -> Self {
        Self { job, runtime, unread: Bytes::new(), end: None }
    }

    /// A failure in the guest explains the receiver's, and only the guest's result shows that the output was whole.
    pub fn finish(mut self, received: Result<()>) -> Result<()> {
        match self.end.take() {
            Some(end) => end.and(received),
            None => received.and_then(|()| self.runtime.block_on(self.job.finished())),
        }
    }
}

impl Read for JobReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() && self.end.is_none() {
            match self.runtime.block_on(self.job.next_data()) {
                Ok(Some(data)) => self.unread = data,
                end => self.end = Some(end.map(drop)),
            }
        }
        let len = self.unread.len().min(buffer.len());
        self.unread.copy_to_slice(&mut buffer[..len]);
        Ok(len)
    }
}
