//! `cp`: a file or a tree, as one tar stream: in, out, or from one sandbox to another.

use std::cell::OnceCell;
use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use airlock_client::internal::{JobReader, JobWriter};
use airlock_client::{FileKind, Files};
use airlock_common::error::{Context, Error, Result, error, from_failure};
use airlock_common::task::blocking;
use airlock_common::text;
use airlock_protocol::archive::{self, Origin};
use airlock_protocol::guest::file_work::{Kind, Pack, Unpack};
use airlock_workspace::{Globs, is_git_folder};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::runtime::Handle;

use crate::client::connect;
use crate::flags::CopyFlags;
use crate::print;

const STDIO_PATH: &str = "-";

/// Splits `SANDBOX:PATH`. A host path with a colon in it needs a slash before that, as in `./a:b`.
fn split_sandbox_path(argument: &OsStr) -> Option<(&str, &Path)> {
    let bytes = argument.as_bytes();
    let colon = bytes.iter().position(|&byte| byte == b':')?;
    let sandbox =
        str::from_utf8(&bytes[..colon]).ok().filter(|name| !name.is_empty() && !name.contains('/'))?;
    let path = if bytes.len() == colon + 1 { b"." } else { &bytes[colon + 1..] };
    Some((sandbox, OsStr::from_bytes(path).as_ref()))
}

/// Applies `--exclude` to a stream whose entries lie under `root`.
struct Filter {
    exclude: Option<Globs>,
    root: OsString,
}

impl Filter {
    fn new(flags: &CopyFlags, root: &OsStr) -> Result<Self> {
        let exclude = (!flags.exclude.is_empty()).then(|| Globs::new(&flags.exclude)).transpose()?;
        Ok(Self { exclude, root: root.into() })
    }

    fn keeps(&self, name: &Path, is_dir: bool) -> bool {
        let Some(exclude) = &self.exclude else { return true };
        let name: PathBuf = name.components().filter(|part| matches!(part, Component::Normal(_))).collect();
        let inside = name.strip_prefix(&self.root).unwrap_or(&name).as_os_str().as_bytes();
        inside.is_empty() || !exclude.covers(inside, is_dir)
    }

    fn copy_stream(&self, mut input: impl Read, mut out: impl Write) -> Result<()> {
        match self.exclude {
            Some(_) => {
                archive::filter(input, out, |name, is_dir| self.keeps(name, is_dir)).map_err(from_failure)
            }
            None => io::copy(&mut input, &mut out).and_then(|_| out.flush()).context("copying the stream"),
        }
    }
}

pub async fn copy(source: OsString, destination: OsString, flags: CopyFlags) -> Result<()> {
    let files = async |sandbox| {
        Ok::<_, Error>(
            connect().await?.sandbox_unchecked(sandbox).files().user(flags.user.clone().unwrap_or_default()),
        )
    };
    match (split_sandbox_path(&source), split_sandbox_path(&destination)) {
        (None, Some((sandbox, path))) => {
            upload(&files(sandbox).await?, source.clone().into(), path, &flags).await
        }
        (Some((sandbox, path)), None) => {
            download(&files(sandbox).await?, path, destination.clone().into(), &flags).await
        }
        (Some((from, source)), Some((to, destination))) => {
            relay(&files(from).await?, source, &files(to).await?, destination, &flags).await
        }
        (None, None) => {
            Err(error!(Invalid, "one side must be SANDBOX:PATH; write a host path that has a colon as ./a:b"))
        }
    }
}

/// The bar is drawn only if stderr is a terminal.
fn progress_bar(total: Option<u64>, flags: &CopyFlags) -> ProgressBar {
    let (bar, template) = match total {
        _ if flags.quiet => return ProgressBar::hidden(),
        Some(total) => (ProgressBar::new(total), "{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}"),
        None => (ProgressBar::no_length(), "{spinner} {bytes} {bytes_per_sec}"),
    };
    bar.with_style(ProgressStyle::with_template(template).expect("the template is fixed"))
        .with_finish(ProgressFinish::Abandon)
}

