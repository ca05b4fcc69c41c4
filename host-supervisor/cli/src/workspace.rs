//! `workspace`: shows what a sandbox did to a project, merges that back, and sends the host's changes in.

use std::collections::HashMap;
use std::io::{IsTerminal, Write};

use airlock_client::{Client, Sandbox};
use airlock_common::error::{Context, ErrorKind, Result};
use airlock_common::home::Home;
use airlock_common::task::blocking;
use airlock_workspace::{
    Comparison, FileStat, Globs, Guest, Outcome, PatchStyle, Remark, Summary, Workspaces,
};
use clap::Subcommand;
use serde_json::{Value, json};

use crate::client::connect;
use crate::flags::Format;
use crate::print;

#[derive(Subcommand)]
pub enum WorkspaceAction {
    /// Print a patch of what a sandbox has changed since the project was sent, or from one sandbox to another
    Diff {
        /// Only list the files, with their counts of lines
        #[arg(long)]
        stat: bool,
        #[command(flatten)]
        format: Format,
        sandbox: String,
        other: Option<String>,
    },
    /// Merge a sandbox's changes into the project. On a conflict, nothing changes
    Apply {
        /// Commit them to a new branch instead, and leave the project's files alone
        #[arg(long, value_name = "NAME")]
        branch: Option<String>,
        /// Leave out the changes to these files. The pattern is as in .gitignore
        #[arg(long, value_name = "GLOB")]
        exclude: Vec<String>,
        sandbox: String,
    },
    /// Merge the project's newer changes into a sandbox. On a conflict, nothing changes
    Sync { sandbox: String },
}

pub fn workspaces() -> Result<Workspaces> {
    Ok(Workspaces::new(&Home::from_env()?))
}

type Read = fn(&Workspaces, &Guest) -> Result<Outcome>;

/// Reads a sandbox's workspace, or else what was kept of it.
pub async fn read_quietly(client: &Client, sandbox: &str, read: Read) -> Result<Outcome> {
    let workspaces = workspaces()?;
    let guest = Guest::new(client.sandbox_unchecked(sandbox)).await;
    let wanted = sandbox.to_owned();
    blocking(move || match guest {
        Ok(guest) => read(&workspaces, &guest),
        Err(gone) if gone.kind() == ErrorKind::NotFound => {
            workspaces.reopen(workspaces.find_kept(&wanted)?.ok_or(gone)?)
        }
        Err(error) => Err(error),
    })
    .await
}

async fn outcome(client: &Client, sandbox: &str, read: Read) -> Result<Outcome> {
    read_quietly(client, sandbox, read).await.inspect(note_left_out)
}

fn note_left_out(Outcome { left_out, .. }: &Outcome) {
    if !left_out.is_empty() {
        print::note(format_args!(
            "left out of the changes (`airlock cp` fetches a file):{}",
            Remark::list(left_out)
        ));
    }
}

/// Reads a sandbox's workspace, and keeps the result for when the sandbox is gone.
pub async fn collect(client: &Client, sandbox: &str) -> Result<Outcome> {
    outcome(client, sandbox, Workspaces::keep).await
}

fn note_autorun(remarks: &[Remark]) {
    if !remarks.is_empty() {
        print::note(format_args!(
            "read these changes, since tools on this host run them unasked:{}",
            Remark::list_all(remarks)
        ));
    }
}

fn stat_lines(files: &[FileStat]) -> impl Iterator<Item = String> {
    let width = files.iter().map(|file| file.path.chars().count()).max().unwrap_or(0).min(60);
    files.iter().map(move |FileStat { path, status, lines }| {
        let lines = lines.map_or("binary".into(), |(added, removed)| format!("+{added} -{removed}"));
        format!("{status:8}  {path:width$}  {lines}")
    })
}

/// Tells the user, on stderr, what has changed and how to take it.
pub fn report(outcome: &Outcome) -> Result<()> {
    const MAX_FILES: usize = 20;
    let files = outcome.changes().stat()?;
    if files.is_empty() {
        print::note("the workspace is unchanged");
        return Ok(());
    }
    let mut lines: String = stat_lines(&files).take(MAX_FILES).map(|line| format!("\n  {line}")).collect();
    lines.extend((files.len() > MAX_FILES).then_some("\n  …"));
    print::note(format_args!("{}{lines}", Summary::of(&files)));
    note_autorun(&outcome.changes().autorun()?);
    let sandbox = outcome.sandbox();
    print::note(format_args!(
        "see the changes with `airlock workspace diff {sandbox}`, and take them with `airlock workspace apply {sandbox}`"
    ));
    Ok(())
}

