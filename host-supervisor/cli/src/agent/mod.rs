//! `agent`: runs a coding agent on a copy of a project, and ends with what it changed.

mod attempts;
mod definition;
mod key;
mod template;

use std::ffi::OsString;
use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

use airlock_client::internal::reply_of;
use airlock_client::{Client, Command, Exit, Sandbox};
use airlock_common::config::BackendChoice;
use airlock_common::error::{Result, error};
use airlock_common::home::{Folder, Home};
use airlock_common::units::{self, parse_time};
use airlock_common::{files, ids, text};
use airlock_protocol::guest::{Empty, reply, request};
use airlock_protocol::host::{CreateRequest, SandboxRef};

use self::definition::Definition;
use crate::client::connect;
use crate::flags::{KeyValue, SandboxFlags, parse_variable};
use crate::session::{Role, Session};
use crate::workspace_flags::Mapping;
use crate::{egress, print, sandboxes, terminal, workspace};

/// The sandbox outlives the command, so it gives its memory back once nobody uses it.
const IDLE_PAUSE: Duration = Duration::from_mins(15);
const IDLE_CPU_PERCENT: u32 = 2;
const SETUP_TIMEOUT: Duration = Duration::from_hours(1);

#[derive(clap::Args)]
pub struct AgentFlags {
    /// claude, codex, opencode, or one of the config's [agents]
    agent: String,
    /// The project, of which the agent gets a copy [default: .]
    #[arg(conflicts_with = "workspace")]
    dir: Option<PathBuf>,
    /// Run this many attempts at the task, unattended, and compare them
    #[arg(short = 'n', long, value_name = "N", conflicts_with = "ttl", value_parser = clap::value_parser!(u32).range(1..=256))]
    attempts: Option<u32>,
    /// First install the agent again, which brings its newest version
    #[arg(long)]
    update: bool,
    /// Set a variable. A bare NAME takes its value from here
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    env: Vec<KeyValue>,
    /// Kill the agent and all that it started after this long
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    timeout: Option<Duration>,
    /// For the agent, such as its task
    #[arg(last = true)]
    args: Vec<OsString>,
    #[command(flatten, next_help_heading = "The sandbox, whose template is the one to install the agent on")]
    sandbox: SandboxFlags,
}

/// Returns the exit code.
pub async fn run(flags: AgentFlags, backend: Option<BackendChoice>) -> Result<u8> {
    let AgentFlags { agent, dir, attempts, update, env, timeout, args, mut sandbox } = flags;
    let home = Home::from_env()?;
    let agent = Definition::load(&home, &agent)?;
    if attempts.is_some() && args.is_empty() {
        return Err(error!(Invalid, "attempts run unattended; give the task after --"));
    }
    let name = sandbox.name.take().unwrap_or_else(|| format!("{}-{}", agent.name, &ids::new()[..6]));
    ids::check_name(&name)?;
    sandbox.workspace.workspace.get_or_insert_with(|| Mapping::new(dir.unwrap_or(".".into())));
    let mut new = sandboxes::options(sandbox, backend)?;
    // The workspace is read only after the template's build, which may be long.
    if let Some(dir) = new.workspace.as_ref().map(|project| &project.dir).filter(|dir| !dir.is_dir()) {
        return Err(error!(NotFound, "{dir:?} is not a folder; give the project's, and put a task after --"));
    }

    let client = connect().await?;
    let request = &mut new.options.request;
    add_defaults(request, &agent, env)?;
    let rules = request.egress.get_or_insert_default();
    key::grant(&client, &agent, &mut rules.secrets).await?;
    if let Some(model) = agent.fields.checkpoint_on.as_ref().filter(|model| !model.is_empty()) {
        // Without reflinks, each checkpoint copies the disk and the memory.
        if request.keep_checkpoints != 0
            || files::has_reflinks(&home.folder(Folder::Scratch)).unwrap_or(false)
        {
            rules.checkpoint_on.extend(model.iter().cloned());
        } else if rules.checkpoint_on.is_empty() {
            print::note(
                "turns can't be rewound, since checkpoints are full copies here; `airlock storage init` mends that",
            );
        }
    }
    let can_rewind = !rules.checkpoint_on.is_empty();
    let asks = rules.ask;
    request.template = template::prepare(&client, &agent, request, update).await?;
    match attempts {
        // The attempts' source is of no use once they have been forked.
        Some(_) => request.ephemeral = true,
        None => request.name.clone_from(&name),
    }
    let sandbox = new.create(&client).await?;

    let has_terminal = attempts.is_none() && terminal::stdin_is_terminal() && std::io::stdout().is_terminal();
    let command = Command::new(if has_terminal { agent.interactive(&args) } else { agent.batch(&args) });
    let command = timeout.into_iter().fold(command, Command::timeout);
    let run = Run { client, agent, name, can_rewind, asks };
    if let Err(error) = run.set_up(&sandbox).await {
        let _ = sandbox.remove().await;
        return Err(error);
    }
    match attempts {
        Some(count) => run.attempts(sandbox, count, command).await,
        None => run.alone(&sandbox, command, has_terminal).await,
    }
}

