//! The state of one attachment, which outlasts its links.

use std::collections::VecDeque;

use airlock_common::error::{Error, Result, error};
use airlock_protocol::guest::{Empty, Input, Open, from_job, to_job};
use airlock_protocol::{CHUNK, window};
use bytes::Bytes;

pub fn protocol_error(what: &str) -> Error {
    error!(Other, "the sandbox's agent broke the protocol: {what}")
}

/// How far each direction has got, and the rules that both ends must keep. No I/O happens here.
#[derive(Default)]
pub struct Position {
    open: Open,
    /// The offset of the next output, once the guest has said where it begins.
    pub output: Option<u64>,
    /// The guest has granted this, and the client asked for no less.
    window: u32,
    output_acked: u64,
    output_ended: bool,
    unacked_input: VecDeque<Input>,
    input: u64,
    input_acked: u64,
    pub done: bool,
    pub leaving: bool,
    /// This is about the current link only.
    pub guest_has_spoken: bool,
    /// How many messages have come since the last that said something new.
    pub idle_messages: u32,
}

impl Position {
    pub fn new(open: Open) -> Self {
        Self { open, ..Self::default() }
    }

    pub fn bytes_moved(&self) -> u64 {
        self.input.saturating_add(self.output.unwrap_or(0))
    }

    /// What a new link must be told.
    pub fn handshake(&self) -> Vec<to_job::Message> {
        let mut open = self.open.clone();
        if self.output.is_some() || self.leaving {
            open = Open { work: None, offset: self.output, resume: true, ..open };
        }
        let mut messages = vec![to_job::Message::Open(open)];
        messages.extend(self.unacked_input.iter().cloned().map(to_job::Message::Input));
        messages.extend(self.output.map(|_| to_job::Message::Ack(self.output_acked)));
        messages.extend(self.leaving.then_some(to_job::Message::Leave(Empty {})));
        messages
    }

    pub fn client_sent(&mut self, message: &to_job::Message) -> Result<()> {
        match message {
            to_job::Message::Open(_) => return Err(error!(Invalid, "only the first message may be an Open")),
            to_job::Message::Input(input) => {
                let end = self.input + input.data.len() as u64;
                if input.offset != self.input
                    || input.data.len() > CHUNK
                    || end - self.input_acked > window(self.window) as u64
                {
                    return Err(error!(
                        Invalid,
                        "input must come in order, 256 KiB at most at a time, with at most one window unacknowledged"
                    ));
                }
                self.input = end;
                if !self.unacked_input.back().is_some_and(|last| last.end)
                    && (input.end || !input.data.is_empty())
                {
                    self.unacked_input.push_back(input.clone());
                }
            }
            to_job::Message::Ack(offset) => {
                self.output_acked = self.output_acked.max(self.output.unwrap_or(0).min(*offset))
            }
            to_job::Message::Leave(_) => self.leaving = true,
        }
        Ok(())
    }

    /// Returns the message if it is new to the client.
    pub fn guest_sent(&mut self, mut message: from_job::Message) -> Result<Option<from_job::Message>> {
        self.guest_has_spoken = true;
        let is_new = match &mut message {
            _ if self.done => false,
            from_job::Message::Opened(opened) => {
                let first = self.output.is_none();
                if first {
                    opened.window = opened.window.min(self.open.window);
                    self.window = opened.window;
                    self.output = Some(opened.offset);
                    self.output_acked = opened.offset;
                }
                first
            }
            from_job::Message::Output(output) => {
                let end = output
                    .offset
                    .checked_add(output.data.len() as u64)
                    .filter(|_| self.output == Some(output.offset));
                let end = end.ok_or_else(|| protocol_error("output out of order"))?;
                if end - self.output_acked > window(self.window) as u64 {
                    return Err(protocol_error("more output than the window allows"));
                }
                self.output = Some(end);
                if output.data.len() < CHUNK / 8 {
                    // A few bytes must not keep the whole of a padded message in memory.
                    output.data = Bytes::copy_from_slice(&output.data);
                }
                !output.data.is_empty()
            }
            from_job::Message::InputAck(offset) if *offset > self.input => {
                return Err(protocol_error("it has input that was never sent"));
            }
            from_job::Message::InputAck(offset) => {
                // The end has no offset of its own, so it is kept, and every later link repeats it.
                self.unacked_input
                    .retain(|input| input.end || input.offset + input.data.len() as u64 > *offset);
                let is_new = *offset > self.input_acked;
                self.input_acked = self.input_acked.max(*offset);
                is_new
            }
            from_job::Message::OutputEnd(_) => !std::mem::replace(&mut self.output_ended, true),
            from_job::Message::Done(_) => {
                self.done = true;
                !self.leaving
            }
        };
        Ok(is_new.then_some(message))
    }
}

#[cfg(test)]
mod tests {
    use airlock_protocol::guest::{Opened, Output, Work};
    use airlock_protocol::{MAX_WINDOW, WINDOW};

    use super::*;

    fn opened() -> Position {
        let mut position = Position::new(Open { work: Some(Work::default()), ..Open::default() });
        position.guest_sent(from_job::Message::Opened(Opened::default())).unwrap();
        position
    }

    fn output(offset: usize, len: usize) -> from_job::Message {
        from_job::Message::Output(Output { offset: offset as u64, data: vec![0; len].into(), stderr: false })
    }

    fn input(offset: u64, data: &'static str) -> to_job::Message {
        to_job::Message::Input(Input { offset, data: data.into(), end: false })
    }

    #[test]
    fn a_new_link_goes_on_where_the_old_one_stopped() {
        let mut position = opened();
        position.guest_sent(output(0, 10)).unwrap();
        for message in [input(0, "ab"), input(2, "cd"), to_job::Message::Ack(4)] {
            position.client_sent(&message).unwrap();
        }
        position.guest_sent(from_job::Message::InputAck(2)).unwrap();
        let resumed = Open { offset: Some(10), resume: true, ..Open::default() };
        assert_eq!(
            position.handshake(),
            [to_job::Message::Open(resumed), input(2, "cd"), to_job::Message::Ack(4)]
        );
    }

    #[test]
    fn a_window_is_wider_only_if_both_ends_want_it() {
        for (asked, granted, max) in
            [(0, u32::MAX, WINDOW), (u32::MAX, 0, WINDOW), (u32::MAX, u32::MAX, MAX_WINDOW)]
        {
            let mut position = Position::new(Open { window: asked, ..Open::default() });
            position
                .guest_sent(from_job::Message::Opened(Opened { window: granted, ..Opened::default() }))
                .unwrap();
            assert!(
                position.guest_sent(output(0, max)).is_ok() && position.guest_sent(output(max, 1)).is_err()
            );
        }
    }

    #[test]
    fn a_guest_cannot_overrun_the_window_or_skip() {
        assert!(opened().guest_sent(output(0, WINDOW)).is_ok());
        assert!(opened().guest_sent(output(0, WINDOW + 1)).is_err());
        assert!(opened().guest_sent(output(1, 1)).is_err());
        assert!(opened().guest_sent(from_job::Message::InputAck(1)).is_err());
    }
}