pub async fn manage(action: WorkspaceAction) -> Result<()> {
    let client = connect().await?;
    match action {
        WorkspaceAction::Diff { stat, format, sandbox, other } => {
            let first = outcome(&client, &sandbox, Workspaces::look).await?;
            let Some(other) = other else {
                diff(&first.changes(), stat, format)?;
                return first.mark_reviewed();
            };
            diff(&first.changes_to(&outcome(&client, &other, Workspaces::look).await?)?, stat, format)
        }
        WorkspaceAction::Apply { branch, exclude, sandbox } => {
            let exclude = Globs::new(exclude)?;
            apply(&collect(&client, &sandbox).await?, branch, &exclude)
        }
        WorkspaceAction::Sync { sandbox } => {
            let guest = Guest::new(client.sandbox_unchecked(&sandbox)).await?;
            let synced = blocking(move || workspaces()?.sync(&guest)).await?;
            synced.notes.iter().for_each(print::note);
            print::line(format_args!("{} updated in {sandbox}", Summary::count(synced.files)));
            Ok(())
        }
    }
}

fn diff(changes: &Comparison<'_>, stat: bool, format: Format) -> Result<()> {
    let autorun = changes.autorun()?;
    if format.json {
        let reasons: HashMap<_, _> = autorun.iter().map(|remark| (&remark.path, &remark.reason)).collect();
        let to_json = |file: FileStat| {
            let runs = reasons.get(&file.path).copied();
            let (insertions, deletions) = file.lines.unzip();
            json!({"path": file.path, "status": file.status, "insertions": insertions, "deletions": deletions, "autorun": runs})
        };
        print::json(changes.stat()?.into_iter().map(to_json).collect::<Value>());
        return Ok(());
    } else if stat {
        let files = changes.stat()?;
        stat_lines(&files).for_each(print::line);
        print::line(Summary::of(&files));
    } else if std::io::stdout().is_terminal() {
        String::from_utf8_lossy(&changes.patch(PatchStyle::Readable)?).lines().for_each(print_in_colour);
    } else {
        match std::io::stdout().write_all(&changes.patch(PatchStyle::Exact)?) {
            Err(closed) if closed.kind() == std::io::ErrorKind::BrokenPipe => {}
            written => written.context("writing the patch")?,
        }
    }
    note_autorun(&autorun);
    Ok(())
}

fn print_in_colour(line: &str) {
    let codes = [("diff --git ", 1), ("@@", 36), ("+", 32), ("-", 31)];
    let code = codes.iter().find(|(start, _)| line.starts_with(start));
    match code.filter(|_| std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())) {
        Some((_, code)) => print::line(format_args!("\x1b[{code}m{line}\x1b[m")),
        None => print::line(line),
    }
}

fn apply(outcome: &Outcome, branch: Option<String>, exclude: &Globs) -> Result<()> {
    match branch {
        Some(name) => {
            let commit = outcome.commit_to_branch(&name, exclude)?;
            print::line(format_args!("committed {commit:.12} to the new branch {name}"));
        }
        None => {
            let applied = outcome.apply(exclude)?;
            print::line(format_args!(
                "{} changed in {}",
                Summary::count(applied.files),
                outcome.dir().display()
            ));
            if !applied.stale.is_empty() {
                print::note(format_args!("left as they are:{}", Remark::list(&applied.stale)));
            }
        }
    }
    let mut autorun = outcome.changes().autorun()?;
    autorun.retain(|remark| !exclude.covers(remark.path.as_bytes(), false));
    note_autorun(&autorun);
    Ok(())
}

/// Keeps the result of a `run`, whose sandbox is about to go.
pub async fn keep_result(sandbox: &Sandbox) -> Result<()> {
    let outcome = workspaces()?.keep_last(sandbox, |line| print::note(line)).await?;
    note_left_out(&outcome);
    report(&outcome)
}
