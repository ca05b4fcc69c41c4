//! Runs the command that was parsed.

use airlock_common::error::{Context, Result};
use airlock_common::home::Home;
use airlock_protocol::host::{ResizeRequest, Restore};
use clap::CommandFactory;

use crate::args::{Action, Cli};
use crate::client::{connect, for_each, open};
use crate::flags::{Cold, backend_name};
use crate::supervisor::{self, RunSupervisor};
use crate::{
    console, copy, doctor, egress, exec, forward, history, nodes, print, processes, sandboxes, secrets,
    serve, snapshots, ssh, storage, templates, volumes, workspace,
};

/// Returns the exit code.
pub async fn dispatch(Cli { backend, action }: Cli, run_supervisor: RunSupervisor) -> Result<u8> {
    let restore = |cold: Cold| Restore { cold: cold.cold, backend: backend_name(backend), hold: false };
    match action {
        Action::Agent(flags) => return crate::agent::run(*flags, backend).await,
        Action::Run { sandbox, exec, command } => {
            return exec::run(sandboxes::options(sandbox, backend)?, exec, command).await;
        }
        Action::Exec { exec, restart: true, sandbox, command, .. } => {
            exec::start_service(&open(&sandbox).await?, exec, command).await?
        }
        Action::Exec { exec, detach, sandbox, command, .. } => {
            return exec::exec(&open(&sandbox).await?, exec, command, detach).await;
        }
        Action::Shell { process, sandbox } => return exec::shell(&open(&sandbox).await?, process).await,
        Action::Ssh { stdio: true, destination, .. } => ssh::serve(&destination).await?,
        Action::Ssh { destination, command, .. } => ssh::connect(&destination, command).await?,
        Action::SshConfig => ssh::print_config()?,
        Action::Ps { format, all, sandbox } => processes::ps(&open(&sandbox).await?, all, format).await?,
        Action::Attach { no_stdin, process } => return processes::attach(process, !no_stdin).await,
        Action::Logs { follow, process } => processes::logs(process, follow).await?,
        Action::Kill { signal, process } => processes::kill(process, signal).await?,
        Action::Stats { format, sandbox } => processes::stats(&open(&sandbox).await?, format).await?,
        Action::Cp { flags, source, destination } => copy::copy(source, destination, flags).await?,
        Action::Workspace(action) => workspace::manage(action).await?,
        Action::Forward { sandbox, ports } => forward::forward(&sandbox, ports).await?,
        Action::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "airlock", &mut script);
            print::line(String::from_utf8_lossy(&script));
        }
        Action::Create { sandbox, env } => {
            sandboxes::create(sandboxes::options(sandbox, backend)?, env).await?
        }
        Action::Mcp { sandbox, env, limits } => {
            let mut new = sandboxes::options(sandbox, backend)?;
            new.options.request.env.extend(env);
            airlock_mcp::serve(|| Box::pin(connect()), new, limits).await?
        }
        Action::Ls { format, quiet, label } => sandboxes::list(format, quiet, label).await?,
        Action::Inspect { format, sandbox } => sandboxes::inspect(sandbox, format).await?,
        Action::Rm { sandboxes } => {
            return for_each(sandboxes, async |client, id| client.sandbox_unchecked(&id).remove().await)
                .await;
        }
        Action::Pause { sandboxes } => {
            return for_each(sandboxes, async |client, id| client.sandbox_unchecked(&id).pause().await).await;
        }
        Action::Resume { cold, sandboxes } => return snapshots::resume(sandboxes, restore(cold)).await,
        Action::Resize { size, cold, sandbox } => {
            sandboxes::resize(ResizeRequest { sandbox, size: size.into_message(), how: Some(restore(cold)) })
                .await?
        }
        Action::Checkpoint { format, name, sandbox } => snapshots::checkpoint(sandbox, name, format).await?,
        Action::Rollback(flags) => return snapshots::roll_back(flags, backend_name(backend)).await,
        Action::Fork(flags) => return snapshots::fork(flags, backend_name(backend)).await,
        Action::History(flags) => history::show(flags).await?,
        Action::Diff { format, sandbox, checkpoint } => snapshots::diff(sandbox, checkpoint, format).await?,
        Action::Snapshot(action) => return snapshots::manage(action).await,
        Action::Storage(action) => storage::manage(action).await?,
        Action::Volume(action) => return volumes::manage(action).await,
        Action::Egress(action) => egress::manage(action).await?,
        Action::Secret(action) => return secrets::manage(action).await,
        Action::Template(action) => return templates::manage(action, backend).await,
        Action::Console { port } => console::serve(port.unwrap_or(0), backend_name(backend)).await?,
        Action::Serve(flags) => serve::serve(flags, backend_name(backend)).await?,
        Action::Key(action) => return serve::manage_keys(action).await,
        Action::Node(action) => nodes::manage(action).await?,
        Action::Gc { format } => snapshots::collect_garbage(format).await?,
        Action::Doctor { format, full } => return doctor::doctor(backend, format, full).await,
        Action::Shutdown => supervisor::shutdown(&Home::from_env()?).await?,
        Action::Events { format } => supervisor::events(format).await?,
        Action::Metrics => supervisor::metrics().await?,
        Action::Restart => supervisor::restart().await?,
        Action::Supervisor { replace } => run_supervisor(Home::from_env()?, replace).await?,
        Action::Manual { folder } => {
            clap_mangen::generate_to(Cli::command(), folder).context("writing the manual")?
        }
    }
    Ok(0)
}
