//! Commands and terminals. The agent keeps all their state, so it follows a sandbox through pauses and forks.

use std::collections::BTreeMap;

use airlock_common::ids::{self, Named};
use airlock_common::job::{self, Item, Job};
use airlock_core::records::check_env;
use airlock_protocol::guest::exit::Cause;
use airlock_protocol::guest::{self, Command, Empty, Open, TerminalSize, reply, request, work};
use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD, Engine};
use bytes::{Bytes, BytesMut};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio_stream::StreamExt;

use super::connect::{self, Sink, Unary};
use super::session::{Session, from_home, unexpected_reply};
use crate::failure::{Failure, Outcome, parse};
use crate::wire::header;

/// The guest keeps this much of each command's settings, for List.
const MAX_NOTE: usize = 16 << 10;
const MAX_TAG: usize = 128;

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    cwd: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pty {
    size: Size,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Size {
    rows: u32,
    cols: u32,
}

impl From<Pty> for TerminalSize {
    fn from(Pty { size }: Pty) -> Self {
        Self { rows: size.rows, columns: size.cols }
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Start {
    process: Config,
    pty: Option<Pty>,
    tag: String,
    stdin: Option<bool>,
}

/// Every request about a process that runs has some of these.
#[derive(Default, Deserialize)]
#[serde(default)]
struct ProcessRequest {
    process: Selector,
    /// The input is under the key `stdin` or `pty`.
    input: BTreeMap<String, String>,
    signal: Value,
    pty: Option<Pty>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Selector {
    pid: u32,
    tag: Option<String>,
}

impl Selector {
    fn job(&self) -> String {
        self.tag.as_ref().map_or_else(|| format!("pid:{}", self.pid), |tag| format!("tag:{tag}"))
    }

    fn opening(&self) -> Open {
        Open { job: self.job(), attachment: ids::new(), ..Open::default() }
    }
}

impl Config {
    fn note(&self) -> Vec<u8> {
        let args = self.args.iter().take(16).map(|arg| arg.chars().take(128).collect()).collect();
        let brief = || Self { cmd: self.cmd.clone(), args, ..Self::default() };
        let fitting = |config: &Self| serde_json::to_vec(config).ok().filter(|note| note.len() <= MAX_NOTE);
        fitting(self).or_else(|| fitting(&brief())).unwrap_or_default()
    }
}

fn command(
    session: &Session,
    Start { process, pty, tag, stdin }: Start,
    timeout_ms: u64,
) -> Outcome<Command> {
    check_env(&process.envs)?;
    if process.cmd.is_empty() || tag.len() > MAX_TAG {
        return Err(Failure::invalid(format_args!("give a cmd, and a tag of at most {MAX_TAG} bytes")));
    }
    let mut command = Command {
        argv: [&process.cmd].into_iter().chain(&process.args).map(|word| word.clone().into()).collect(),
        env: process.envs.iter().map(|(name, value)| format!("{name}={value}").into()).collect(),
        user: session.user.clone(),
        stdin: stdin.unwrap_or(true),
        terminal: pty.map(Into::into),
        note: process.note(),
        timeout_ms,
        tag,
        ..Command::default()
    };
    session.sandbox.with_record(|record| record.setup.apply(&mut command));
    if let Some(cwd) = process.cwd.filter(|cwd| !cwd.is_empty()) {
        command.cwd = from_home(&cwd).into();
    }
    Ok(command)
}

pub async fn start(session: Session, headers: HeaderMap, body: Bytes) -> Response {
    let timeout_ms = header(&headers, "connect-timeout-ms").and_then(|ms| ms.parse().ok()).unwrap_or(0);
    connect::stream(&headers, async move |sink| {
        let open = job::open_request(work::Kind::Command(command(
            &session,
            connect::only_message(body)?,
            timeout_ms,
        )?));
        airlock_core::guest::check_size(&open)?;
        follow(&session, open, sink).await
    })
}

pub async fn connect(session: Session, headers: HeaderMap, body: Bytes) -> Response {
    connect::stream(&headers, async move |sink| {
        let ProcessRequest { process, .. } = connect::only_message(body)?;
        // The job is opened by its id, which unlike a pid or a tag still means it if the link breaks.
        let job = session.process(process.job()).await?.job;
        follow(&session, Open { job, ..process.opening() }, sink).await
    })
}

async fn follow(session: &Session, open: Open, sink: Sink) -> Outcome<()> {
    let event = |kind: &str, body: Value| json!({"event": {kind: body}});
    let mut job = session.guest.open(open).await.map_err(Failure::from_guest)?;
    sink.send(event("start", json!({"pid": job.opened.pid}))).await;
    let exit = loop {
        let next = sink.awaiting(event("keepalive", json!({})), job.next()).await;
        match next.map_err(|_| Failure::gone(session.sandbox.id()))? {
            Item::Output(output) => {
                let stream = if job.opened.terminal {
                    "pty"
                } else if output.stderr {
                    "stderr"
                } else {
                    "stdout"
                };
                sink.send(event("data", json!({stream: BASE64_STANDARD.encode(output.data)}))).await;
            }
            Item::OutputEnd => {}
            Item::Done(exit) => break exit.ok_or_else(unexpected_reply)?,
        }
    };
    let (code, status) = match exit.cause() {
        Cause::Exited => (exit.code, format!("exit status {}", exit.code)),
        // E2B's CLI looks for these words.
        Cause::Signaled if exit.signal == libc::SIGKILL => (-1, "signal: killed".into()),
        Cause::Signaled => (-1, format!("signal: {}", exit.signal)),
        Cause::OutOfMemory => (-1, "killed for want of memory".into()),
        Cause::TimedOut => {
            return Err(Failure::new(
                StatusCode::GATEWAY_TIMEOUT,
                "the command's timeout passed, and it was killed",
            ));
        }
    };
    let mut end = json!({"exitCode": code, "exited": exit.cause() == Cause::Exited, "status": status});
    if code != 0 {
        end["error"] = status.into();
    }
    sink.send(event("end", end)).await;
    Ok(())
}

impl Session {
    async fn processes(&self, which: request::Kind) -> Outcome<Vec<guest::ProcessInfo>> {
        match self.call(which).await? {
            Some(reply::Kind::Processes(list)) => Ok(list.processes),
            _ => Err(unexpected_reply()),
        }
    }

    async fn process(&self, job: String) -> Outcome<guest::ProcessInfo> {
        self.processes(request::Kind::Process(job)).await?.pop().ok_or_else(unexpected_reply)
    }

    /// Joins a process only to write to it.
    async fn writer(&self, process: &Selector) -> Outcome<(Job, job::Input)> {
        let open = Open { observe: true, offset: Some(u64::MAX), ..process.opening() };
        let job = self.guest.open(open).await.map_err(Failure::from_guest)?;
        if job.opened.input_ended {
            let closed = "the process has ended, or its stdin is closed; start it with stdin set";
            return Err(Failure::new(StatusCode::PRECONDITION_FAILED, closed));
        }
        job.with_input().map_err(Failure::from_guest)
    }

    /// Returns once the guest has all of it.
    async fn write(&self, process: &Selector, input: BTreeMap<String, String>) -> Outcome<()> {
        let text = input.into_values().next().unwrap_or_default();
        let data = BASE64_STANDARD
            .decode(&text)
            .or_else(|_| BASE64_URL_SAFE_NO_PAD.decode(text.trim_end_matches('=')));
        let data = data.map_err(|_| Failure::invalid("the input is not base64"))?;
        let (mut job, mut input) = self.writer(process).await?;
        let writing = async { input.write(data).await.and(input.flush().await) };
        // An attachment that did not read would hold the process's output back.
        let reading = async {
            while !matches!(job.next().await?, Item::Done(_)) {}
            Ok(())
        };
        tokio::select! { ended = reading => ended, Ok(()) = writing => Ok(()) }.map_err(Failure::from_guest)
    }
}

pub async fn list(session: Session) -> Unary {
    let mut listed = Vec::new();
    let mut bytes = 0;
    let all = session.processes(request::Kind::Processes(Empty {})).await?;
    for brief in all.into_iter().filter(|process| process.done.is_none() && process.pid != 0).take(1024) {
        let Ok(process) = session.process(brief.job).await else { continue };
        let note = &process.note[..process.note.len().min(MAX_NOTE)];
        bytes += note.len() + process.command.len() + process.tag.len();
        session.open.buffer(bytes).map_err(Failure::from)?;
        let fallback_config =
            |_| Config { cmd: airlock_common::text::line(&process.command), ..Config::default() };
        let mut entry = json!({"pid": process.pid, "config": serde_json::from_slice(note).unwrap_or_else(fallback_config)});
        if !process.tag.is_empty() {
            entry["tag"] = airlock_common::text::line(process.tag.as_bytes()).into();
        }
        listed.push(entry);
    }
    Ok(Json(json!({"processes": listed})))
}

pub async fn send_input(session: Session, body: Bytes) -> Unary {
    let ProcessRequest { process, input, .. } = parse(&body)?;
    session.write(&process, input).await?;
    connect::empty()
}

pub async fn stream_input(session: Session, headers: HeaderMap, body: Body) -> Response {
    let writing = async {
        let mut body = body.into_data_stream();
        let mut unread = BytesMut::new();
        let mut process = Selector::default();
        while let Some(data) = body.next().await {
            unread.extend_from_slice(&data.map_err(Failure::invalid)?);
            session.open.buffer(unread.len())?;
            while let Some(mut event) =
                connect::take_message::<BTreeMap<String, ProcessRequest>>(&mut unread)?
            {
                process = event.remove("start").map_or(process, |start| start.process);
                if let Some(data) = event.remove("data") {
                    session.write(&process, data.input).await?;
                }
            }
        }
        Ok(())
    };
    // The Python SDK stops sending once it has the reply's headers.
    let written: Outcome<()> = writing.await;
    connect::stream(&headers, async move |sink| {
        written?;
        sink.send(json!({})).await;
        Ok(())
    })
}

pub async fn close_stdin(session: Session, body: Bytes) -> Unary {
    let (job, input) = session.writer(&parse::<ProcessRequest>(&body)?.process).await?;
    if job.opened.terminal {
        return Err(Failure::invalid("a terminal has no stdin to close; send it Ctrl-D").into());
    }
    input.close();
    job.leave().await.map_err(Failure::from_guest)?;
    connect::empty()
}

pub async fn send_signal(session: Session, body: Bytes) -> Unary {
    let ProcessRequest { process, signal, .. } = parse(&body)?;
    let known = [("SIGNAL_SIGKILL", libc::SIGKILL), ("SIGNAL_SIGTERM", libc::SIGTERM)];
    let (_, signal) = known
        .into_iter()
        .find(|(name, number)| signal == *name || signal == *number)
        .ok_or_else(|| Failure::invalid("give SIGNAL_SIGKILL or SIGNAL_SIGTERM"))?;
    session.call(request::Kind::Signal(guest::Signal { job: process.job(), signal })).await?;
    connect::empty()
}

pub async fn update(session: Session, body: Bytes) -> Unary {
    let ProcessRequest { process, pty, .. } = parse(&body)?;
    if let Some(pty) = pty {
        session
            .call(request::Kind::Resize(guest::Resize { job: process.job(), size: Some(pty.into()) }))
            .await?;
    }
    connect::empty()
}
