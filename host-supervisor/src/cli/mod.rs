//! The command line. Only results go to stdout; progress and errors go to stderr.

mod args;
mod copy;
mod doctor;
mod egress;
mod exec;
mod forward;
mod nodes;
mod operate;
mod print;
mod processes;
mod sandboxes;
mod secrets;
mod serve;
mod session;
mod snapshots;
mod stdio;
mod templates;
mod terminal;

use std::process::ExitCode;

use airlock_protocol::host::{ForkRequest, Restore, ResumeRequest, RollbackRequest};
use clap::{CommandFactory, Parser};

use self::args::{Action, Cli, Cold};
use self::print::note;
use crate::client::{Client, Sandbox, answer};
use crate::error::{Context, ErrorKind, Result};
use crate::home::Home;

/// Airlock's own failure. As in Docker, it is a code that commands seldom use.
const FAILED: u8 = 125;

pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(usage) => {
            let _ = usage.print();
            return ExitCode::from(if usage.use_stderr() { FAILED } else { 0 });
        }
    };
    let mut builder = match cli.action {
        Action::Supervisor { .. } => {
            crate::heap::limit_arenas();
            tokio::runtime::Builder::new_multi_thread()
        }
        _ => tokio::runtime::Builder::new_current_thread(),
    };
    let outcome = builder.enable_all().build().context("starting").and_then(|runtime| {
        let outcome = runtime.block_on(dispatch(cli));
        // A thread may be blocked on stdin for ever.
        runtime.shutdown_background();
        outcome
    });
    ExitCode::from(outcome.unwrap_or_else(|error| {
        note(&error);
        match error.kind() {
            ErrorKind::CommandNotFound => 127,
            ErrorKind::NotExecutable => 126,
            _ => FAILED,
        }
    }))
}

async fn connect() -> Result<Client> {
    let program = || std::env::current_exe().context("finding the airlock binary");
    Ok(Client::starting(&Home::from_env()?, program).await?.with_progress(|line| note(line)))
}

async fn open(sandbox: &str) -> Result<Sandbox> {
    Ok(connect().await?.unchecked(sandbox))
}

/// Does a thing to each of several, and prints those that it worked for. It goes on past a failure.
async fn for_each<T>(names: Vec<String>, act: impl AsyncFn(&Client, String) -> Result<T>) -> Result<u8> {
    let (client, mut code) = (connect().await?, 0);
    for name in names {
        match act(&client, name.clone()).await {
            Ok(_) => print::line(name),
            Err(error) => {
                note(error);
                code = FAILED;
            }
        }
    }
    Ok(code)
}

/// Returns the exit code.
async fn dispatch(Cli { backend, action }: Cli) -> Result<u8> {
    let restore = |cold: Cold| Restore { cold: cold.cold, backend: sandboxes::backend_name(backend) };
    match action {
        Action::Run { sandbox, exec, command } => {
            return exec::run(sandboxes::options(sandbox, backend), exec, command).await;
        }
        Action::Exec { exec, detach, sandbox, command } => {
            return exec::exec(&open(&sandbox).await?, exec, command, detach).await;
        }
        Action::Shell { process, sandbox } => return exec::shell(&open(&sandbox).await?, process).await,
        Action::Ps { format, all, sandbox } => processes::ps(&open(&sandbox).await?, all, format).await?,
        Action::Attach { no_stdin, process } => return processes::attach(process, !no_stdin).await,
        Action::Logs { follow, process } => processes::logs(process, follow).await?,
        Action::Kill { signal, process } => processes::kill(process, signal).await?,
        Action::Stats { format, sandbox } => processes::stats(&open(&sandbox).await?, format).await?,
        Action::Cp { flags, source, destination } => copy::copy(source, destination, flags).await?,
        Action::Forward { sandbox, ports } => forward::forward(&sandbox, ports).await?,
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "airlock", &mut script);
            print::line(String::from_utf8_lossy(&script));
        }
        Action::Create { sandbox, env } => {
            sandboxes::create(sandboxes::options(sandbox, backend), env).await?
        }
        Action::Mcp { sandbox, env, limits } => {
            let mut options = sandboxes::options(sandbox, backend);
            options.0.env.extend(env);
            crate::mcp::serve(|| Box::pin(connect()), options, limits).await?
        }
        Action::Ls { format, quiet, label } => sandboxes::list(format, quiet, label).await?,
        Action::Inspect { format, sandbox } => sandboxes::inspect(sandbox, format).await?,
        Action::Rm { sandboxes } => {
            return for_each(sandboxes, async |client, id| client.unchecked(&id).remove().await).await;
        }
        Action::Pause { sandboxes } => {
            return for_each(sandboxes, async |client, id| client.unchecked(&id).pause().await).await;
        }
        Action::Resume { cold, sandboxes } => {
            let how = Some(restore(cold));
            return for_each(sandboxes, async |client, sandbox| {
                answer(client.api().resume(ResumeRequest { sandbox, how: how.clone() }).await)
            })
            .await;
        }
        Action::Checkpoint { format, name, sandbox } => snapshots::checkpoint(sandbox, name, format).await?,
        Action::Rollback { cold, sandbox, checkpoint } => {
            let request = RollbackRequest { sandbox, checkpoint, how: Some(restore(cold)) };
            answer(connect().await?.api().rollback(request).await)?;
        }
        Action::Fork { count, cold, no_secrets, source } => {
            let how = Some(restore(cold));
            snapshots::fork(ForkRequest { source, count, how, no_secrets, ..Default::default() }).await?
        }
        Action::Diff { format, sandbox, checkpoint } => snapshots::diff(sandbox, checkpoint, format).await?,
        Action::Snapshot(action) => return snapshots::manage(action).await,
        Action::Egress(action) => egress::manage(action).await?,
        Action::Secret(action) => return secrets::manage(action).await,
        Action::Template(action) => return templates::manage(action, backend).await,
        Action::Serve(flags) => serve::serve(flags, sandboxes::backend_name(backend)).await?,
        Action::Key(action) => return serve::manage_keys(action).await,
        Action::Node(action) => nodes::manage(action).await?,
        Action::Gc { format } => snapshots::collect_garbage(format).await?,
        Action::Doctor { format } => return doctor::doctor(backend, format),
        Action::Shutdown => sandboxes::shutdown().await?,
        Action::Events { format } => operate::events(format).await?,
        Action::Metrics => operate::metrics().await?,
        Action::Restart => operate::restart().await?,
        Action::Supervisor { replace } => operate::supervise(replace).await?,
        Action::Manual { folder } => {
            clap_mangen::generate_to(Cli::command(), folder).context("writing the manual")?
        }
    }
    Ok(0)
}
