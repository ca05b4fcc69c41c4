//! Runs a program with a deadline, and checks what it gave.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::sync::mpsc;
use std::thread::JoinHandle;
use std::time::Duration;

use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use crate::DEADLINE;

pub struct Cmd {
    pub command: Command,
    input: Vec<u8>,
    deadline: Duration,
}

pub struct Finished {
    pub code: i32,
    pub stdout: Vec<u8>,
    pub stderr: String,
    command: String,
}

/// A started program. It is killed when dropped, or at the deadline.
pub struct Running {
    child: Child,
    pub stdin: Option<ChildStdin>,
    pub stdout: BufReader<ChildStdout>,
    stderr: Option<JoinHandle<Vec<u8>>>,
    command: String,
    _watchdog: mpsc::Sender<()>,
}

impl Cmd {
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        Self { command: Command::new(program), input: Vec::new(), deadline: DEADLINE }
    }

    /// Adds arguments, split at spaces.
    pub fn words(mut self, words: &str) -> Self {
        self.command.args(words.split_whitespace());
        self
    }

    pub fn arg(mut self, argument: impl AsRef<OsStr>) -> Self {
        self.command.arg(argument);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn input(self, input: impl Into<Vec<u8>>) -> Self {
        Self { input: input.into(), ..self }
    }

    /// Replaces the usual deadline.
    pub fn within_minutes(self, minutes: u64) -> Self {
        Self { deadline: Duration::from_mins(minutes), ..self }
    }

    pub fn start(mut self) -> Running {
        let command = format!("{:?}", self.command);
        let spawned =
            self.command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn();
        let mut child = spawned.unwrap_or_else(|error| panic!("{command}: {error}"));
        let handle = pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).unwrap();
        let (watchdog, dropped) = mpsc::channel();
        let deadline = self.deadline;
        std::thread::spawn(move || {
            let _ = dropped.recv_timeout(deadline);
            let _ = pidfd_send_signal(handle, Signal::KILL);
        });
        let mut pipe = child.stderr.take().unwrap();
        let stderr = Some(std::thread::spawn(move || read_all(&mut pipe)));
        let stdin = child.stdin.take();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        Running { child, stdin, stdout, stderr, command, _watchdog: watchdog }
    }

    pub fn run(mut self) -> Finished {
        let input = std::mem::take(&mut self.input);
        let mut running = self.start();
        let mut stdin = running.stdin.take().unwrap();
        std::thread::spawn(move || stdin.write_all(&input));
        running.finish()
    }

    /// Asserts that the program succeeds, and returns its stdout without the last newline.
    #[track_caller]
    pub fn ok(self) -> String {
        self.run().ok()
    }

    #[track_caller]
    pub fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    /// Asserts that the program exits with `code`, and writes `text` to stderr.
    #[track_caller]
    pub fn fails(self, code: i32, text: &str) -> Finished {
        self.run().fails(code, text)
    }
}

fn read_all(reader: &mut impl Read) -> Vec<u8> {
    let mut all = Vec::new();
    reader.read_to_end(&mut all).unwrap();
    all
}

impl Running {
    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        line.trim_end().into()
    }

    pub fn send(&mut self, data: impl AsRef<[u8]>) {
        self.stdin.as_mut().unwrap().write_all(data.as_ref()).unwrap();
    }

    /// Closes stdin, and waits for the end.
    pub fn finish(mut self) -> Finished {
        self.stdin = None;
        let stdout = read_all(&mut self.stdout);
        let status = self.child.wait().unwrap();
        let stderr = String::from_utf8_lossy(&self.stderr.take().unwrap().join().unwrap()).into();
        let code = status.code().unwrap_or_else(|| -status.signal().unwrap());
        Finished { code, stdout, stderr, command: self.command.clone() }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Finished {
    pub fn text(&self) -> String {
        let text = String::from_utf8_lossy(&self.stdout);
        text.strip_suffix('\n').unwrap_or(&text).into()
    }

    #[track_caller]
    pub fn ok(self) -> String {
        self.fails(0, "").text()
    }

    #[track_caller]
    pub fn fails(self, code: i32, text: &str) -> Self {
        let Self { command, stderr, .. } = &self;
        let stdout = String::from_utf8_lossy(&self.stdout[..self.stdout.len().min(2000)]);
        assert!(
            self.code == code && stderr.contains(text),
            "{command}\nwanted code {code} and {text:?}, got code {}\nstdout: {stdout}\nstderr: {stderr}",
            self.code
        );
        self
    }
}
