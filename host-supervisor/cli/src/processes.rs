//! `ps`, `kill`, `attach`, `logs` and `stats`: the commands that look at what is running.

use airlock_client::{Exit, Sandbox};
use airlock_common::error::{Context, Result, error, unexpected};
use airlock_common::ids::{self, Named};
use airlock_common::job::{CONSOLE_SHELL, Item};
use airlock_common::text;
use airlock_protocol::INIT_JOB;
use airlock_protocol::guest::exit::Cause;
use airlock_protocol::guest::{Empty, Open, ProcessInfo, reply, request};
use serde_json::{Value, json};

use crate::client::connect;
use crate::flags::{Format, ProcessRef};
use crate::session::{self, Role, Session};
use crate::{print, stdio};

const SIGNALS: [&str; 31] = [
    "HUP", "INT", "QUIT", "ILL", "TRAP", "ABRT", "BUS", "FPE", "KILL", "USR1", "SEGV", "USR2", "PIPE",
    "ALRM", "TERM", "STKFLT", "CHLD", "CONT", "STOP", "TSTP", "TTIN", "TTOU", "URG", "XCPU", "XFSZ",
    "VTALRM", "PROF", "WINCH", "IO", "PWR", "SYS",
];

pub fn parse_signal(text: &str) -> Result<i32, String> {
    let upper = text.to_ascii_uppercase();
    let named = SIGNALS
        .iter()
        .zip(1..)
        .find(|(name, _)| **name == upper.trim_start_matches("SIG"))
        .map(|(_, number)| number);
    named
        .or(text.parse().ok().filter(|number| (0..=64).contains(number)))
        .ok_or_else(|| "give a name such as TERM, or a number up to 64".into())
}

/// A process's pid serves as its name.
struct NamedProcess {
    id: String,
    pid: String,
}

impl Named for NamedProcess {
    fn id(&self) -> &str {
        &self.id
    }

    fn name(&self) -> &str {
        &self.pid
    }
}

async fn processes(sandbox: &Sandbox) -> Result<Vec<ProcessInfo>> {
    let Some(reply::Kind::Processes(mut list)) = sandbox.call(request::Kind::Processes(Empty {})).await?
    else {
        return Err(unexpected());
    };
    for process in &mut list.processes {
        process.job = text::line(process.job.as_bytes());
    }
    Ok(list.processes)
}

#[derive(clap::Args)]
pub struct ProcessChoice {
    sandbox: String,
    /// Its id, a unique prefix of that, or its pid [default: the only one that runs, or that has a terminal]
    process: Option<String>,
}

impl From<ProcessRef> for ProcessChoice {
    fn from(ProcessRef { sandbox, process }: ProcessRef) -> Self {
        Self { sandbox, process: Some(process) }
    }
}

/// The image's init and the console's shell are joined only by their ids.
fn is_command(process: &ProcessInfo) -> bool {
    process.job != INIT_JOB && !process.job.starts_with(CONSOLE_SHELL)
}

/// When none runs, the last to start is the one whose output a user wants.
fn only_process(all: &[ProcessInfo]) -> Option<&ProcessInfo> {
    let commands = || all.iter().filter(|process| is_command(process));
    let running: Vec<_> = commands().filter(|process| process.done.is_none()).collect();
    let on_terminals: Vec<_> = running.iter().copied().filter(|process| process.terminal).collect();
    match (&running[..], &on_terminals[..]) {
        ([], _) => commands().next_back(),
        ([only], _) | (_, [only]) => Some(*only),
        _ => None,
    }
}

async fn find(ProcessChoice { sandbox: name, process }: ProcessChoice) -> Result<(Sandbox, String)> {
    let sandbox = connect().await?.sandbox_unchecked(&name);
    let all = processes(&sandbox).await?;
    let Some(wanted) = process else {
        return match only_process(&all) {
            Some(only) => Ok((sandbox, only.job.clone())),
            None if !all.iter().any(is_command) => {
                Err(error!(NotFound, "{name} runs no command; `airlock shell {name}` starts a shell"))
            }
            None => Err(error!(
                Invalid,
                "several processes run in {name}; give one's id, from `airlock ps {name}`"
            )),
        };
    };
    // The newest comes first, since pids are reused.
    let all: Vec<NamedProcess> =
        all.into_iter().rev().map(|info| NamedProcess { pid: info.pid.to_string(), id: info.job }).collect();
    let missing = || error!(NotFound, "no process {wanted:?}; `airlock ps -a {name}` lists them");
    let id = ids::find(&wanted, all.iter())?.ok_or_else(missing)?.id().to_owned();
    Ok((sandbox, id))
}

