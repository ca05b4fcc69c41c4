//! Runs a program to completion, and keeps the end of its stderr for the error.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::programs::Tool;
use crate::error::At;
use crate::{Error, Progress};

const MAX_TAIL_LINES: usize = 20;
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Runs `command`, and reports a failure as `tool`'s.
pub(crate) fn run(tool: Tool, command: &mut Command) -> Result<(), Error> {
    stream(tool, command, &|_| {}, &|| false, |_| Ok(()))
}

/// Like [`run`], but hands each line of stderr to `on_line`, and stdout to `consume`. It kills the program once
/// `stopped` is true.
pub(crate) fn stream<T>(
    tool: Tool,
    command: &mut Command,
    on_line: Progress,
    stopped: &(dyn Fn() -> bool + Sync),
    consume: impl FnOnce(&mut dyn Read) -> Result<T, Error>,
) -> Result<T, Error> {
    let program = tool.program;
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().at(program)?;
    let stdout = child.stdout.take().expect("stdout is piped");
    let stderr = child.stderr.take().expect("stderr is piped");
    let pidfd =
        pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).map_err(io::Error::from).at(program)?;
    let outcome = thread::scope(|scope| {
        let (_running, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            while ended.recv_timeout(STOP_POLL_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                if stopped() {
                    let _ = pidfd_send_signal(&pidfd, Signal::KILL);
                }
            }
        });
        let tail = scope.spawn(|| last_lines(stderr, on_line));
        let mut stdout = BufReader::with_capacity(1 << 16, stdout);
        let consumed = consume(&mut stdout).and_then(|value| {
            io::copy(&mut stdout, &mut io::sink()).at(program)?;
            Ok(value)
        });
        // If the stream was merely cut short, the program's own failure is the better explanation.
        let abandoned = consumed.is_err() && !stdout.fill_buf().is_ok_and(|rest| rest.is_empty());
        if abandoned {
            let _ = child.kill();
        }
        drop(stdout);
        let status = child.wait().at(program)?;
        if abandoned || status.success() {
            return consumed;
        }
        Err(Error::Tool { program, status, output: tail.join().unwrap_or_default() })
    });
    if stopped() { Err(Error::Stopped) } else { outcome }
}

fn last_lines(output: impl Read, on_line: Progress) -> String {
    let mut kept = VecDeque::new();
    for line in BufReader::new(output).split(b'\n').map_while(Result::ok) {
        let line = String::from_utf8_lossy(&line).trim_end().to_owned();
        on_line(&line);
        if kept.len() == MAX_TAIL_LINES {
            kept.pop_front();
        }
        kept.push_back(line);
    }
    Vec::from(kept).join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    const SH: Tool = Tool { program: "sh", package: "dash" };

    fn refuse_output_of(script: &str) -> Error {
        let refuse = |_: &mut dyn Read| Err::<(), _>(Error::Archive("refused".into()));
        stream(SH, SH.command().unwrap().args(["-c", script]), &|_| {}, &|| false, refuse).unwrap_err()
    }

    #[test]
    fn a_failed_program_is_reported_with_its_last_lines() {
        let Error::Tool { output, .. } = refuse_output_of("seq 100 >&2; exit 3") else { panic!() };
        assert!(output.starts_with("81\n") && output.ends_with("\n100"), "{output}");
    }

    #[test]
    fn a_failed_reader_ends_the_program() {
        assert!(matches!(refuse_output_of("echo; exec sleep 600"), Error::Archive(_)));
    }
}
