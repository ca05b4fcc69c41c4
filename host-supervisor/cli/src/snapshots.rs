//! The commands that save a sandbox's state, bring it back, and manage what is saved.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use airlock_client::internal::reply_of;
use airlock_common::error::{Context, Result, from_status};
use airlock_common::task::blocking;
use airlock_common::{api_level, text, units};
use airlock_protocol::CHUNK;
use airlock_protocol::guest::Empty;
use airlock_protocol::guest::difference::Kind;
use airlock_protocol::host::{self, ImportRequest, SnapshotRef};
use clap::Subcommand;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use crate::client::{connect, for_each};
use crate::flags::{Cold, Format, NewSize};
use crate::{print, stdio, storage};

#[derive(Subcommand)]
pub enum SnapshotAction {
    /// List checkpoints, with their lineage and size
    #[command(visible_alias = "list")]
    Ls {
        #[command(flatten)]
        format: Format,
        /// Print only ids
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
        /// List only this sandbox's
        sandbox: Option<String>,
    },
    /// Remove checkpoints. What came from them is not affected
    Rm {
        #[arg(required = true, value_name = "CHECKPOINT")]
        checkpoints: Vec<String>,
    },
    /// Read checkpoints in full, and name any file that is damaged
    Verify {
        /// [default: all of them]
        #[arg(value_name = "CHECKPOINT")]
        checkpoints: Vec<String>,
    },
    /// Write a checkpoint and its template as one file, or to stdout with -
    Export { checkpoint: String, file: PathBuf },
    /// Add an export as a checkpoint, and print its id
    Import {
        /// Also take its memory and the VMM's state, which a stranger could attack the VMM with
        #[arg(long)]
        trust: bool,
        /// A name that works wherever the id does
        #[arg(long)]
        name: Option<String>,
        file: PathBuf,
    },
}

const STDIO_PATH: &str = "-";

fn to_json(snapshot: &host::Snapshot) -> Value {
    json!({
        "id": snapshot.id,
        "name": print::non_empty(&snapshot.name),
        "owner": snapshot.owner,
        "parent": print::non_empty(&snapshot.parent),
        "sandbox": snapshot.sandbox,
        "trigger": print::non_empty(&snapshot.trigger),
        "template": snapshot.template,
        "backend": snapshot.backend,
        "vmm": print::non_empty(&snapshot.vmm),
        "cpu": print::non_empty(&snapshot.cpu),
        "agent": snapshot.agent,
        "memory": snapshot.has_memory,
        "consistency": if snapshot.quiesced { "quiesced" } else { "crash" },
        "cpus": snapshot.cpus,
        "memory_bytes": snapshot.memory_bytes,
        "disk_bytes": snapshot.disk_bytes,
        "size_bytes": snapshot.size_bytes,
        "stopped_ms": snapshot.stopped_ms,
        "created": print::timestamp(snapshot.created_unix_ms),
    })
}

pub async fn checkpoint(sandbox: String, name: Option<String>, format: Format) -> Result<()> {
    let request = host::CheckpointRequest { sandbox, name: name.unwrap_or_default(), ..Default::default() };
    let snapshot = reply_of(connect().await?.api().checkpoint(request).await)?;
    if !snapshot.quiesced {
        print::note("the guest did not freeze, so this checkpoint is only crash-consistent");
    }
    storage::advise_after_copy(snapshot.size_bytes);
    if format.json {
        print::json(to_json(&snapshot))
    } else {
        print::line(snapshot.id)
    }
    Ok(())
}

/// A cold boot chooses its back end anew, and these requests report no progress.
fn warn_of_fallback(sandbox: &host::Sandbox) {
    if !sandbox.fallback_warning.is_empty() {
        print::note(&sandbox.fallback_warning);
    }
}

fn report_restore(sandbox: &host::Sandbox) {
    warn_of_fallback(sandbox);
    note_hold(sandbox);
    storage::advise_after_copy(std::fs::metadata(&sandbox.disk_path).map_or(0, |disk| disk.blocks() * 512));
}

pub async fn resume(sandboxes: Vec<String>, how: host::Restore) -> Result<u8> {
    for_each(sandboxes, async |client, sandbox| {
        let asked = host::SandboxRef { sandbox: sandbox.clone() };
        if how.cold && reply_of(client.api().inspect(asked).await)?.state == "running" {
            print::note(format_args!(
                "{sandbox} is running, so nothing was done; `airlock resize --cold {sandbox}` reboots it"
            ));
        }
        let resumed = client.api().resume(host::ResumeRequest { sandbox, how: Some(how.clone()) }).await;
        reply_of(resumed).inspect(warn_of_fallback)
    })
    .await
}

