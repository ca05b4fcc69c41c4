//! `run`, `exec` and `shell`: the commands that start a process.

use std::ffi::OsString;

use airlock_client::internal::reply_of;
use airlock_client::{Command, Process, Sandbox};
use airlock_common::error::{Result, error};
use airlock_common::job;
use airlock_protocol::guest::work;
use airlock_protocol::host::SandboxRef;
use airlock_workspace::NewSandbox;

use crate::client::connect;
use crate::flags::{ExecFlags, ProcessFlags};
use crate::session::{Role, Session};
use crate::{print, terminal, workspace};

fn command(flags: ExecFlags, argv: Vec<OsString>, detach: bool) -> Result<Command> {
    let ProcessFlags { user, workdir, env } = flags.process;
    let mut command =
        Command::new(argv).user(user.unwrap_or_default()).current_dir(workdir.unwrap_or_default());
    if flags.tty {
        if flags.interactive && !detach && !terminal::stdin_is_terminal() {
            return Err(error!(Invalid, "stdin is not a terminal; use `exec -i`, without -t"));
        }
        let (rows, columns) = terminal::size();
        command = command.terminal(rows, columns);
    }
    command = env.iter().fold(command, |command, (name, value)| command.env(name, value));
    command = flags.timeout.into_iter().fold(command, Command::timeout);
    command.request.stdin = flags.interactive;
    Ok(command)
}

async fn in_foreground(sandbox: &Sandbox, role: Role, command: Command) -> Result<u8> {
    let session = Session::new(sandbox, role, command.request.stdin)?;
    session.join(sandbox.spawn(command).await?).await
}

async fn template_command(sandbox: &Sandbox) -> Result<Vec<Vec<u8>>> {
    let argv = reply_of(sandbox.api().inspect(SandboxRef { sandbox: sandbox.id().into() }).await)?.command;
    if argv.is_empty() {
        return Err(error!(Invalid, "the template has no CMD or ENTRYPOINT; give a command after --"));
    }
    Ok(argv.into_iter().map(String::into_bytes).collect())
}

pub async fn run(mut new: NewSandbox, flags: ExecFlags, argv: Vec<OsString>) -> Result<u8> {
    let mut command = command(flags, argv, false)?;
    let client = connect().await?;
    let has_workspace = new.workspace.is_some();
    let asks = new.options.request.egress.as_ref().is_some_and(|egress| egress.ask);
    new.options = new.options.ephemeral();
    let sandbox = new.create(&client).await?;
    let outcome = async {
        if command.request.argv.is_empty() {
            command.request.argv = template_command(&sandbox).await?;
        }
        tokio::select! {
            outcome = in_foreground(&sandbox, Role::Run, command) => outcome,
            never = crate::egress::note_questions(&sandbox), if asks => match never {},
        }
    }
    .await;
    let kept = if has_workspace { workspace::keep_result(&sandbox).await } else { Ok(()) };
    // If this fails, the supervisor still removes the sandbox when the CLI disconnects.
    if let Ok(removed) = reply_of(sandbox.api().remove(SandboxRef { sandbox: sandbox.id().into() }).await) {
        crate::egress::note_blocked(&removed);
    }
    if has_workspace {
        let _ = workspace::workspaces()?.collect_garbage(&client).await;
    }
    outcome.and_then(|code| kept.map(|()| code))
}

pub async fn exec(sandbox: &Sandbox, flags: ExecFlags, argv: Vec<OsString>, detach: bool) -> Result<u8> {
    let command = command(flags, argv, detach)?;
    if !detach {
        return in_foreground(sandbox, Role::Exec, command).await;
    }
    detach_from(sandbox.spawn(command).await?).await.map(|()| 0)
}

pub async fn start_service(sandbox: &Sandbox, flags: ExecFlags, argv: Vec<OsString>) -> Result<()> {
    let service = work::Kind::Service(command(flags, argv, true)?.request);
    detach_from(sandbox.open_process(job::open_request(service)).await?).await
}

async fn detach_from(process: Process) -> Result<()> {
    let id = process.id().to_owned();
    process.job.leave().await?;
    print::line(id);
    Ok(())
}

/// With no command, the agent starts the user's login shell.
pub async fn shell(sandbox: &Sandbox, process: ProcessFlags) -> Result<u8> {
    exec(sandbox, ExecFlags { interactive: true, tty: true, timeout: None, process }, Vec::new(), false).await
}
