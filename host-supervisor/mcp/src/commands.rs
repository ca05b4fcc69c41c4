//! The tools that run commands.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use airlock_client::internal::reply_of;
use airlock_client::{Command, Process};
use airlock_common::error::{Error, Result, error, from_status, unexpected};
use airlock_common::job::Item;
use airlock_protocol::guest::Exit;
use airlock_protocol::guest::exit::Cause;
use airlock_protocol::host::EgressLogRequest;
use tokio::time::sleep;

use crate::clip::ClippedOutput;
use crate::progress::Activity;
use crate::session::{Session, TrackedSandbox};
use crate::timeout::{GUEST_TIMEOUT, timed_out, with_timeout};
use crate::tools::{Run, Wait};

const DEFAULT_RUN_SECONDS: u32 = 120;
const DEFAULT_WAIT_SECONDS: u32 = 10;
/// This is the `verdict` of a refusal, in host.proto's `EgressEntry`.
const DENIED: &str = "denied";
const MAX_BLOCKED: usize = 8;
const BASH_OR_SH: &str = r#"command -v bash >/dev/null && exec bash -c "$1"; exec /bin/sh -c "$1""#;

pub fn cancelled() -> Error {
    error!(Refused, "the call was cancelled")
}

fn seconds(count: u32) -> Duration {
    Duration::from_secs(count.into())
}

pub async fn run(
    session: &Session,
    run: Run,
    activity: &Activity,
    cancel: impl Future<Output = ()>,
) -> Result<String> {
    let tracked = session.find(&run.sandbox).await?;
    let limit = seconds(run.timeout_seconds.map_or(DEFAULT_RUN_SECONDS, u32::from));
    let mut command = Command::new(["/bin/sh", "-c", BASH_OR_SH, "sh", &run.command])
        .current_dir(run.cwd.unwrap_or_default());
    if run.timeout_seconds.is_some() || !run.background {
        command = command.timeout(limit);
    }
    let mut process = with_timeout(tracked.sandbox.spawn(command)).await?;
    if run.background {
        let id = process.id().to_owned();
        with_timeout(process.job.leave()).await?;
        return Ok(format!("started process {id}"));
    }
    let mut output = ClippedOutput::new(session.limits.max_output);
    let ended = tokio::select! {
        exit = follow(&mut process, &mut output, activity) => exit,
        () = sleep(limit + GUEST_TIMEOUT) => Err(timed_out()),
        () = cancel => Err(cancelled()),
    };
    if ended.is_err() {
        let _ = with_timeout(process.signal(libc::SIGKILL)).await;
    }
    Ok(report(&tracked, output, Some(ended?)).await)
}

pub async fn wait(
    session: &Session,
    wait: Wait,
    activity: &Activity,
    cancel: impl Future<Output = ()>,
) -> Result<String> {
    let tracked = session.find(&wait.sandbox).await?;
    let mut process = with_timeout(tracked.sandbox.attach(&wait.process)).await?;
    if wait.kill {
        // It may have ended already. The result says whether it still runs.
        let _ = with_timeout(process.signal(libc::SIGKILL)).await;
    }
    let mut output = ClippedOutput::new(session.limits.max_output);
    if process.dropped() > 0 {
        output.push(format!("[{} earlier bytes left out]\n", process.dropped()).as_bytes());
    }
    let exit = tokio::select! {
        exit = follow(&mut process, &mut output, activity) => Some(exit?),
        () = sleep(seconds(wait.timeout_seconds.map_or(DEFAULT_WAIT_SECONDS, u32::from))) => None,
        () = cancel => return Err(cancelled()),
    };
    // Leaving acknowledges this output, so that the next call starts after it.
    let _ = with_timeout(process.job.leave()).await;
    Ok(report(&tracked, output, exit).await)
}

async fn follow(process: &mut Process, output: &mut ClippedOutput, activity: &Activity) -> Result<Exit> {
    loop {
        match process.job.next().await? {
            Item::Output(chunk) => {
                output.push(&chunk.data);
                activity.push(&chunk.data);
            }
            Item::Done(Some(exit)) => return Ok(exit),
            Item::Done(None) | Item::OutputEnd => return Err(unexpected()),
        }
    }
}

async fn report(tracked: &TrackedSandbox, output: ClippedOutput, exit: Option<Exit>) -> String {
    let mut text = output.into_text();
    for refusal in newly_blocked(tracked).await.unwrap_or_default() {
        text += &format!("[Airlock's gateway blocked {refusal}. Only the user can change its rules.]\n");
    }
    let Some(exit) = exit else { return text + "[still running]" };
    text + &match exit.cause() {
        Cause::Exited => format!("[exit code {}]", exit.code),
        Cause::Signaled => format!("[killed by signal {}]", exit.signal),
        Cause::TimedOut => "[timed out, and was killed; raise timeout_seconds, or use background]".into(),
        Cause::OutOfMemory => "[killed for want of memory]".into(),
    }
}

/// Results list what was blocked, or a model would take a refusal for a broken network and keep retrying.
async fn newly_blocked(TrackedSandbox { sandbox, reported_ms }: &TrackedSandbox) -> Result<BTreeSet<String>> {
    let request = EgressLogRequest { sandbox: sandbox.id().into(), follow: false };
    let mut entries = reply_of(sandbox.api().egress_log(request).await)?;
    let since = reported_ms.load(Relaxed);
    let mut blocked = BTreeSet::new();
    while let Some(entry) = entries.message().await.map_err(from_status)? {
        if entry.verdict != DENIED || entry.unix_ms <= since {
            continue;
        }
        reported_ms.fetch_max(entry.unix_ms, Relaxed);
        if blocked.len() < MAX_BLOCKED {
            let port = if entry.port == 0 { String::new() } else { format!(":{}", entry.port) };
            blocked.insert(format!("{:.255}{port}{:.100}: {:.200}", entry.host, entry.path, entry.reason));
        }
    }
    Ok(blocked)
}