/// Adds what the agent's definition gives, and the flags don't.
fn add_defaults(request: &mut CreateRequest, agent: &Definition, env: Vec<KeyValue>) -> Result<()> {
    let fields = &agent.fields;
    request.env.extend(fields.env.clone().into_iter().chain(env));
    if let Some(key) = fields.keys.iter().flatten().find(|key| request.env.contains_key(&key.variable)) {
        let name = &key.variable;
        return Err(error!(
            Invalid,
            "setting {name} would put the key in the sandbox; leave that out, and it is sent as a secret"
        ));
    }
    request.labels.entry("agent".into()).or_insert_with(|| agent.name.clone());
    request.egress.get_or_insert_default().allow.extend(fields.allow.iter().flatten().cloned());
    if request.cpus == 0 {
        request.cpus = fields.cpus.unwrap_or(0);
    }
    for (bytes, default) in
        [(&mut request.memory_bytes, fields.memory), (&mut request.disk_bytes, fields.disk)]
    {
        if *bytes == 0 {
            *bytes = default.map_or(0, |default| default.0);
        }
    }
    if request.idle_pause_ms == 0 {
        request.idle_pause_ms = units::millis(IDLE_PAUSE);
        request.idle_cpu_percent = IDLE_CPU_PERCENT;
    }
    Ok(())
}

struct Run {
    client: Client,
    agent: Definition,
    name: String,
    can_rewind: bool,
    asks: bool,
}

impl Run {
    async fn set_up(&self, sandbox: &Sandbox) -> Result<()> {
        let Some(script) = &self.agent.fields.setup else { return Ok(()) };
        let output = sandbox.run(Command::new(["sh", "-ec", script]).timeout(SETUP_TIMEOUT)).await?;
        if output.exit == Exit::Code(0) {
            return Ok(());
        }
        let lines = text::last_lines(&[output.stdout, output.stderr].join(&b'\n'), 10);
        Err(error!(Other, "the setup of {} ended with {}{lines}", self.agent.name, output.exit.code()))
    }

    async fn alone(&self, sandbox: &Sandbox, mut command: Command, has_terminal: bool) -> Result<u8> {
        let name = &self.name;
        if has_terminal {
            let (rows, columns) = terminal::size();
            command = command.terminal(rows, columns);
        }
        // An agent with no terminal reads stdin to its end, which a keyboard doesn't send.
        command.request.stdin = has_terminal || !terminal::stdin_is_terminal();
        let session = Session::new(sandbox, Role::Exec, command.request.stdin)?;
        let process = match sandbox.spawn(command).await {
            Ok(process) => process,
            Err(error) => {
                let _ = sandbox.remove().await;
                return Err(error);
            }
        };
        print::note(format_args!("{} is running in the sandbox {name}", self.agent.name));
        let id = process.id().to_owned();
        let code = tokio::select! {
            code = session.join(process) => code?,
            never = egress::note_questions(sandbox), if self.asks => match never {},
        };
        until_interrupted(async {
            if is_running(sandbox, &id).await? {
                print::note(format_args!(
                    "it is still running; to see its changes: airlock workspace diff {name}"
                ));
                return Ok(code);
            }
            self.note_blocked(name).await;
            workspace::report(&workspace::collect(&self.client, name).await?)?;
            self.note_next_steps(name, name);
            Ok(code)
        })
        .await
    }

    async fn attempts(&self, source: Sandbox, count: u32, command: Command) -> Result<u8> {
        let names = attempts::fork(&source, &self.name, count).await;
        let _ = source.remove().await;
        let names = names?;
        let all = names.join(" ");
        print::note(format_args!("{} is running in the sandboxes {all}", self.agent.name));
        let attempts = attempts::run(&self.client, names, command, self.asks).await?;
        until_interrupted(async {
            for attempt in &attempts {
                self.note_blocked(&attempt.name).await;
            }
            let code = attempts::compare(&self.client, &attempts).await;
            print::note("to read one, or compare two: airlock workspace diff ATTEMPT [OTHER]");
            print::note("to take one: airlock workspace apply ATTEMPT");
            self.note_next_steps("ATTEMPT", &all);
            Ok(code)
        })
        .await
    }

    async fn note_blocked(&self, name: &str) {
        if let Ok(sandbox) = reply_of(self.client.api().inspect(SandboxRef { sandbox: name.into() }).await) {
            egress::note_blocked(&sandbox);
        }
    }

    fn note_next_steps(&self, one: &str, all: &str) {
        print::note(format_args!("to go on: airlock exec -it {one} -- {}", self.agent.resume()));
        if self.can_rewind {
            print::note(format_args!(
                "to rewind: airlock snapshot ls {one}; airlock rollback --hold {one} CHECKPOINT; airlock attach {one}"
            ));
        }
        print::note(format_args!("to remove: airlock rm {all}"));
    }
}

/// The user may have detached.
async fn is_running(sandbox: &Sandbox, process: &str) -> Result<bool> {
    let reply = sandbox.call(request::Kind::Processes(Empty {})).await?;
    Ok(matches!(reply, Some(reply::Kind::Processes(list))
        if list.processes.iter().any(|info| info.job == process && info.done.is_none())))
}

/// Once signals have been forwarded to an agent, Ctrl-C no longer ends this process by itself.
async fn until_interrupted(work: impl Future<Output = Result<u8>>) -> Result<u8> {
    tokio::select! {
        code = work => code,
        _ = tokio::signal::ctrl_c() => Ok(Exit::Signal(libc::SIGINT).code() as u8),
    }
}
