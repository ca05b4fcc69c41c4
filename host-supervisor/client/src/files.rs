//! Reads, writes and watches a sandbox's files.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::ops::{Bound, RangeBounds};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;

use airlock_common::error::{Context, Result, error, unexpected};
use airlock_common::job::{Job, Records};
use airlock_protocol::CHUNK;
use airlock_protocol::guest::{
    self, Empty, FileOp, FileWork, UserPath, file_op, file_work, reply, request, work,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::file_info::{FileInfo, Watcher};
use crate::sandbox::Sandbox;

/// Reads and listings are kept in memory, so a guest must not be able to send them without end.
const MAX_READ_BYTES: u64 = 1 << 30;
const MAX_LIST_ENTRIES: usize = 4_000_000;

/// A sandbox's files, as one user sees them. A relative path starts at that user's home.
#[derive(Clone, Debug)]
pub struct Files {
    sandbox: Sandbox,
    user: String,
}

impl Sandbox {
    /// The sandbox's files, as root.
    pub fn files(&self) -> Files {
        Files { sandbox: self.clone(), user: String::new() }
    }
}

fn bytes(text: impl AsRef<OsStr>) -> Vec<u8> {
    text.as_ref().as_bytes().into()
}

impl Files {
    /// The same files, with another user's permissions: a name or a uid, with an optional `:group`.
    #[must_use]
    pub fn user(&self, user: impl Into<String>) -> Self {
        Self { sandbox: self.sandbox.clone(), user: user.into() }
    }

    fn path(&self, path: &Path) -> Option<UserPath> {
        Some(UserPath { path: bytes(path), user: self.user.clone(), elevated: false })
    }

    #[doc(hidden)]
    pub async fn start(&self, path: &Path, kind: file_work::Kind) -> Result<Job> {
        self.sandbox.start(work::Kind::File(FileWork { path: self.path(path), kind: Some(kind) })).await
    }

    async fn apply(&self, path: &Path, kind: file_op::Kind) -> Result<Option<reply::Kind>> {
        self.sandbox.call(request::Kind::File(FileOp { path: self.path(path), kind: Some(kind) })).await
    }

    /// Reads a whole file of up to 1 GiB. For a larger one, use [`download`](Self::download).
    pub async fn read(&self, path: impl AsRef<Path>) -> Result<Vec<u8>> {
        let mut data = Vec::new();
        if self.download(path, ..=MAX_READ_BYTES, &mut data).await? > MAX_READ_BYTES {
            return Err(error!(Exhausted, "the file is over 1 GiB; stream it with download"));
        }
        Ok(data)
    }

    /// Streams a range of a file to `out`, and returns how many bytes that was.
    pub async fn download(
        &self,
        path: impl AsRef<Path>,
        range: impl RangeBounds<u64>,
        out: &mut (impl AsyncWrite + Unpin),
    ) -> Result<u64> {
        let offset = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let length = match range.end_bound() {
            Bound::Included(&last) => Some(last.saturating_add(1).saturating_sub(offset)),
            Bound::Excluded(&end) => Some(end.saturating_sub(offset)),
            Bound::Unbounded => None,
        };
        let mut job =
            self.start(path.as_ref(), file_work::Kind::Read(file_work::Range { offset, length })).await?;
        let mut total = 0;
        while let Some(data) = job.next_data().await? {
            total += data.len() as u64;
            if length.is_some_and(|length| total > length) {
                return Err(unexpected());
            }
            out.write_all(&data).await.context("writing the download")?;
        }
        out.flush().await.context("writing the download")?;
        Ok(total)
    }

    /// Does what [`upload`](Self::upload) does, with data from memory.
    pub async fn write(&self, path: impl AsRef<Path>, data: impl AsRef<[u8]>) -> Result<()> {
        self.upload(path, &mut data.as_ref()).await
    }

    /// Replaces a file in one step, once all of `source` has arrived. Until then the old file is intact.
    /// It keeps the old file's mode and owner, and missing folders are made.
    pub async fn upload(&self, path: impl AsRef<Path>, source: &mut (impl AsyncRead + Unpin)) -> Result<()> {
        let job = self.start(path.as_ref(), file_work::Kind::Write(Empty {})).await?;
        let (mut job, mut input) = job.with_input()?;
        let sending = async {
            loop {
                let mut data = Vec::with_capacity(CHUNK);
                if source.read_buf(&mut data).await.context("reading what to upload")? == 0 {
                    input.close();
                    return Ok(());
                }
                if input.write(data).await.is_err() {
                    return Ok(());
                }
            }
        };
        tokio::select! {
            Err(error) = sending => Err(error),
            outcome = job.finished() => outcome,
        }
    }

    /// Describes a file. A link is not followed.
    pub async fn stat(&self, path: impl AsRef<Path>) -> Result<FileInfo> {
        match self.apply(path.as_ref(), file_op::Kind::Stat(Empty {})).await? {
            Some(reply::Kind::File(info)) => Ok(FileInfo::from_guest(info)),
            _ => Err(unexpected()),
        }
    }

    /// Lists a folder, sorted by name. The names come from the guest, and may be any bytes.
    pub async fn list(&self, path: impl AsRef<Path>) -> Result<Vec<FileInfo>> {
        let mut records = Records::new(self.start(path.as_ref(), file_work::Kind::List(Empty {})).await?);
        let mut all = Vec::new();
        while let Some(info) = records.next().await? {
            if all.len() == MAX_LIST_ENTRIES || records.bytes_read() > MAX_READ_BYTES {
                return Err(error!(Exhausted, "the folder has too many entries to list"));
            }
            all.push(FileInfo::from_guest(info));
        }
        all.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(all)
    }

    /// Makes a folder, and those above it. It may exist already.
    pub async fn create_dir(&self, path: impl AsRef<Path>) -> Result<()> {
        self.apply(path.as_ref(), file_op::Kind::MakeDir(Empty {})).await.map(drop)
    }

    /// Moves a file or a folder within one file system.
    pub async fn rename(&self, from: impl AsRef<Path>, to: impl AsRef<Path>) -> Result<()> {
        self.apply(from.as_ref(), file_op::Kind::MoveTo(bytes(to.as_ref()))).await.map(drop)
    }

    /// Removes a file, or a folder with all that it holds.
    pub async fn remove(&self, path: impl AsRef<Path>) -> Result<()> {
        self.apply(path.as_ref(), file_op::Kind::Remove(Empty {})).await.map(drop)
    }

    /// Sets a file's permission bits.
    pub async fn chmod(&self, path: impl AsRef<Path>, mode: u32) -> Result<()> {
        self.apply(path.as_ref(), file_op::Kind::Chmod(mode)).await.map(drop)
    }

    /// A file's extended attributes.
    pub async fn xattrs(&self, path: impl AsRef<Path>) -> Result<BTreeMap<OsString, Vec<u8>>> {
        match self.apply(path.as_ref(), file_op::Kind::GetXattrs(Empty {})).await? {
            Some(reply::Kind::Xattrs(all)) => Ok(all
                .xattrs
                .into_iter()
                .map(|xattr| (OsString::from_vec(xattr.name), xattr.value))
                .collect()),
            _ => Err(unexpected()),
        }
    }

    /// Sets an extended attribute, such as `user.origin`.
    pub async fn set_xattr(
        &self,
        path: impl AsRef<Path>,
        name: impl AsRef<OsStr>,
        value: impl AsRef<[u8]>,
    ) -> Result<()> {
        let xattr = guest::Xattr { name: bytes(name), value: value.as_ref().into() };
        self.apply(path.as_ref(), file_op::Kind::SetXattr(xattr)).await.map(drop)
    }

    /// Removes an extended attribute.
    pub async fn remove_xattr(&self, path: impl AsRef<Path>, name: impl AsRef<OsStr>) -> Result<()> {
        self.apply(path.as_ref(), file_op::Kind::RemoveXattr(bytes(name))).await.map(drop)
    }

    /// Watches a folder. Every change after this returns is reported.
    pub async fn watch(&self, path: impl AsRef<Path>, recursive: bool) -> Result<Watcher> {
        Ok(Watcher(Records::new(
            self.start(path.as_ref(), file_work::Kind::Watch(file_work::Watch { recursive })).await?,
        )))
    }
}
