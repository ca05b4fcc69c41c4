//! The client's end of an attachment: it keeps both windows, so that neither side buffers without bound.

use std::time::Duration;

use airlock_protocol::guest::{self, Empty, FromJob, Open, Opened, Output, ToJob, from_job, to_job};
use airlock_protocol::{CHUNK, WINDOW, window};
use bytes::{Buf, Bytes, BytesMut};
use tokio::sync::{mpsc, watch};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tokio_stream::{Stream, StreamExt};

use crate::error::{Result, error, from_failure, unexpected};
use crate::ids;

/// The window bounds the bytes in a queue of a job's events. It is long so that a client that has stopped
/// reading does not also stop the relay from reconnecting.
pub const EVENT_QUEUE: usize = 16_384;
/// The id of the web console's shell starts with this.
pub const CONSOLE_SHELL: &str = "console-";
/// Output is acknowledged when this part of the window has been read, or when no more has come for a moment.
const ACK_DIVISOR: u64 = 4;
const ACK_DELAY: Duration = Duration::from_millis(50);

#[derive(Clone, Debug)]
pub struct Requests(mpsc::UnboundedSender<ToJob>);

impl Requests {
    /// A failure to send shows up as the end of the events.
    fn send(&self, message: to_job::Message) {
        let _ = self.0.send(message.into());
    }
}

/// What a job will say after its `Open`. The input window bounds this queue.
pub fn requests() -> (Requests, UnboundedReceiverStream<ToJob>) {
    let (requests, queued) = mpsc::unbounded_channel();
    (Requests(requests), queued.into())
}

pub fn open_request(work: guest::work::Kind) -> Open {
    Open {
        job: ids::new(),
        attachment: ids::new(),
        work: Some(guest::Work { kind: Some(work) }),
        ..Open::default()
    }
}

pub enum Item {
    Output(Output),
    OutputEnd,
    /// A process gives its result. Any other job has simply succeeded.
    Done(Option<guest::Exit>),
}

#[derive(Debug)]
pub struct Job {
    pub opened: Opened,
    pub input: Option<Input>,
    requests: Requests,
    events: mpsc::Receiver<Result<from_job::Message>>,
    /// The end of the output that `next` has handed out.
    delivered: u64,
    acked: u64,
}

impl Job {
    pub fn with_input(mut self) -> Result<(Self, Input)> {
        let input = self.input.take().ok_or_else(unexpected)?;
        Ok((self, input))
    }

    /// The next output of a job that is not a process, or `None` once it has succeeded.
    pub async fn next_data(&mut self) -> Result<Option<Bytes>> {
        match self.next().await? {
            Item::Output(output) => Ok(Some(output.data)),
            Item::Done(_) => Ok(None),
            Item::OutputEnd => Err(unexpected()),
        }
    }

    /// Waits for the result of a job that has little or nothing more to say.
    pub async fn finished(&mut self) -> Result<()> {
        let limit = self.delivered.saturating_add(WINDOW as u64);
        while self.next_data().await?.is_some() {
            if self.delivered > limit {
                return Err(unexpected());
            }
        }
        Ok(())
    }

    /// Returns once the job has started.
    pub async fn new(
        requests: Requests,
        stream: impl Stream<Item = Result<FromJob>> + Send + Unpin + 'static,
    ) -> Result<Self> {
        let (event_sender, events) = mpsc::channel(EVENT_QUEUE);
        let (input_acks, acked) = watch::channel(0);
        tokio::spawn(demultiplex(stream, event_sender, input_acks));

        let mut job =
            Self { opened: Opened::default(), input: None, requests, events, delivered: 0, acked: 0 };
        let from_job::Message::Opened(opened) = job.receive().await? else { return Err(unexpected()) };
        let window = window(opened.window) as u64;
        job.input = Some(Input { requests: job.requests.clone(), acked, sent: 0, window });
        job.opened = opened;
        job.delivered = opened.offset;
        job.acked = opened.offset;
        Ok(job)
    }

    async fn receive(&mut self) -> Result<from_job::Message> {
        match self.events.recv().await.unwrap_or_else(|| Err(error!(Unavailable, "the job has ended")))? {
            from_job::Message::Done(guest::Done { failure: Some(failure), .. }) => Err(from_failure(failure)),
            message => Ok(message),
        }
    }

    /// Asking for more is what marks the output so far as read. It is safe to cancel.
    pub async fn next(&mut self) -> Result<Item> {
        if self.delivered - self.acked >= window(self.opened.window) as u64 / ACK_DIVISOR {
            self.ack();
        }
        let message = loop {
            let unacked = self.delivered > self.acked;
            tokio::select! {
                biased;
                message = self.receive() => break message?,
                () = tokio::time::sleep(ACK_DELAY), if unacked => self.ack(),
            }
        };
        match message {
            from_job::Message::Output(output) => {
                self.delivered += output.data.len() as u64;
                Ok(Item::Output(output))
            }
            from_job::Message::OutputEnd(_) => Ok(Item::OutputEnd),
            from_job::Message::Done(done) => {
                self.ack_and_leave();
                Ok(Item::Done(done.exit))
            }
            from_job::Message::Opened(_) | from_job::Message::InputAck(_) => Err(unexpected()),
        }
    }

