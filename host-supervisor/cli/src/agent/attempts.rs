//! Runs one task in several forks at once, and compares what they made.

use std::time::{Duration, Instant};

use airlock_client::internal::reply_of;
use airlock_client::{Client, Command, Event, Exit, Sandbox};
use airlock_common::error::{Context, Result};
use airlock_common::{api_level, text};
use airlock_protocol::host::ForkRequest;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::exit_code::{self, FAILED};
use crate::{egress, print, stdio, workspace};

/// A longer line of an agent's output is shown in pieces.
const MAX_LINE: usize = 4096;

pub struct Attempt {
    pub name: String,
    code: u8,
    time: Duration,
}

/// Returns the forks' names.
pub async fn fork(source: &Sandbox, name_prefix: &str, count: u32) -> Result<Vec<String>> {
    let request = ForkRequest {
        source: source.id().into(),
        count,
        name_prefix: name_prefix.into(),
        ..Default::default()
    };
    reply_of(source.api().fork(api_level::request(request, Some(2))).await)?;
    Ok((1..=count).map(|number| format!("{name_prefix}-{number}")).collect())
}

/// A signal to this process goes on to every attempt.
pub async fn run(client: &Client, names: Vec<String>, command: Command, asks: bool) -> Result<Vec<Attempt>> {
    let watching = "watching for signals";
    let mut interrupt = signal(SignalKind::interrupt()).context(watching)?;
    let mut terminate = signal(SignalKind::terminate()).context(watching)?;
    let (signals, _) = watch::channel(0);
    let mut running = tokio::task::JoinSet::new();
    for (number, name) in (1..).zip(names) {
        let sandbox = client.sandbox_unchecked(&name);
        let command = command.clone().env("AIRLOCK_ATTEMPT", number.to_string());
        let signals = signals.subscribe();
        running.spawn(async move {
            let began = Instant::now();
            let exit = tokio::select! {
                exit = follow(&sandbox, command, signals) => exit,
                never = egress::note_questions(&sandbox), if asks => match never {},
            };
            let code = match exit {
                Ok(exit) => exit.code() as u8,
                Err(error) => {
                    print::note(format_args!("{name}: {error}"));
                    exit_code::for_error(&error)
                }
            };
            (number, Attempt { name, code, time: began.elapsed() })
        });
    }
    let mut all = std::pin::pin!(running.join_all());
    let mut ended: Vec<(u32, Attempt)> = loop {
        signals.send_replace(tokio::select! {
            ended = &mut all => break ended,
            _ = interrupt.recv() => libc::SIGINT,
            _ = terminate.recv() => libc::SIGTERM,
        });
    };
    ended.sort_by_key(|(number, _)| *number);
    Ok(ended.into_iter().map(|(_, attempt)| attempt).collect())
}

async fn follow(sandbox: &Sandbox, command: Command, mut signals: watch::Receiver<i32>) -> Result<Exit> {
    let mut process = sandbox.spawn(command).await?;
    let id = process.id().to_owned();
    let forward = async {
        while signals.changed().await.is_ok() {
            let number = *signals.borrow_and_update();
            let _ = sandbox.signal(&id, number).await;
        }
        std::future::pending().await
    };
    let show = async {
        let [mut stdout, mut stderr] = [Lines::new(sandbox.id()), Lines::new(sandbox.id())];
        loop {
            let (shown, exit) = match process.next_event().await? {
                Event::Stdout(data) => (stdout.push(&data), None),
                Event::Stderr(data) => (stderr.push(&data), None),
                Event::Exit(exit) => (stderr.finish() + &stdout.finish(), Some(exit)),
                _ => continue,
            };
            let _ = stdio::write(true, shown.into()).await;
            if let Some(exit) = exit {
                return Ok(exit);
            }
        }
    };
    tokio::select! {
        exit = show => exit,
        never = forward => never,
    }
}

/// Cuts a stream into whole lines under an attempt's name. They are escaped, so none can pass for another's.
struct Lines<'a> {
    name: &'a str,
    unfinished: Vec<u8>,
}

impl<'a> Lines<'a> {
    fn new(name: &'a str) -> Self {
        Self { name, unfinished: Vec::new() }
    }

    fn push(&mut self, data: &[u8]) -> String {
        let mut shown = String::new();
        for &byte in data {
            let starts_character = byte & 0xc0 != 0x80;
            if byte == b'\n' || self.unfinished.len() >= MAX_LINE + if starts_character { 0 } else { 3 } {
                shown += &self.finish();
            }
            match byte {
                b'\n' | b'\r' => {}
                b'\t' => self.unfinished.push(b' '),
                _ => self.unfinished.push(byte),
            }
        }
        shown
    }

    fn finish(&mut self) -> String {
        match &std::mem::take(&mut self.unfinished)[..] {
            [] => String::new(),
            line => format!("{} | {}\n", self.name, text::escape(line)),
        }
    }
}

/// Prints the table. The exit code is 0 if any attempt succeeded, and otherwise the first one's.
pub async fn compare(client: &Client, attempts: &[Attempt]) -> u8 {
    let mut rows = Vec::new();
    let mut codes = Vec::new();
    for Attempt { name, code, time } in attempts {
        let summary = async { workspace::collect(client, name).await?.summary() }.await;
        let summary = summary.inspect_err(|error| print::note(format_args!("{name}: {error}")));
        codes.push(if summary.is_ok() { *code } else { FAILED });
        let [files, insertions, deletions] = match summary {
            Ok(summary) => {
                [summary.files.to_string(), summary.insertions.to_string(), summary.deletions.to_string()]
            }
            Err(_) => ["?"; 3].map(String::from),
        };
        rows.push([
            name.clone(),
            code.to_string(),
            format!("{}s", time.as_secs()),
            files,
            insertions,
            deletions,
        ]);
    }
    print::table(["ATTEMPT", "EXIT", "TIME", "FILES", "INSERTIONS", "DELETIONS"], rows);
    if codes.contains(&0) { 0 } else { codes[0] }
}

#[test]
fn lines_are_whole_bounded_and_escaped() {
    let mut lines = Lines::new("a");
    assert_eq!(lines.push(b"one\r\n\ntw"), "a | one\n");
    assert_eq!(lines.push(b"o\x1b[A\nthree"), "a | two\\u{1b}[A\n");
    assert_eq!(lines.finish(), "a | three\n");
    let long = format!("x{}", "é".repeat(MAX_LINE));
    let shown = lines.push(long.as_bytes()) + &lines.finish();
    assert!(shown.lines().count() > 1);
    assert_eq!(shown.replace("a | ", "").replace('\n', ""), long);
    assert!(!lines.push(&[0x80; 2 * MAX_LINE]).is_empty());
}
