//! The flags that several commands share. Their doc comments are the text of `--help`.

use std::path::PathBuf;
use std::time::Duration;

use airlock_common::config::BackendChoice;
use airlock_common::units::{parse_size, parse_time};
use airlock_protocol::host;
use clap::{Args, ValueEnum};

use crate::egress_flags::EgressFlags;
use crate::mount_flag::parse_mount;
use crate::workspace_flags::WorkspaceFlags;

#[derive(Args)]
pub struct Cold {
    /// Boot from the disk: keep the files, and give up the memory and processes
    #[arg(long)]
    pub cold: bool,
}

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct SandboxFlags {
    /// The template to start from, or an image such as python:3.13 [default: base]
    #[arg(long, value_name = "NAME|REF")]
    pub template: Option<String>,
    /// A name that works wherever the id does
    #[arg(long)]
    pub name: Option<String>,
    #[command(flatten)]
    pub workspace: WorkspaceFlags,
    /// Mount a volume, or a folder of this host
    #[arg(short, long, value_name = "NAME|DIR:PATH[:ro]", value_parser = parse_mount)]
    pub volume: Vec<host::Mount>,
    #[command(flatten)]
    pub size: SizeFlags,
    /// Remove the sandbox after this long
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub ttl: Option<Duration>,
    /// Pause it after this long without a request. The next request wakes it
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub idle_pause: Option<Duration>,
    /// It is not idle while it uses at least this share of one CPU
    #[arg(long, value_name = "PERCENT", requires = "idle_pause", value_parser = parse_percent)]
    pub idle_cpu: Option<u32>,
    /// A label, by which `ls` can filter
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = parse_label)]
    pub label: Vec<KeyValue>,
    #[command(flatten)]
    pub egress: EgressFlags,
    /// Make a connection that no rule covers wait for `egress approve` or `egress reject`
    #[arg(long)]
    pub ask: bool,
    /// Take a checkpoint whenever a request that matches this goes out, such as a call to a model
    #[arg(long, value_name = "RULE")]
    pub checkpoint_on: Vec<String>,
    /// How many of those checkpoints to keep [default: 20]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub keep_checkpoints: Option<u32>,
    /// List in its history every process that it starts
    #[arg(long)]
    pub trace_commands: bool,
}

#[derive(Args)]
pub struct SizeFlags {
    /// [default: the template's, else 1]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    pub cpus: Option<u32>,
    /// [default: the template's, else 512M]
    #[arg(long, short, value_name = "SIZE", value_parser = parse_size)]
    pub memory: Option<u64>,
    /// The writable disk, which is sparse on the host [default: the template's, else 8G]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    pub disk: Option<u64>,
}

#[derive(Args)]
pub struct NewSize {
    /// How many CPUs. A change needs --cold
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    cpus: Option<u32>,
    /// How much memory. A change needs --cold
    #[arg(long, short, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,
    /// The writable disk, which can only grow
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    disk: Option<u64>,
}

impl NewSize {
    pub fn into_message(self) -> Option<host::Size> {
        let Self { cpus, memory, disk } = self;
        Some(host::Size {
            cpus: cpus.unwrap_or(0),
            memory_bytes: memory.unwrap_or(0),
            disk_bytes: disk.unwrap_or(0),
        })
    }
}

#[derive(Args)]
pub struct ExecFlags {
    /// Pass stdin to the command
    #[arg(short, long)]
    pub interactive: bool,
    /// Run it on a terminal
    #[arg(short, long)]
    pub tty: bool,
    #[command(flatten)]
    pub process: ProcessFlags,
    /// Kill the command and all that it started after this long, and exit with 124
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub timeout: Option<Duration>,
}

#[derive(Args)]
pub struct ProcessFlags {
    /// A name or uid, with an optional :GROUP [default: the image's USER, else root]
    #[arg(short, long)]
    pub user: Option<String>,
    /// The working directory [default: the workspace, else the image's WORKDIR, else the user's home]
    #[arg(short, long, value_name = "DIR")]
    pub workdir: Option<PathBuf>,
    /// Set a variable. A bare NAME takes its value from here
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    pub env: Vec<KeyValue>,
}

#[derive(Args)]
pub struct ProcessRef {
    pub sandbox: String,
    /// Its id, a unique prefix of that, or its pid
    pub process: String,
}

#[derive(Args)]
pub struct CopyFlags {
    /// Read or write in the sandbox as this user [default: root]
    #[arg(short, long)]
    pub user: Option<String>,
    /// If the source is a link, copy what it points to
    #[arg(short = 'L', long)]
    pub follow_link: bool,
    /// Leave out these files. The pattern is as in .gitignore, and starts at the source
    #[arg(long, value_name = "GLOB")]
    pub exclude: Vec<String>,
    /// Show no progress bar
    #[arg(short, long)]
    pub quiet: bool,
}

pub type KeyValue = (String, String);

fn parse_label(text: &str) -> Result<KeyValue, String> {
    match text.split_once('=').unwrap_or((text, "")) {
        ("", _) => Err("give KEY=VALUE".into()),
        (key, value) => Ok((key.into(), value.into())),
    }
}

fn parse_percent(text: &str) -> Result<u32, String> {
    let percent = text.trim_end_matches('%').parse().ok().filter(|&percent| percent > 0);
    percent.ok_or_else(|| "give a whole number above 0, such as 10".into())
}

pub fn parse_variable(text: &str) -> Result<KeyValue, String> {
    match text.split_once('=') {
        Some(("", _)) => Err("give NAME=VALUE".into()),
        Some((name, value)) => Ok((name.into(), value.into())),
        None => std::env::var(text)
            .map(|value| (text.into(), value))
            .map_err(|_| format!("{text} is not set here; give {text}=VALUE")),
    }
}

pub fn backend_name(backend: Option<BackendChoice>) -> String {
    backend
        .and_then(|choice| choice.to_possible_value())
        .map(|value| value.get_name().into())
        .unwrap_or_default()
}
