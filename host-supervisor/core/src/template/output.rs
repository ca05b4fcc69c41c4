//! A build command's output: shown line by line up to a limit, and its end kept for an error.

use std::collections::VecDeque;

use airlock_common::error::{Error, Result, error, unexpected};
use airlock_common::job::{Item, Job};
use airlock_common::progress::Progress;
use airlock_common::refusal::Refusal;
use airlock_common::text;
use airlock_protocol::guest::Exit;
use airlock_protocol::guest::exit::Cause;

use super::scrub::{MAX_LINE_BYTES, Scrubber};

/// Progress waits in memory for a slow client, so only this much is shown.
const MAX_LINES: usize = 20_000;
const KEPT_LINES: usize = 10;

pub struct Output {
    progress: Progress,
    /// Stdout and stderr each have a line under way, so that neither can split a secret in the other.
    partial: [Vec<u8>; 2],
    last: VecDeque<String>,
    lines: usize,
    scrubber: Scrubber,
    has_failed: bool,
}

impl Output {
    pub fn new(progress: Progress) -> Self {
        Self::scrubbed(progress, Scrubber::default())
    }

    pub fn scrubbed(progress: Progress, scrubber: Scrubber) -> Self {
        Self {
            progress,
            partial: Default::default(),
            last: VecDeque::new(),
            lines: 0,
            scrubber,
            has_failed: false,
        }
    }

    /// Says whether the process has exited with a failure of its own, and was not killed.
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    /// Reads until the process ends, which it must do with success. It is safe to cancel.
    pub async fn follow(&mut self, job: &mut Job, what: &str) -> Result<()> {
        let exit = loop {
            match job.next().await? {
                Item::Output(output) => {
                    output.data.iter().for_each(|&byte| self.push(output.stderr.into(), byte))
                }
                Item::OutputEnd => {}
                Item::Done(exit) => break exit.ok_or_else(unexpected)?,
            }
        };
        (0..self.partial.len()).for_each(|stream| self.push(stream, b'\n'));
        self.has_failed = exit.cause() == Cause::Exited && exit.code != 0;
        let Exit { code, signal, .. } = exit;
        Err(self.with_last_lines(match exit.cause() {
            Cause::Exited if code == 0 => return Ok(()),
            Cause::Exited => error!(Invalid, "{what} exited with code {code}"),
            Cause::OutOfMemory => Refusal::BuildOutOfMemory(what.into()).into_error(),
            Cause::Signaled | Cause::TimedOut => error!(Invalid, "{what} was killed by signal {signal}"),
        }))
    }

    pub fn with_last_lines(&self, error: Error) -> Error {
        if self.last.is_empty() {
            return error;
        }
        let lines: String = self.last.iter().map(|line| format!("\n  {line}")).collect();
        error.with_suffix(format_args!("\nits last output was:{lines}"))
    }

    fn push(&mut self, stream: usize, byte: u8) {
        let partial = &mut self.partial[stream];
        match byte {
            b'\n' | b'\r' if partial.is_empty() => {}
            b'\n' | b'\r' => self.end_line(stream),
            b'\t' => self.push(stream, b' '),
            // A secret that begins in the part that is shown must be found whole.
            _ if partial.len() < 2 * MAX_LINE_BYTES => partial.push(byte),
            _ => {}
        }
    }

    fn end_line(&mut self, stream: usize) {
        let line =
            text::line(&self.scrubber.scrub(&std::mem::take(&mut self.partial[stream]), MAX_LINE_BYTES));
        self.lines += 1;
        match self.lines {
            ..MAX_LINES => self.progress.show(format!("  | {line}")),
            MAX_LINES => self.progress.show("  the rest of the output is not shown".into()),
            _ => {}
        }
        if self.last.len() == KEPT_LINES {
            self.last.pop_front();
        }
        self.last.push_back(line);
    }
}
