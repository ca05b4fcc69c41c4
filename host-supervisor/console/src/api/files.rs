//! A guest's folders and files. A path is bytes, so the page holds it percent-encoded, beside a name to show.

use std::io;

use airlock_common::error::unexpected;
use airlock_common::job::Job;
use airlock_common::text;
use airlock_core::sandbox::GuestHandle;
use airlock_protocol::guest::{Empty, FileInfo, FileWork, UserPath, file_work, work};
use axum::Extension;
use axum::body::Body;
use axum::extract::{Path, Query};
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::ReceiverStream;

use super::reply::{Caller, Id, Reply, reply, shown_as_lines};
use crate::failure::{Failure, Outcome};
use crate::guest::{first_records, in_time, take_turn};
use crate::visitor::Visitor;

const MAX_PREVIEW_BYTES: usize = 256 << 10;
/// The browser holds a download in memory, and a guest could send one without end.
const MAX_DOWNLOAD_BYTES: usize = 256 << 20;
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'/').remove(b'.').remove(b'-').remove(b'_');

pub fn encode(path: &[u8]) -> String {
    percent_encode(path, ENCODED).to_string()
}

#[derive(Deserialize)]
pub struct At {
    #[serde(default)]
    path: String,
}

impl At {
    fn bytes(&self) -> Vec<u8> {
        percent_decode_str(&self.path).collect()
    }
}

fn file_work(path: Vec<u8>, kind: file_work::Kind) -> work::Kind {
    work::Kind::File(FileWork { path: Some(UserPath { path, ..UserPath::default() }), kind: Some(kind) })
}

/// With no path, this lists the folder that commands start in, if the sandbox names one.
pub async fn folder(Extension(visitor): Caller, Path(id): Id, Query(at): Query<At>) -> Reply {
    let sandbox = visitor.principal.sandbox(&id)?;
    let given = match at.path.is_empty() {
        true => sandbox.with_record(|record| record.setup.config.workdir.clone()).into_bytes(),
        false => at.bytes(),
    };
    let mut path = b"/".to_vec();
    let mut parents = Vec::new();
    for name in given.split(|&byte| byte == b'/').filter(|name| !name.is_empty()).take(256) {
        path.extend([name, b"/"].concat());
        parents.push(json!({"name": text::line(name), "path": encode(&path)}));
    }
    let work = file_work(path.clone(), file_work::Kind::List(Empty {}));
    let (mut entries, is_cut) = first_records::<FileInfo>(&visitor, &id, work).await?;
    let kind = |entry: &FileInfo| match entry.mode & libc::S_IFMT {
        libc::S_IFDIR => "folder",
        libc::S_IFLNK => "link",
        libc::S_IFREG => "file",
        _ => "other",
    };
    entries.sort_by_cached_key(|entry| (kind(entry) != "folder", entry.name.clone()));
    let describe = |entry: &FileInfo| {
        json!({
            "name": text::line(&entry.name),
            "encoded": encode(&entry.name),
            "kind": kind(entry),
            "target": text::line(&entry.link_target),
            "bytes": entry.size,
            "modified_ms": entry.modified_unix_nanos / 1_000_000,
        })
    };
    let entries = Value::from_iter(entries.iter().map(describe));
    reply(json!({"path": encode(&path), "parents": parents, "entries": entries, "is_cut": is_cut}))
}

async fn read(guest: &GuestHandle, at: &At, length: Option<u64>) -> Outcome<Job> {
    in_time(guest.start(file_work(at.bytes(), file_work::Kind::Read(file_work::Range { offset: 0, length }))))
        .await
}

pub async fn preview(Extension(visitor): Caller, Path(id): Id, Query(at): Query<At>) -> Reply {
    let (guest, _turn) = take_turn(&visitor, &id).await?;
    let mut job = read(&guest, &at, Some(MAX_PREVIEW_BYTES as u64 + 1)).await?;
    let reading = async {
        let mut bytes = Vec::new();
        while let Some(data) = job.next_data().await? {
            bytes.extend_from_slice(&data);
            if bytes.len() > MAX_PREVIEW_BYTES + 1 {
                return Err(unexpected());
            }
        }
        Ok(bytes)
    };
    let bytes = in_time(reading).await?;
    let text = (!bytes.contains(&0)).then(|| shown_as_lines(&bytes[..bytes.len().min(MAX_PREVIEW_BYTES)]));
    reply(json!({"name": text::line(&at.bytes()), "text": text, "is_cut": bytes.len() > MAX_PREVIEW_BYTES}))
}

pub async fn download(Extension(visitor): Caller, Path(id): Id, Query(at): Query<At>) -> Outcome<Response> {
    let (chunks, mut stream) = mpsc::channel(1);
    tokio::spawn(async move {
        tokio::select! {
            sent = send_file(&visitor, &id, &at, &chunks) => if let Err(failure) = sent {
                let _ = chunks.send(Err(failure)).await;
            },
            () = chunks.closed() => {}
        }
    });
    // A file that can't be opened fails here, while the reply can still say so.
    let first = stream.recv().await.transpose()?;
    let rest = ReceiverStream::new(stream).map(|chunk| chunk.map_err(|_| io::ErrorKind::Interrupted.into()));
    let body = tokio_stream::iter(first.map(io::Result::Ok)).chain(rest);
    let headers = [(CONTENT_TYPE, "application/octet-stream"), (CONTENT_DISPOSITION, "attachment")];
    Ok((headers, Body::from_stream(body)).into_response())
}

async fn send_file(
    visitor: &Visitor,
    id: &str,
    at: &At,
    chunks: &mpsc::Sender<Outcome<Bytes>>,
) -> Outcome<()> {
    let (guest, _turn) = take_turn(visitor, id).await?;
    let mut job = read(&guest, at, None).await?;
    let mut total = 0;
    while let Some(data) = in_time(job.next_data()).await? {
        total += data.len();
        if total > MAX_DOWNLOAD_BYTES {
            return Err(Failure::invalid("the file is too large"));
        }
        let _ = chunks.send(Ok(data)).await;
    }
    Ok(())
}