    fn ack(&mut self) {
        self.acked = self.delivered;
        self.requests.send(to_job::Message::Ack(self.acked));
    }

    fn ack_and_leave(&mut self) {
        self.ack();
        self.requests.send(to_job::Message::Leave(Empty {}));
    }

    /// Returns once the agent knows how much was read.
    pub async fn leave(mut self) -> Result<()> {
        self.ack_and_leave();
        while let Some(event) = self.events.recv().await {
            event?;
        }
        Ok(())
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.requests.send(to_job::Message::Leave(Empty {}));
    }
}

/// A job whose output is length-delimited messages.
#[derive(Debug)]
pub struct Records {
    job: Job,
    unread: BytesMut,
}

impl Records {
    /// Room for two paths of the greatest length.
    const MAX_RECORD: usize = 64 << 10;

    pub fn new(job: Job) -> Self {
        Self { job, unread: BytesMut::new() }
    }

    pub fn bytes_read(&self) -> u64 {
        self.job.delivered
    }

    pub async fn next<M: prost::Message + Default>(&mut self) -> Result<Option<M>> {
        loop {
            let mut rest = &self.unread[..];
            if let Some(record) =
                prost::decode_length_delimiter(&mut rest).ok().and_then(|len| rest.get(..len))
            {
                let message = M::decode(record);
                let used = self.unread.len() - rest.len() + record.len();
                self.unread.advance(used);
                return message.map(Some).map_err(|_| unexpected());
            }
            match self.job.next_data().await? {
                Some(data) if self.unread.len() <= Self::MAX_RECORD => self.unread.extend_from_slice(&data),
                None if self.unread.is_empty() => return Ok(None),
                _ => return Err(unexpected()),
            }
        }
    }
}

/// Keeps input flowing even while nobody asks for output.
async fn demultiplex(
    mut stream: impl Stream<Item = Result<FromJob>> + Unpin,
    events: mpsc::Sender<Result<from_job::Message>>,
    input_acks: watch::Sender<u64>,
) {
    let mut input_acks = Some(input_acks);
    while let Some(event) = stream.next().await {
        match event.map(|event| event.message).transpose() {
            Some(Ok(from_job::Message::InputAck(offset))) => {
                if let Some(acks) = &input_acks {
                    acks.send_replace(offset);
                }
            }
            Some(event) => {
                input_acks.take_if(|_| matches!(event, Ok(from_job::Message::Done(_))));
                let _ = events.send(event).await;
            }
            None => {}
        }
    }
}

/// A process's stdin. Dropping it leaves stdin open; [`close`](Self::close) ends it.
#[derive(Debug)]
pub struct Input {
    requests: Requests,
    acked: watch::Receiver<u64>,
    sent: u64,
    window: u64,
}

impl Input {
    /// Waits while the process is more than a buffer behind. Fails once the process has ended.
    pub async fn write(&mut self, data: impl Into<Vec<u8>>) -> Result<()> {
        self.send(data.into().into()).await
    }

    #[doc(hidden)]
    pub async fn send(&mut self, mut data: Bytes) -> Result<()> {
        while !data.is_empty() {
            let data = data.split_to(data.len().min(CHUNK));
            let end = self.sent + data.len() as u64;
            let open = self.acked.has_changed().is_ok()
                && self.acked.wait_for(|&acked| end - acked <= self.window).await.is_ok();
            if !open {
                return Err(error!(Refused, "the process has ended, or can't be reached"));
            }
            self.requests.send(to_job::Message::Input(guest::Input { offset: self.sent, data, end: false }));
            self.sent = end;
        }
        Ok(())
    }

    /// Waits until the guest has all that was written. A job with a wider window than the usual may never say so.
    #[doc(hidden)]
    pub async fn flush(&mut self) -> Result<()> {
        let sent = self.sent;
        self.acked
            .wait_for(|&acked| acked >= sent)
            .await
            .map(drop)
            .map_err(|_| error!(Refused, "the process has ended"))
    }

    /// This is false once the job is over, or can't be reached.
    #[doc(hidden)]
    pub fn is_open(&self) -> bool {
        self.acked.has_changed().is_ok()
    }

    /// Ends the input, after all that was written.
    pub fn close(self) {
        self.requests.send(to_job::Message::Input(guest::Input {
            offset: self.sent,
            data: Bytes::new(),
            end: true,
        }));
    }
}
