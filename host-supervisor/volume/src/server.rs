//! Reads a guest's requests from a job, and sends the replies back, one at a time and within its rates.

use std::io;
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Instant;

use airlock_common::error::{Context, Result};
use airlock_common::fence::Fence;
use airlock_common::job::Job;
use airlock_common::token_bucket::{Rate, TokenBucket};
use airlock_protocol::framing::{self, Decoder};
use airlock_protocol::volume::Request;
use bytes::Bytes;
use prost::Message;
use tokio::sync::oneshot;

use crate::session::{Export, Session};

/// Each is for one second. Zero means no limit.
#[derive(Clone, Copy)]
pub struct Rates {
    pub bytes: u64,
    pub requests: u64,
}

struct Limiter {
    rate: Rate,
    bucket: TokenBucket,
}

impl Limiter {
    fn new(per_second: u64) -> Self {
        Self { rate: Rate { per_second, burst: per_second / 10 }, bucket: TokenBucket::default() }
    }

    async fn take(&mut self, tokens: usize) {
        let wait = self.bucket.reserve(self.rate, tokens as u64, Instant::now());
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
    }
}

/// It has a thread of its own, so a file system that hangs holds up no other sandbox. Nobody waits for that thread.
pub struct Server {
    thread: mpsc::Sender<(Request, oneshot::Sender<Bytes>)>,
    bytes: Limiter,
    requests: Limiter,
    fence: Fence,
}

impl Server {
    /// `journal` names a file that must last for as long as the guest may repeat a request.
    pub fn start(exports: Vec<Export>, journal: PathBuf, rates: Rates, fence: Fence) -> io::Result<Self> {
        let (thread, requests) = mpsc::channel::<(Request, oneshot::Sender<Bytes>)>();
        std::thread::Builder::new().name("volumes".into()).spawn(move || {
            let mut session = Session::new(exports, &journal);
            for (request, reply) in requests {
                let _ = reply.send(framing::encode(&session.answer(request)));
            }
        })?;
        Ok(Self { thread, bytes: Limiter::new(rates.bytes), requests: Limiter::new(rates.requests), fence })
    }

    /// Returns when the job ends.
    pub async fn serve(&mut self, job: Job) -> Result<()> {
        let (mut job, mut replies) = job.with_input()?;
        let mut decoder = Decoder::default();
        while let Some(chunk) = job.next_data().await? {
            decoder.feed(chunk);
            while let Some(request) = decoder.decode::<Request>().context("reading a request for a volume")? {
                replies.send(self.answer(request).await?).await?;
            }
        }
        Ok(())
    }

    async fn answer(&mut self, request: Request) -> Result<Bytes> {
        self.requests.take(1).await;
        self.bytes.take(request.encoded_len()).await;
        // A node without its lease may have lost the sandbox to another, which writes to the same files.
        self.fence.opened().await;
        let (reply, answered) = oneshot::channel();
        let _ = self.thread.send((request, reply));
        let reply = answered.await.context("the thread for its volumes has failed")?;
        self.bytes.take(reply.len()).await;
        Ok(reply)
    }
}
