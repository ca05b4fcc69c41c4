//! Streams a file into a volume, or out of one.

use std::io;
use std::time::Duration;

use airlock_volume::Errno;
use airlock_volume::files::Upload;
use axum::Json;
use axum::body::{Body, BodyDataStream};
use axum::http::StatusCode;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use tokio::task::block_in_place;
use tokio::time::timeout;
use tokio_stream::StreamExt;

use super::entries::Entry;
use super::failure::Outcome;
use super::request::Target;
use crate::failure::Failure;

/// An upload that stalls for this long is given up, so that it holds no room.
const MAX_SILENCE: Duration = Duration::from_secs(60);
/// The rest of a refused body is read for this long, since most clients read the reply only after they have sent it.
const MAX_DRAIN: Duration = Duration::from_secs(5);

/// The reply breaks off if the file is replaced or shortened meanwhile.
pub async fn download(target: Target) -> Outcome<Response> {
    let (tree, file) = target.with_tree(|tree, path| match tree.stat(path)? {
        file if file.mode & libc::S_IFMT == libc::S_IFREG => Ok((tree, file)),
        file if file.mode & libc::S_IFMT == libc::S_IFDIR => Err(Errno::ISDIR),
        _ => Err(Errno::INVAL),
    })?;
    let path = target.params.path;
    let mut offset = 0;
    let pieces = std::iter::from_fn(move || {
        let piece =
            (offset < file.size).then(|| block_in_place(|| tree.read(path.as_bytes(), &file, offset)))?;
        offset = piece.as_ref().map_or(file.size, |piece| offset + piece.len() as u64);
        Some(piece.map_err(io::Error::from))
    });
    let headers =
        [(CONTENT_TYPE, "application/octet-stream".into()), (CONTENT_LENGTH, file.size.to_string())];
    Ok((headers, Body::from_stream(tokio_stream::iter(pieces))).into_response())
}

pub async fn upload(target: Target, body: Body) -> Outcome<(StatusCode, Json<Entry>)> {
    let mut body = body.into_data_stream();
    let outcome = save(&target, &mut body).await;
    if outcome.is_err() {
        let _ = timeout(MAX_DRAIN, async { while let Some(Ok(_)) = body.next().await {} }).await;
    }
    outcome.map(|entry| (StatusCode::CREATED, Json(entry)))
}

/// To drop an upload waits for the volume's lock, which no async thread may do.
struct Unfinished(Option<Upload>);

impl Drop for Unfinished {
    fn drop(&mut self) {
        block_in_place(|| self.0 = None);
    }
}

async fn save(target: &Target, body: &mut BodyDataStream) -> Outcome<Entry> {
    let mut unfinished = Unfinished(None);
    let upload =
        unfinished.0.insert(target.with_tree(|tree, path| Upload::begin(tree, path, target.options(0o666)))?);
    let stalled =
        |_| Failure::new(StatusCode::REQUEST_TIMEOUT, "the upload stalled for a minute; send it again");
    while let Some(data) = timeout(MAX_SILENCE, body.next()).await.map_err(stalled)? {
        let data = data.map_err(Failure::invalid)?;
        target.run(|| upload.write(data))?;
    }
    Ok(Entry::new(target.params.path.as_bytes(), target.run(|| upload.finish())?))
}
