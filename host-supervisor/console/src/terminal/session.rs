//! Carries one process's output through the emulator to a page, and the page's keys back.

use std::time::{Duration, Instant};

use airlock_common::job::{Item, Job};
use axum::extract::ws::{Message, WebSocket};
use bytes::Bytes;
use serde::Deserialize;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use super::emulator::{Emulator, Size};
use super::shell::Keyboard;
use crate::failure::{Failure, Outcome};
use crate::visitor::Visitor;

const FRAME_INTERVAL: Duration = Duration::from_millis(25);
const SESSION_CHECK_INTERVAL: Duration = Duration::from_secs(2);
const SEND_DEADLINE: Duration = Duration::from_secs(60);
/// Eight bytes can repeat a character 65,535 times, so the clock is read after every few.
const SLICE_BYTES: usize = 64;
const TURN: Duration = Duration::from_millis(4);

/// What the page sends as text. Its keys come as binary messages.
#[derive(Deserialize)]
#[serde(rename_all = "snake_case")]
enum Control {
    Resize(Size),
    Scroll(i32),
}

fn page_gone() -> Failure {
    Failure::invalid("the page has gone")
}

pub async fn send(socket: &mut WebSocket, message: Message) -> Outcome<()> {
    timeout(SEND_DEADLINE, socket.send(message)).await.ok().and_then(Result::ok).ok_or_else(page_gone)
}

pub struct Session<'a> {
    visitor: &'a Visitor,
    job: Job,
    emulator: Emulator,
    /// A page that only watches has none.
    keyboard: Option<&'a Keyboard>,
    unread: Bytes,
    /// This much of the output is from before the page joined, so its queries have had their answers.
    replayed_bytes: u64,
}

impl<'a> Session<'a> {
    pub fn new(visitor: &'a Visitor, job: Job, size: Size, keyboard: Option<&'a Keyboard>) -> Self {
        let replayed_bytes = job.opened.produced.saturating_sub(job.opened.offset);
        Self { visitor, job, emulator: Emulator::new(size), keyboard, unread: Bytes::new(), replayed_bytes }
    }

    /// Returns when the process has ended.
    pub async fn run(mut self, socket: &mut WebSocket) -> Outcome<()> {
        let mut frames = interval(FRAME_INTERVAL);
        frames.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut checks = interval(SESSION_CHECK_INTERVAL);
        let mut has_changed = true;
        loop {
            tokio::select! {
                message = socket.recv() => match message {
                    Some(Ok(Message::Binary(keys))) => self.type_keys(&keys)?,
                    Some(Ok(Message::Text(control))) => {
                        let control = serde_json::from_str(&control).map_err(Failure::invalid)?;
                        self.in_turn(|session| session.control(control)).await;
                    }
                    Some(Ok(Message::Ping(_) | Message::Pong(_))) => continue,
                    _ => return Err(page_gone()),
                },
                item = self.job.next(), if self.unread.is_empty() => match item.map_err(Failure::from_guest)? {
                    Item::Output(output) => self.unread = output.data,
                    Item::OutputEnd => {}
                    Item::Done(_) => return self.send_frame(socket).await,
                },
                () = std::future::ready(()), if !self.unread.is_empty() => self.in_turn(Self::feed).await,
                _ = frames.tick(), if has_changed => {
                    self.send_frame(socket).await?;
                    has_changed = false;
                    continue;
                }
                _ = checks.tick() => {
                    self.visitor.check_session()?;
                    send(socket, Message::Ping(Bytes::new())).await?;
                    continue;
                }
            }
            has_changed = true;
        }
    }

    /// The owner's terminals rest for as long as they have worked, so together they take at most half a CPU.
    async fn in_turn<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let mut debt = self.visitor.share.emulating.lock().await;
        let start = Instant::now();
        let result = work(self);
        *debt += start.elapsed();
        if *debt >= TURN {
            sleep(std::mem::take(&mut *debt)).await;
        }
        result
    }

    async fn send_frame(&mut self, socket: &mut WebSocket) -> Outcome<()> {
        let frame = self.in_turn(|session| serde_json::to_string(&session.emulator.frame())).await;
        send(socket, Message::text(frame.map_err(Failure::invalid)?)).await
    }

    fn feed(&mut self) {
        let start = Instant::now();
        while !self.unread.is_empty() && start.elapsed() < TURN {
            let slice = self.unread.split_to(self.unread.len().min(SLICE_BYTES));
            for line in slice.split_inclusive(|&byte| byte == b'\n') {
                self.emulator.feed(line);
                // Only a terminal adds a return to each new line.
                if !self.job.opened.terminal && line.ends_with(b"\n") {
                    self.emulator.feed(b"\r");
                }
            }
            let answers = self.emulator.take_answers();
            let is_new = slice.len() as u64 > self.replayed_bytes;
            self.replayed_bytes = self.replayed_bytes.saturating_sub(slice.len() as u64);
            if let Some(keyboard) = self.keyboard.filter(|_| is_new && !answers.is_empty()) {
                let _ = keyboard.type_keys(&answers);
            }
        }
    }

    fn type_keys(&mut self, keys: &[u8]) -> Outcome<()> {
        self.emulator.scroll(isize::MIN);
        self.keyboard.map_or(Ok(()), |keyboard| keyboard.type_keys(keys))
    }

    fn control(&mut self, control: Control) {
        match control {
            Control::Scroll(rows) => self.emulator.scroll(rows as isize),
            Control::Resize(size) => {
                self.emulator.resize(size);
                self.keyboard.inspect(|keyboard| keyboard.resize(size));
            }
        }
    }
}
