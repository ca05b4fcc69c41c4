//! `cp`: a file or a tree, in or out, as one tar stream.

use std::ffi::{OsStr, OsString};
use std::io::{self, BufWriter, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use airlock_client::{FileKind, Files, Input};
use airlock_common::error::{Context, Error, Result, error, from_failure};
use airlock_common::job::Job;
use airlock_common::task::blocking;
use airlock_protocol::CHUNK;
use airlock_protocol::archive::{self, Origin};
use airlock_protocol::guest::file_work::{Kind, Pack, Unpack};
use bytes::{Buf, Bytes};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use tokio::runtime::Handle;

use crate::client::connect;
use crate::flags::CopyFlags;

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
        _ => Err(error!(
            Invalid,
            "exactly one side must be SANDBOX:PATH; write a host path that has a colon as ./a:b"
        )),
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

async fn upload(files: &Files, source: PathBuf, destination: &Path, flags: &CopyFlags) -> Result<()> {
    let is_stream = source == Path::new(STDIO_PATH);
    let follow = flags.follow_link;
    // This also finds a missing source before anything is sent.
    let total =
        (!is_stream).then(|| archive::packed_size(&source, follow)).transpose().map_err(from_failure)?;
    let root = (!is_stream).then(|| archive::root_name(&source).as_bytes().into());
    let (mut job, input) = files.start(destination, Kind::Unpack(Unpack { root })).await?.with_input()?;
    let bar = progress_bar(total, flags);
    let runtime = Handle::current();
    let sending = blocking(move || {
        let mut writer = JobWriter { input, runtime, refused: false };
        let mut out = BufWriter::with_capacity(CHUNK, bar.wrap_write(&mut writer));
        let sent = match is_stream {
            true => io::copy(&mut io::stdin(), out.get_mut()).map(drop).context("reading stdin"),
            false => archive::pack(&source, follow, &mut out).map_err(from_failure),
        };
        drop(out);
        match sent {
            // The guest's own result says why it stopped listening.
            Err(error) if !writer.refused => return Err(error),
            _ => writer.input.close(),
        }
        Ok(())
    });
    tokio::select! {
        Err(error) = sending => Err(error),
        outcome = job.finished() => outcome,
    }
}

async fn download(files: &Files, source: &Path, destination: PathBuf, flags: &CopyFlags) -> Result<()> {
    let shows_progress = !flags.quiet && rustix::termios::isatty(io::stderr());
    let size = if shows_progress {
        files.stat(source).await.ok().filter(|info| info.kind == FileKind::File).map(|info| info.size)
    } else {
        None
    };
    let job = files.start(source, Kind::Pack(Pack { follow: flags.follow_link })).await?;
    let bar = progress_bar(size, flags);
    let runtime = Handle::current();
    let root = archive::root_name(source).to_owned();
    blocking(move || {
        let mut reader = JobReader { job, runtime, unread: Bytes::new(), end: None };
        let mut stream = bar.wrap_read(&mut reader);
        let received = match destination == Path::new(STDIO_PATH) {
            true => io::copy(&mut stream, &mut io::stdout())
                .and_then(|_| io::stdout().flush())
                .context("writing stdout"),
            false => {
                archive::unpack(&mut stream, &destination, Some(&root), Origin::Guest).map_err(from_failure)
            }
        };
        // A failure in the guest explains one here, and only the guest's result shows that the tree was
        // whole.
        match reader.end {
            Some(end) => end.and(received),
            None => received.and_then(|()| reader.runtime.block_on(reader.job.finished())),
        }
    })
    .await
}

struct JobWriter {
    input: Input,
    runtime: Handle,
    refused: bool,
}

impl Write for JobWriter {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.runtime
            .block_on(self.input.write(data))
            .inspect_err(|_| self.refused = true)
            .map_err(io::Error::other)?;
        Ok(data.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

struct JobReader {
    job: Job,
    runtime: Handle,
    unread: Bytes,
    end: Option<Result<()>>,
}

impl Read for JobReader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.unread.is_empty() && self.end.is_none() {
            match self.runtime.block_on(self.job.next_data()) {
                Ok(Some(data)) => self.unread = data,
                end => self.end = Some(end.map(drop)),
            }
        }
        let len = self.unread.len().min(buffer.len());
        self.unread.copy_to_slice(&mut buffer[..len]);
        Ok(len)
    }
}