#[derive(clap::Args)]
struct Hold {
    /// Keep the restored commands frozen until `attach` or `resume`. New commands run meanwhile
    #[arg(long, conflicts_with = "cold")]
    hold: bool,
}

fn note_hold(sandbox: &host::Sandbox) {
    if sandbox.held {
        let name = print::non_empty(&sandbox.name).unwrap_or(&sandbox.id);
        print::note(format_args!(
            "{name} is held; it goes on at `airlock attach {name}` or `airlock resume {name}`"
        ));
    }
}

#[derive(clap::Args)]
pub struct RollbackFlags {
    #[command(flatten)]
    cold: Cold,
    #[command(flatten)]
    hold: Hold,
    sandbox: String,
    checkpoint: String,
}

#[derive(clap::Args)]
pub struct ForkFlags {
    /// How many copies
    #[arg(short = 'n', long, value_name = "N", default_value = "1", value_parser = clap::value_parser!(u32).range(1..))]
    count: u32,
    /// Name them PREFIX-1, PREFIX-2 and so on
    #[arg(long, value_name = "PREFIX", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    name: Option<String>,
    #[command(flatten)]
    cold: Cold,
    #[command(flatten)]
    hold: Hold,
    /// Give the copies none of its secrets
    #[arg(long)]
    no_secrets: bool,
    #[command(flatten, next_help_heading = "The copies' size, with --cold")]
    size: NewSize,
    #[arg(value_name = "SANDBOX|CHECKPOINT", help_heading = None)]
    source: String,
}

pub async fn roll_back(flags: RollbackFlags, backend: String) -> Result<u8> {
    let RollbackFlags { cold, hold: Hold { hold }, sandbox, checkpoint } = flags;
    let how = Some(host::Restore { cold: cold.cold, backend, hold });
    let request = api_level::request(host::RollbackRequest { sandbox, checkpoint, how }, hold.then_some(2));
    report_restore(&reply_of(connect().await?.api().rollback(request).await)?);
    Ok(0)
}

pub async fn fork(flags: ForkFlags, backend: String) -> Result<u8> {
    let ForkFlags { count, name, cold, hold: Hold { hold }, no_secrets, size, source } = flags;
    let how = Some(host::Restore { cold: cold.cold, backend, hold });
    let size = size.into_message();
    let level = (hold || name.is_some() || size.unwrap_or_default() != host::Size::default()).then_some(2);
    let name_prefix = name.unwrap_or_default();
    let request =
        host::ForkRequest { source, count, name_prefix, how, no_secrets, size, ..Default::default() };
    let children = reply_of(connect().await?.api().fork(api_level::request(request, level)).await)?;
    children.sandboxes.iter().take(1).for_each(report_restore);
    children.sandboxes.iter().for_each(|child| print::line(&child.id));
    Ok(0)
}

pub async fn diff(sandbox: String, checkpoint: Option<String>, format: Format) -> Result<()> {
    let request = host::DiffRequest { sandbox, checkpoint: checkpoint.unwrap_or_default() };
    let mut differences = reply_of(connect().await?.api().diff(request).await)?;
    let mut rows = Vec::new();
    while let Some(difference) = differences.message().await.map_err(from_status)? {
        let (letter, kind) = match difference.kind() {
            Kind::Added => ('A', "added"),
            Kind::Changed => ('C', "changed"),
            Kind::Deleted => ('D', "deleted"),
        };
        match format.json {
            true => rows.push(json!({"kind": kind, "path": String::from_utf8_lossy(&difference.path)})),
            false => print::line(format_args!("{letter} {}", text::escape(&difference.path))),
        }
    }
    if format.json {
        print::json(rows);
    }
    Ok(())
}

pub async fn collect_garbage(format: Format) -> Result<()> {
    let client = connect().await?;
    let by_supervisor = reply_of(client.api().collect_garbage(Empty {}).await)?.bytes;
    let of_workspaces = crate::workspace::workspaces()?.collect_garbage(&client).await?;
    print::details(json!({"freed_bytes": by_supervisor + of_workspaces}), format);
    Ok(())
}

pub async fn manage(action: SnapshotAction) -> Result<u8> {
    match action {
        SnapshotAction::Ls { format, quiet, sandbox } => list(format, quiet, sandbox).await?,
        SnapshotAction::Rm { checkpoints } => {
            return for_each(checkpoints, async |client, snapshot| {
                reply_of(client.api().remove_snapshot(SnapshotRef { snapshot }).await)
            })
            .await;
        }
        SnapshotAction::Verify { checkpoints } => return verify(checkpoints).await,
        SnapshotAction::Export { checkpoint, file } => export(checkpoint, &file).await?,
        SnapshotAction::Import { trust, name, file } => {
            import(&file, name.unwrap_or_default(), trust)
                .await
                .context(format_args!("importing {}", file.display()))?;
        }
    }
    Ok(0)
}