fn state(process: &ProcessInfo) -> (&'static str, Option<i32>) {
    let Some(done) = &process.done else { return ("running", None) };
    let Some(exit) = done.exit else { return ("failed", None) };
    let name = match exit.cause() {
        Cause::Exited => "exited",
        Cause::Signaled => "signaled",
        Cause::TimedOut => "timed_out",
        Cause::OutOfMemory => "out_of_memory",
    };
    (name, Some(Exit::from_guest(exit).code()))
}

pub async fn ps(sandbox: &Sandbox, all: bool, format: Format) -> Result<()> {
    let shown = processes(sandbox).await?.into_iter().filter(|process| all || process.done.is_none());
    let user = |process: &ProcessInfo| {
        if process.user.is_empty() { "root".into() } else { text::line(process.user.as_bytes()) }
    };
    if format.json {
        let row = |process: ProcessInfo| {
            json!({
                "id": process.job,
                "pid": process.pid,
                "state": state(&process).0,
                "exit_code": state(&process).1,
                "command": String::from_utf8_lossy(&process.command),
                "user": user(&process),
                "terminal": process.terminal,
                "started": print::timestamp(process.started_unix_ms),
            })
        };
        print::json(shown.map(row).collect::<Value>());
        return Ok(());
    }
    let row = |process: ProcessInfo| {
        let state = match state(&process) {
            (name, Some(code)) => format!("{name} ({code})"),
            (name, None) => name.into(),
        };
        let started = print::age(process.started_unix_ms);
        let command = text::line(&process.command);
        [process.job.clone(), process.pid.to_string(), user(&process), state, started, command]
    };
    print::table(["ID", "PID", "USER", "STATE", "STARTED", "COMMAND"], shown.map(row));
    Ok(())
}

pub async fn kill(wanted: ProcessRef, signal: i32) -> Result<()> {
    let (sandbox, id) = find(wanted.into()).await?;
    sandbox.signal(&id, signal).await
}

pub async fn attach(wanted: ProcessChoice, interactive: bool) -> Result<u8> {
    let (sandbox, id) = find(wanted).await?;
    Session::new(&sandbox, Role::Attach, interactive)?.join(sandbox.attach(&id).await?).await
}

pub async fn logs(wanted: ProcessChoice, follow: bool) -> Result<()> {
    let (sandbox, job) = find(wanted).await?;
    let mut process =
        sandbox.open_process(Open { job, offset: Some(0), observe: true, ..Open::default() }).await?;
    session::note_dropped_output(&process);
    let mut remaining = process.job.opened.produced.saturating_sub(process.job.opened.offset);
    while follow || remaining > 0 {
        let Item::Output(output) = process.job.next().await? else { break };
        remaining = remaining.saturating_sub(output.data.len() as u64);
        match stdio::write(output.stderr, output.data).await {
            Err(error) if error.kind() == std::io::ErrorKind::BrokenPipe => break,
            written => written.context("writing the output")?,
        }
    }
    process.job.leave().await
}

pub async fn stats(sandbox: &Sandbox, format: Format) -> Result<()> {
    let Some(reply::Kind::Stats(stats)) = sandbox.call(request::Kind::Stats(Empty {})).await? else {
        return Err(unexpected());
    };
    let stats = json!({
        "cpu_seconds": stats.cpu_micros as f64 / 1e6,
        "memory_used_bytes": stats.memory_used_bytes,
        "memory_total_bytes": stats.memory_total_bytes,
        "disk_used_bytes": stats.disk_used_bytes,
        "disk_total_bytes": stats.disk_total_bytes,
        "processes": stats.processes,
    });
    print::details(stats, format);
    Ok(())
}

#[test]
fn signals_go_by_name_or_number() {
    assert_eq!(
        ["term", "SIGWINCH", "sys", "34"].map(parse_signal),
        [Ok(libc::SIGTERM), Ok(libc::SIGWINCH), Ok(libc::SIGSYS), Ok(34)]
    );
    assert!(parse_signal("65").is_err() && parse_signal("NOPE").is_err());
}
