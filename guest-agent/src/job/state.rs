//! Holds one job's state, and the rules for its input and output. No I/O happens here.

use std::collections::{HashMap, VecDeque};

use airlock_protocol::guest::failure::Kind;
use airlock_protocol::guest::{Done, Failure, Input, Open, Opened};
use airlock_protocol::{CHUNK, WINDOW};
use bytes::Bytes;

use super::log::OutputLog;

const MAX_ATTACHMENTS: usize = 64;

/// An attachment is one client's position in a job's input and output. It outlives its link.
pub struct Attachment {
    /// This grows with each re-attach, so that an older session can tell that it is stale.
    pub generation: u64,
    acked: u64,
    is_observer: bool,
    /// An orphan's supervisor has died. It holds the output for whoever attaches next.
    pub orphaned: bool,
    pub input_end: u64,
}

pub struct State {
    pub window: usize,
    pub log: OutputLog,
    pub attachments: HashMap<String, Attachment>,
    /// No reader has acknowledged output from this offset on. Observers don't count.
    first_unread: u64,
    input: VecDeque<Bytes>,
    queued_bytes: usize,
    pub input_ended: bool,
    pub output_ended: bool,
    /// This is `None` until the job starts, and zero for a job that is not a process.
    pub pid: Option<u32>,
    pub done: Option<Done>,
    pub cancelled: bool,
}

impl State {
    pub fn new(window: usize) -> Self {
        Self {
            window,
            log: OutputLog::new(window),
            attachments: HashMap::new(),
            first_unread: 0,
            input: VecDeque::new(),
            queued_bytes: 0,
            input_ended: false,
            output_ended: false,
            pid: None,
            done: None,
            cancelled: false,
        }
    }

    /// Adds or resumes an attachment. Returns its generation, and where its output begins.
    pub fn attach(&mut self, open: &Open) -> Result<(u64, Opened), Failure> {
        if !self.attachments.contains_key(&open.attachment) {
            if open.resume {
                return Err(Failure::new(
                    Kind::NotFound,
                    "the link was down too long, and the job went on without us",
                ));
            }
            if self.attachments.len() >= MAX_ATTACHMENTS {
                let message = format!("the process has {MAX_ATTACHMENTS} readers already; detach one");
                return Err(Failure::new(Kind::LimitReached, message));
            }
        }
        self.attachments.retain(|_, attachment| open.observe || !attachment.orphaned);
        let requested = open.offset.unwrap_or(self.first_unread).min(self.log.end());
        let offset = requested.max(self.log.start());
        let fresh = Attachment {
            generation: 0,
            acked: offset,
            is_observer: open.observe,
            orphaned: false,
            input_end: 0,
        };
        let attachment = self.attachments.entry(open.attachment.clone()).or_insert(fresh);
        attachment.generation += 1;
        let opened =
            Opened { offset, dropped: offset - requested, produced: self.log.end(), ..Opened::default() };
        Ok((attachment.generation, opened))
    }

    pub fn ack_output(&mut self, attachment: &str, offset: u64) {
        let Some(attachment) = self.attachments.get_mut(attachment) else { return };
        attachment.acked = offset.clamp(attachment.acked, self.log.end());
        if !attachment.is_observer {
            self.first_unread = self.first_unread.max(attachment.acked);
        }
    }

    /// Returns whether output fits without dropping a byte that an attached reader hasn't acknowledged.
    pub fn has_room(&self, len: usize) -> bool {
        let keep_from = self.attachments.values().map(|attachment| attachment.acked).min();
        keep_from.is_none_or(|keep_from| self.log.has_room(len, keep_from))
    }

    /// Queues the part of `input` that has not been seen before.
    pub fn accept_input(&mut self, attachment: &str, input: Input) {
        let Some(attachment) = self.attachments.get_mut(attachment) else { return };
        let Some(seen) = attachment.input_end.checked_sub(input.offset) else { return };
        let new = input.data.slice(input.data.len().min(seen as usize)..);
        attachment.input_end += new.len() as u64;
        if !new.is_empty() && !self.input_ended {
            self.queued_bytes += new.len();
            // A few bytes must not keep the link's whole read buffer in memory.
            self.input.push_back(if new.len() < CHUNK / 8 { Bytes::copy_from_slice(&new) } else { new });
        }
        self.input_ended |= input.end;
    }

    /// Input is not acknowledged while the queue is full, which puts backpressure on writers.
    pub fn has_input_room(&self) -> bool {
        self.queued_bytes < self.window
    }

    /// Each acknowledgement costs the guest a write to the link, so a transfer gets few.
    pub fn min_input_ack(&self) -> u64 {
        if self.window > WINDOW { self.window as u64 / 4 } else { 1 }
    }

    pub fn has_input(&self) -> bool {
        !self.input.is_empty()
    }

    pub fn take_input(&mut self) -> Option<Bytes> {
        let data = self.input.pop_front()?;
        self.queued_bytes -= data.len();
        Some(data)
    }

    /// Discards queued input. Later input is acknowledged and dropped, so that writers don't stall.
    pub fn close_input(&mut self) {
        self.input = VecDeque::new();
        self.queued_bytes = 0;
        self.input_ended = true;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(attachment: &str) -> Open {
        Open { attachment: attachment.into(), ..Open::default() }
    }

    #[test]
    fn resent_input_is_queued_once() {
        let mut state = State::new(WINDOW);
        state.attach(&open("a")).unwrap();
        for (offset, data) in [(0, "abc"), (0, "abc"), (1, "bcde"), (9, "gap")] {
            state.accept_input("a", Input { offset, data: data.into(), end: false });
        }
        assert_eq!(std::iter::from_fn(|| state.take_input()).collect::<Vec<_>>().concat(), b"abcde");
    }

    #[test]
    fn a_reader_holds_output_back_and_a_late_one_learns_what_was_dropped() {
        let mut state = State::new(WINDOW);
        state.attach(&open("a")).unwrap();
        state.log.push(false, vec![0; WINDOW].into());
        assert!(!state.has_room(1));
        state.ack_output("a", 10);
        assert!(state.has_room(10) && !state.has_room(11));

        state.attachments.clear();
        assert!(state.has_room(WINDOW));
        state.log.push(false, vec![0; 25].into());
        let (_, opened) = state.attach(&open("b")).unwrap();
        assert_eq!((opened.offset, opened.dropped), (25, 15));
    }
}
