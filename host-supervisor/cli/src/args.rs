//! The commands. Their doc comments are the text of `--help`.

use std::ffi::OsString;
use std::path::PathBuf;

use airlock_common::config::BackendChoice;
use clap::{ArgGroup, Parser, Subcommand};

use crate::egress::EgressAction;
use crate::flags::{
    Cold, CopyFlags, ExecFlags, Format, KeyValue, NewSize, ProcessFlags, ProcessRef, SandboxFlags,
    parse_variable,
};
use crate::processes::ProcessChoice;
use crate::secrets::SecretAction;
use crate::serve::{KeyAction, ServeFlags};
use crate::snapshots::{ForkFlags, RollbackFlags, SnapshotAction};
use crate::templates::TemplateAction;

/// Root for an AI agent, in a microVM of its own
#[derive(Parser)]
#[command(name = "airlock", version)]
pub struct Cli {
    /// The hypervisor for new sandboxes [default: config.toml's, else auto]
    #[arg(long, global = true, env = "AIRLOCK_BACKEND", help_heading = "Global options")]
    pub backend: Option<BackendChoice>,
    #[command(subcommand)]
    pub action: Action,
}

#[derive(Subcommand)]
pub enum Action {
    /// Run a coding agent on a copy of a project, and show what it changed
    Agent(Box<crate::agent::AgentFlags>),
    /// Run a command in a new sandbox, then remove it
    Run {
        #[command(flatten)]
        sandbox: SandboxFlags,
        #[command(flatten)]
        exec: ExecFlags,
        /// [default: the template's ENTRYPOINT and CMD]
        #[arg(required_unless_present = "template", trailing_var_arg = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
    /// Create a sandbox, and print its id
    Create {
        #[command(flatten)]
        sandbox: SandboxFlags,
        /// Set a variable for every command. A bare NAME takes its value from here
        #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_variable)]
        env: Vec<KeyValue>,
    },
    /// Run a command in a sandbox
    Exec {
        #[command(flatten)]
        exec: ExecFlags,
        /// Leave it running, and print its id
        #[arg(short, long)]
        detach: bool,
        /// Start it again when it exits, and after a cold boot, until it is killed
        #[arg(long, requires = "detach", conflicts_with_all = ["interactive", "tty"])]
        restart: bool,
        sandbox: String,
        #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
    /// Open a login shell on a terminal. Ctrl-P Ctrl-Q detaches
    Shell {
        #[command(flatten)]
        process: ProcessFlags,
        sandbox: String,
    },
    /// Open a shell or run a command with this host's ssh
    Ssh {
        /// Be the server for one connection on stdin and stdout, as ssh's ProxyCommand
        #[arg(long, conflicts_with = "command")]
        stdio: bool,
        #[arg(value_name = "[USER@]SANDBOX")]
        destination: String,
        #[arg(trailing_var_arg = true, value_name = "CMD")]
        command: Vec<OsString>,
    },
    /// Print the lines for ~/.ssh/config by which ssh, scp and editors reach SANDBOX.airlock
    SshConfig,
    /// List the commands that were started in a sandbox
    Ps {
        #[command(flatten)]
        format: Format,
        /// Also those that have ended
        #[arg(short, long)]
        all: bool,
        sandbox: String,
    },
    /// Join a process, from its first unread output. A held sandbox goes on
    Attach {
        /// Don't pass stdin to it
        #[arg(long)]
        no_stdin: bool,
        #[command(flatten)]
        process: ProcessChoice,
    },
    /// Print a process's last 1 MiB of output
    Logs {
        /// Go on until it ends
        #[arg(short, long)]
        follow: bool,
        #[command(flatten)]
        process: ProcessChoice,
    },
    /// Signal a process's group. KILL reaches all that it started
    Kill {
        #[arg(short, long, default_value = "KILL", value_parser = crate::processes::parse_signal)]
        signal: i32,
        #[command(flatten)]
        process: ProcessRef,
    },
    /// Copy a file or a tree. One side or both are SANDBOX:PATH, and - is a tar stream
    Cp {
        #[command(flatten)]
        flags: CopyFlags,
        source: OsString,
        destination: OsString,
    },
    /// See what a sandbox did to the project that --workspace sent, and take it
    #[command(subcommand)]
    Workspace(crate::workspace::WorkspaceAction),
    /// Reach a sandbox's TCP port from this host's loopback, and print the address
    Forward {
        sandbox: String,
        #[arg(value_name = "[[ADDRESS:]LOCAL:]PORT", value_parser = crate::forward::parse_ports)]
        ports: crate::forward::Ports,
    },
    /// Show a sandbox's use of CPU, memory and disk
    Stats {
        #[command(flatten)]
        format: Format,
        sandbox: String,
    },
    /// List sandboxes
    #[command(visible_alias = "list")]
    Ls {
        #[command(flatten)]
        format: Format,
        /// Print only ids
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
        /// Only those with this label
        #[arg(short, long, value_name = "KEY[=VALUE]")]
        label: Vec<String>,
    },
    /// Show all that is known of a sandbox
    Inspect {
        #[command(flatten)]
        format: Format,
        sandbox: String,
    },
    /// Remove sandboxes, with their disks
    Rm {
        #[arg(required = true, value_name = "SANDBOX")]
        sandboxes: Vec<String>,
    },
    /// Save sandboxes to disk, and free their memory
    Pause {
        #[arg(required = true, value_name = "SANDBOX")]
        sandboxes: Vec<String>,
    },
    /// Bring paused sandboxes back, with their memory and processes, or let held ones go on
    Resume {
        #[command(flatten)]
        cold: Cold,
        #[arg(required = true, value_name = "SANDBOX")]
        sandboxes: Vec<String>,
    },
    /// Grow a sandbox's disk while it runs, or boot it again with other CPUs and memory
    #[command(group(ArgGroup::new("change").args(["cpus", "memory", "disk", "cold"]).multiple(true).required(true)))]
    Resize {
        #[command(flatten)]
        size: NewSize,
        #[command(flatten)]
        cold: Cold,
        sandbox: String,
    },
    /// Save a sandbox's memory and disk while it runs, and print the checkpoint's id
    Checkpoint {
        #[command(flatten)]
        format: Format,
        /// A name that works wherever the id does
        #[arg(long)]
        name: Option<String>,
        sandbox: String,
    },
    /// Put a sandbox back as it was at a checkpoint
    Rollback(RollbackFlags),
    /// Copy a sandbox or a checkpoint, with its memory and processes, and print the new ids
    Fork(ForkFlags),
    /// List the files added, changed and deleted since the template, or since a checkpoint
    Diff {
        #[command(flatten)]
        format: Format,
        sandbox: String,
        checkpoint: Option<String>,
    },
    /// List, remove, verify, export and import checkpoints
    #[command(subcommand)]
    Snapshot(SnapshotAction),
    /// Make checkpoints and forks share their blocks, and show the disk's use
    #[command(subcommand)]
    Storage(crate::storage::StorageAction),
    /// Make, list and remove folders that outlive sandboxes, and that several can mount
    #[command(subcommand)]
    Volume(crate::volumes::VolumeAction),
    /// Change what a sandbox may reach, and see what it tried
    #[command(subcommand)]
    Egress(EgressAction),
    /// Keep credentials on the host, for the gateway to put into requests
    #[command(subcommand)]
    Secret(SecretAction),
    /// Build, list and remove what sandboxes start from
    #[command(subcommand)]
    Template(TemplateAction),
    /// Serve a web page for watching, comparing and approving until Ctrl-C, and print its link
    Console {
        /// The port on loopback [default: a free one]
        #[arg(long)]
        port: Option<u16>,
    },
    /// Serve E2B's API until Ctrl-C, and print the variables that its SDKs need
    Serve(ServeFlags),
    /// Make, list and remove the keys that `serve` accepts
    #[command(subcommand)]
    Key(KeyAction),
    /// List and drain the nodes of a cluster
    #[command(subcommand)]
    Node(crate::nodes::NodeAction),
    /// Serve a sandbox to an MCP client, on stdin and stdout
    Mcp {
        #[command(flatten)]
        sandbox: SandboxFlags,
        /// Set a variable for every command. A bare NAME takes its value from here
        #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_variable)]
        env: Vec<KeyValue>,
        #[command(flatten)]
        limits: airlock_mcp::Limits,
    },
    /// Free the images, cached files and workspaces that nothing refers to
    Gc {
        #[command(flatten)]
        format: Format,
    },
    /// Check what this host can do
    Doctor {
        /// Also time a create, an exec, a checkpoint, a fork and the gateway, for a report that is safe to share
        #[arg(long)]
        full: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Print what happens to sandboxes, until Ctrl-C
    Events {
        #[command(flatten)]
        format: Format,
    },
    /// Show what sandboxes have done, also after they are gone
    History(crate::history::HistoryFlags),
    /// Print the supervisor's metrics, as Prometheus reads them
    Metrics,
    /// Replace the supervisor with this binary's. Sandboxes keep running
    Restart,
    /// Print a completion script for a shell
    Completions { shell: clap_complete::Shell },
    /// Pause every sandbox, and stop the supervisor
    Shutdown,
    #[command(name = airlock_client::daemon::SUBCOMMAND, hide = true)]
    Supervisor {
        /// Take over from one that is running
        #[arg(long)]
        replace: bool,
    },
    /// Write the manual's pages into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

#[test]
fn the_arguments_are_consistent() {
    <Cli as clap::CommandFactory>::command().debug_assert();
}
