//! Carries one attachment between a client and a guest, over as many links as it takes.
//!
//! Output stays in the guest until the client acknowledges it. Input stays here until the guest does.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use airlock_common::error::{Error, Result, error};
use airlock_common::job::{self, EVENT_QUEUE, Job};
use airlock_common::locks::lock;
use airlock_protocol::guest::{Done, Empty, FromJob, Open, ToJob, from_job, to_job, work};
use tokio::sync::{Notify, mpsc};
use tokio_stream::wrappers::ReceiverStream;
use tokio_stream::{Stream, StreamExt};
use tonic::{Code, Status};

use super::link::{CALL_DEADLINE, Caller, Guest, RETRY_DEADLINE, Retries};
use super::position::{Position, protocol_error};
use crate::history::TrackedJob;

/// An honest agent repeats itself only when a link is new.
const MAX_IDLE_MESSAGES: u32 = 100_000;
const OPEN_DEADLINE: Duration = if cfg!(test) { Duration::from_secs(2) } else { CALL_DEADLINE };

type Events = mpsc::Sender<Result<FromJob>>;

impl Guest {
    /// Starts a job for the supervisor's own use.
    pub async fn start(self: &Arc<Self>, work: work::Kind) -> Result<Job> {
        self.open(job::open_request(work)).await
    }

    pub async fn open(self: &Arc<Self>, open: Open) -> Result<Job> {
        let guest = self.clone();
        let (requests, queued) = job::requests();
        let (events, stream) = mpsc::channel(EVENT_QUEUE);
        tokio::spawn(async move { relay(&guest, open, queued, events).await });
        Job::new(requests, ReceiverStream::new(stream)).await
    }
}

/// Runs until the client leaves or the guest is gone. An error is sent as the last event.
pub async fn relay(
    guest: &Guest,
    open: Open,
    mut requests: impl Stream<Item = ToJob> + Unpin,
    events: Events,
) {
    lock(&guest.rest).interrupt();
    let tracked = Mutex::new(guest.recorder.get().and_then(|recorder| recorder.track(&open)));
    let caller = match open.work.as_ref().and_then(|work| work.kind.as_ref()) {
        Some(work::Kind::Volumes(_)) => Caller::Volumes,
        _ => Caller::User,
    };
    let relay =
        Relay { caller, position: Mutex::new(Position::new(open)), tracked, events, done: Notify::new() };
    let relaying = async {
        let mut retries = Retries::new(RETRY_DEADLINE);
        loop {
            match relay.over_one_link(guest, &mut retries, &mut requests).await {
                Ok(()) => return Ok(()),
                Err(Stop::Fatal(error)) => return Err(error),
                Err(Stop::Broken(cause)) => {
                    if std::mem::take(&mut relay.position().guest_has_spoken) {
                        retries = Retries::new(RETRY_DEADLINE);
                    }
                    retries.after(&cause).await?;
                }
            }
        }
    };
    let never_opened = async {
        tokio::time::sleep(OPEN_DEADLINE).await;
        relay.position().output.is_none().then(|| protocol_error("it never said that the job began"))
    };
    let outcome = tokio::select! {
        biased;
        reason = guest.closed() => Err(reason),
        Some(reason) = never_opened => Err(reason),
        outcome = relaying => outcome,
    };
    relay.record_end(None);
    let finished = relay.position().done;
    if let (Err(error), false) = (outcome, finished) {
        let _ = relay.events.send(Err(error)).await;
    }
}

enum Stop {
    Broken(Status),
    Fatal(Error),
}

impl From<Status> for Stop {
    fn from(cause: Status) -> Self {
        match cause.code() {
            Code::OutOfRange => Self::Fatal(protocol_error("a message is too large")),
            _ => Self::Broken(cause),
        }
    }
}

struct Relay {
    caller: Caller,
    position: Mutex<Position>,
    tracked: Mutex<Option<TrackedJob>>,
    events: Events,
    done: Notify,
}

impl Relay {
    fn position(&self) -> MutexGuard<'_, Position> {
        lock(&self.position)
    }

    fn record_end(&self, done: Option<&Done>) {
        if let Some(tracked) = lock(&self.tracked).take() {
            tracked.finish(done, self.position().bytes_moved());
        }
    }

    async fn over_one_link(
        &self,
        guest: &Guest,
        retries: &mut Retries,
        requests: &mut (impl Stream<Item = ToJob> + Unpin),
    ) -> Result<(), Stop> {
        let mut client = guest.client(self.caller, retries).await.map_err(Stop::Broken)?;
        let (to_guest, queued) = mpsc::channel(16);
        let handshake = tokio_stream::iter(self.position().handshake()).map(ToJob::from);
        let from_guest = async {
            let call = client.attach(handshake.chain(ReceiverStream::new(queued)));
            let mut messages = call.await.map_err(Stop::Broken)?.into_inner();
            while let Some(message) = messages.message().await.map_err(Stop::from)? {
                self.deliver(message).await.map_err(Stop::Fatal)?;
            }
            let position = self.position();
            if position.done || position.leaving {
                Ok(())
            } else {
                Err(Stop::Broken(Status::aborted("the stream ended early")))
            }
        };
        let from_client = async {
            while !self.position().leaving {
                let message = self.next_request(requests).await;
                self.position().client_sent(&message).map_err(Stop::Fatal)?;
                // If this link is gone, the next one's handshake carries the message.
                let _ = to_guest.send(message.into()).await;
            }
            tokio::time::sleep(RETRY_DEADLINE).await;
            Err(Stop::Fatal(error!(Unavailable, "the sandbox's agent did not confirm the detach")))
        };
        tokio::select! {
            outcome = from_guest => outcome,
            outcome = from_client => outcome,
        }
    }

    /// A client that has closed its half still reads, until the job is done or it hangs up.
    async fn next_request(&self, requests: &mut (impl Stream<Item = ToJob> + Unpin)) -> to_job::Message {
        while let Some(request) = requests.next().await {
            if let Some(message) = request.message {
                return message;
            }
        }
        if !self.position().done {
            tokio::select! {
                () = self.events.closed() => {}
                () = self.done.notified() => {}
            }
        }
        to_job::Message::Leave(Empty {})
    }

    async fn deliver(&self, message: FromJob) -> Result<()> {
        if let Some(from_job::Message::Done(done)) = &message.message {
            self.record_end(Some(done));
        }
        let message = {
            let mut position = self.position();
            let fresh = message.message.map(|message| position.guest_sent(message)).transpose()?.flatten();
            position.idle_messages = if fresh.is_some() { 0 } else { position.idle_messages + 1 };
            match fresh {
                Some(message) => message,
                None if position.idle_messages < MAX_IDLE_MESSAGES => return Ok(()),
                None => return Err(protocol_error("messages without end that say nothing")),
            }
        };
        let done = matches!(message, from_job::Message::Done(_));
        let _ = self.events.send(Ok(message.into())).await;
        if done {
            self.done.notify_one();
        }
        Ok(())
    }
}