/// Has the guest unpack what `write` writes.
async fn send(
    files: &Files,
    destination: &Path,
    root: Option<&OsStr>,
    write: impl FnOnce(&mut JobWriter) -> Result<()> + Send + 'static,
) -> Result<()> {
    let unpack = Kind::Unpack(Unpack { root: root.map(|root| root.as_bytes().into()) });
    let (mut job, input) = files.start(destination, unpack).await?.with_input()?;
    let mut writer = JobWriter::new(input, Handle::current(), None);
    let sending = blocking(move || {
        let sent = write(&mut writer);
        writer.finish(sent)
    });
    tokio::select! {
        Err(error) = sending => Err(error),
        outcome = job.finished() => outcome,
    }
}

async fn receive(files: &Files, source: &Path, flags: &CopyFlags) -> Result<JobReader> {
    let job = files.start(source, Kind::Pack(Pack { follow: flags.follow_link })).await?;
    Ok(JobReader::new(job, Handle::current()))
}

async fn upload(files: &Files, source: PathBuf, destination: &Path, flags: &CopyFlags) -> Result<()> {
    if source == Path::new(STDIO_PATH) {
        let filter = Filter::new(flags, ".".as_ref())?;
        let bar = progress_bar(None, flags);
        return send(files, destination, None, move |out| {
            filter.copy_stream(bar.wrap_read(io::stdin()), out)
        })
        .await;
    }
    let follow = flags.follow_link;
    let root = archive::root_name(&source).to_owned();
    let filter = Filter::new(flags, &root)?;
    let keep = move |name: &Path, is_dir| filter.keeps(name, is_dir);
    // This also finds a missing source before anything is sent.
    let bar = progress_bar(Some(archive::packed_size(&source, follow, &keep).map_err(from_failure)?), flags);
    send(files, destination, Some(&root), move |out| {
        archive::pack(&source, follow, &keep, &mut bar.wrap_write(out)).map_err(from_failure)
    })
    .await
}

async fn relay(from: &Files, source: &Path, to: &Files, destination: &Path, flags: &CopyFlags) -> Result<()> {
    let root = archive::root_name(source);
    let filter = Filter::new(flags, root)?;
    let mut reader = receive(from, source, flags).await?;
    let bar = progress_bar(None, flags);
    let (source_ended, source_end) = tokio::sync::oneshot::channel();
    send(to, destination, Some(root), move |out| {
        let copied = filter.copy_stream(bar.wrap_read(&mut reader), out);
        let ended = reader.finish(copied);
        let _ = source_ended.send(ended.clone());
        ended
    })
    .await?;
    // The receiver may take a stream that was cut between two files for a whole one.
    source_end.await.context("reading the source")?
}

async fn download(files: &Files, source: &Path, destination: PathBuf, flags: &CopyFlags) -> Result<()> {
    let root = archive::root_name(source).to_owned();
    let filter = Filter::new(flags, &root)?;
    let shows_progress = !flags.quiet && rustix::termios::isatty(io::stderr());
    let size = if shows_progress {
        files.stat(source).await.ok().filter(|info| info.kind == FileKind::File).map(|info| info.size)
    } else {
        None
    };
    let mut reader = receive(files, source, flags).await?;
    let bar = progress_bar(size, flags);
    blocking(move || {
        let stream = bar.wrap_read(&mut reader);
        if destination == Path::new(STDIO_PATH) {
            let copied = filter.copy_stream(stream, io::stdout());
            return reader.finish(copied);
        }
        let in_git_folder = OnceCell::new();
        let keep = |name: &Path, is_dir| {
            let is_kept = filter.keeps(name, is_dir);
            if is_kept && name.iter().any(|part| part.eq_ignore_ascii_case(".git")) {
                in_git_folder.get_or_init(|| name.to_owned());
            }
            is_kept
        };
        let received = archive::unpack_some(stream, &destination, Some(&root), Origin::Guest, keep);
        let resolved = destination.canonicalize().unwrap_or_default();
        let above = resolved.ancestors().find(|dir| is_git_folder(|name| dir.join(name).exists()));
        if let Some(path) = in_git_folder.get().map(PathBuf::as_path).or(above) {
            bar.suspend(|| warn_of_git_folder(path));
        }
        reader.finish(received.map_err(from_failure))
    })
    .await
}

fn warn_of_git_folder(path: &Path) {
    print::note(format_args!(
        "this wrote into a git folder ({}), whose hooks and config your git will run; check them before you use it. \
         --exclude .git avoids that, and --workspace brings changes back safely",
        text::line(path.as_os_str().as_bytes())
    ));
}
