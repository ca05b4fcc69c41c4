//! Serves one attachment for as long as one link lasts.

use std::sync::Arc;
use std::time::Duration;

use airlock_protocol::guest::{Done, Empty, Failure, Open, Opened, from_job, to_job};
use tokio::sync::mpsc;

use super::handle::Job;
use super::state::State;
use super::stream::{Event, Requests};
use super::table::Jobs;

/// After a dropped link, an attachment holds its unacknowledged output for this long.
const REATTACH_TIMEOUT_SECS: u32 = 120;

/// A session is one attachment on one link. It tracks what has been sent there.
pub struct Session {
    job: Arc<Job>,
    attachment: String,
    generation: u64,
    unsent_opened: Option<Opened>,
    next_output: u64,
    input_acked: u64,
    sent_output_end: bool,
    sent_done: bool,
}

impl Session {
    pub fn open(job: Arc<Job>, open: Open) -> Result<Self, Failure> {
        let mut attached = Err(Failure::default());
        job.state.send_modify(|state| attached = state.attach(&open));
        let (generation, opened) = attached?;
        Ok(Self {
            job,
            attachment: open.attachment,
            generation,
            next_output: opened.offset,
            unsent_opened: Some(opened),
            input_acked: 0,
            sent_output_end: false,
            sent_done: false,
        })
    }

    pub async fn serve(mut self, jobs: &Jobs, mut requests: Requests, events: mpsc::Sender<Event>) {
        let job = self.job.clone();
        let attachment = self.attachment.clone();
        let generation = self.generation;
        let detached = tokio::select! {
            biased;
            detached = receive(&job, &attachment, &mut requests) => detached,
            () = self.send(&events) => false,
        };
        if !detached {
            let _ = events.try_send(Err("the attachment has moved to another link"));
            drop((requests, events));
            let mut changes = job.state.subscribe();
            // The wait is in one-second steps, so a clock jump after a snapshot uses up only one.
            for _ in 0..REATTACH_TIMEOUT_SECS {
                let resumed = changes.wait_for(|state| !self.is_current(state));
                if tokio::time::timeout(Duration::from_secs(1), resumed).await.is_ok() {
                    break;
                }
            }
        }
        jobs.detach(&job, |id, newest| id == attachment && newest == generation);
    }

    fn is_current(&self, state: &State) -> bool {
        state.attachments.get(&self.attachment).is_some_and(|known| known.generation == self.generation)
    }

    /// Returns when the link drops, or a newer session takes over the attachment.
    async fn send(&mut self, events: &mpsc::Sender<Event>) {
        let mut changes = self.job.state.subscribe();
        loop {
            let message = {
                let state = changes.borrow_and_update();
                if !self.is_current(&state) {
                    return;
                }
                self.next_message(&state)
            };
            let alive = match message {
                Some(message) => events.send(Ok(message.into())).await.is_ok(),
                None => changes.changed().await.is_ok(),
            };
            if !alive {
                return;
            }
        }
    }

    fn next_message(&mut self, state: &State) -> Option<from_job::Message> {
        if let Some(pid) = state.pid {
            if let Some(opened) = self.unsent_opened.take() {
                let terminal = self.job.process.as_ref().is_some_and(|process| process.terminal);
                return Some(from_job::Message::Opened(Opened {
                    pid,
                    terminal,
                    window: state.window as u32,
                    input_ended: state.input_ended,
                    ..opened
                }));
            }
            let input_end = state.attachments.get(&self.attachment)?.input_end;
            if input_end >= self.input_acked + state.min_input_ack() && state.has_input_room() {
                self.input_acked = input_end;
                return Some(from_job::Message::InputAck(input_end));
            }
            if let Some(output) = state.log.read(self.next_output) {
                self.next_output += output.data.len() as u64;
                return Some(from_job::Message::Output(output));
            }
            if state.output_ended && !std::mem::replace(&mut self.sent_output_end, true) {
                return Some(from_job::Message::OutputEnd(Empty {}));
            }
        }
        let done = state.done.as_ref().filter(|_| !self.sent_done)?;
        self.sent_done = true;
        Some(from_job::Message::Done(done.clone()))
    }
}

/// Returns true if the host sent `leave`, and false if the link dropped.
async fn receive(job: &Job, attachment: &str, requests: &mut Requests) -> bool {
    while let Some(request) = requests.next().await {
        match request.message {
            Some(to_job::Message::Input(input)) => {
                job.state.send_modify(|state| state.accept_input(attachment, input))
            }
            Some(to_job::Message::Ack(offset)) => {
                job.state.send_modify(|state| state.ack_output(attachment, offset))
            }
            Some(to_job::Message::Leave(_)) => return true,
            Some(to_job::Message::Open(_)) | None => {}
        }
    }
    false
}

pub async fn reject(events: &mpsc::Sender<Event>, failure: Failure) {
    let done = Done { failure: Some(failure), exit: None };
    let _ = events.send(Ok(from_job::Message::Done(done).into())).await;
}