async fn verify(mut checkpoints: Vec<String>) -> Result<u8> {
    if checkpoints.is_empty() {
        let all = reply_of(connect().await?.api().list_snapshots(Empty {}).await)?.snapshots;
        checkpoints.extend(all.into_iter().map(|snapshot| snapshot.id));
    }
    for_each(checkpoints, async |client, snapshot| {
        let request = SnapshotRef { snapshot: snapshot.clone() };
        if !reply_of(client.api().verify_snapshot(request).await)?.has_checksums {
            print::note(format_args!(
                "{snapshot} was saved without checksums, so only its sizes were checked"
            ));
        }
        Ok(())
    })
    .await
}

async fn list(format: Format, quiet: bool, sandbox: Option<String>) -> Result<()> {
    let mut api = connect().await?.api();
    let mut snapshots = reply_of(api.list_snapshots(Empty {}).await)?.snapshots;
    if let Some(sandbox) = sandbox {
        // A checkpoint remembers the id of a sandbox that is gone.
        let id = match snapshots.iter().any(|snapshot| snapshot.sandbox == sandbox) {
            true => sandbox,
            false => reply_of(api.inspect(host::SandboxRef { sandbox }).await)?.id,
        };
        snapshots.retain(|snapshot| snapshot.sandbox == id);
    }
    if format.json {
        print::json(snapshots.iter().map(to_json).collect::<Value>());
    } else if quiet {
        snapshots.iter().for_each(|snapshot| print::line(&snapshot.id));
    } else {
        let rows = snapshots.into_iter().map(|s| {
            let holds = [
                if s.has_memory { "memory, disk" } else { "disk" },
                if s.quiesced { "" } else { " (crash-consistent)" },
            ]
            .concat();
            [
                s.id,
                s.name,
                s.parent,
                s.sandbox,
                holds,
                units::size(s.size_bytes),
                print::age(s.created_unix_ms),
                s.trigger,
            ]
        });
        print::table(["ID", "NAME", "PARENT", "SANDBOX", "HOLDS", "SIZE", "CREATED", "TRIGGER"], rows);
    }
    Ok(())
}

/// A file appears only once it is whole, and only its owner can read it: it holds the guest's memory.
async fn export(snapshot: String, path: &Path) -> Result<()> {
    let writing = format!("writing {}", path.display());
    let mut chunks = reply_of(connect().await?.api().export(SnapshotRef { snapshot }).await)?;
    let mut next = async || chunks.message().await.map_err(from_status);
    if path == Path::new(STDIO_PATH) {
        while let Some(chunk) = next().await? {
            stdio::write(false, chunk.data.into()).await.context("writing stdout")?;
        }
        return Ok(());
    }
    if path.metadata().is_ok_and(|old| !old.is_file()) {
        return Err("it is not a plain file; give a file's name, or - for stdout").context(writing);
    }
    let mut file =
        tempfile::NamedTempFile::new_in(Path::new(".").join(path).with_file_name("")).context(&writing)?;
    while let Some(chunk) = next().await? {
        file.write_all(&chunk.data).context(&writing)?;
    }
    file.as_file().sync_all().context(&writing)?;
    file.persist(path).map(drop).context(writing)
}

async fn import(path: &Path, name: String, trust: bool) -> Result<()> {
    let mut source: Box<dyn Read + Send> = match path == Path::new(STDIO_PATH) {
        true => Box::new(std::io::stdin()),
        false => Box::new(File::open(path).context("opening it")?),
    };
    let (requests, queued) = mpsc::channel(4);
    let reading = blocking(move || {
        let mut request = ImportRequest { name, trust, data: Vec::new() };
        while requests.blocking_send(std::mem::take(&mut request)).is_ok() {
            if source.by_ref().take(CHUNK as u64).read_to_end(&mut request.data).context("reading it")? == 0 {
                break;
            }
        }
        Ok(())
    });
    let mut api = connect().await?.api();
    let snapshot = tokio::select! {
        biased;
        Err(error) = reading => return Err(error),
        imported = api.import(ReceiverStream::new(queued)) => reply_of(imported)?,
    };
    let memory = units::size(snapshot.memory_bytes);
    let disk = units::size(snapshot.disk_bytes);
    print::note(format_args!(
        "its forks will have {} CPUs, {memory} of memory and a disk of {disk}",
        snapshot.cpus
    ));
    if !trust {
        print::note(
            "only the disk was imported, so forks of it boot cold; --trust also imports the memory of an export that you trust",
        );
    }
    print::line(snapshot.id);
    Ok(())
}
