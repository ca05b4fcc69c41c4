//! `/files`: downloads and uploads, each in constant memory.

use std::io;
use std::pin::pin;

use airlock_common::job::Records;
use airlock_protocol::guest::file_work::{self, Put};
use airlock_protocol::guest::{UserPath, Xattr};
use async_compression::tokio::bufread::GzipDecoder;
use axum::Json;
use axum::body::Body;
use axum::http::header::{CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use axum::http::{HeaderMap, Uri};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;
use tokio_stream::{Stream, StreamExt};
use tokio_util::io::{ReaderStream, StreamReader};

use super::entries::{self, METADATA_PREFIX};
use super::form::{Form, Upload};
use super::session::{Session, unexpected_reply};
use super::signature::Query;
use crate::failure::{Failure, Outcome};
use crate::wire::header;

const MAX_FILES: usize = 100_000;
const DECODED_CHUNK: usize = 128 << 10;

fn no_path() -> Failure {
    Failure::invalid("give the file's path")
}

pub async fn download(session: Session, uri: Uri) -> Outcome<Response> {
    let place =
        UserPath { elevated: false, ..session.user_path(&Query::of(&uri)?.path.ok_or_else(no_path)?) };
    let mut job = session.file_job(place, file_work::Kind::Read(Default::default())).await?;
    // The status must wait for the first bytes, since opening the file may fail.
    let first = job.next_data().await.map_err(Failure::from_guest)?;
    let body = first.map_or_else(Body::empty, |first| {
        let (chunks, body) = mpsc::channel(1);
        tokio::spawn(async move {
            let _awake = session;
            let mut next = Some(Ok(first));
            while let Some(chunk) = next {
                let is_last = chunk.is_err();
                chunks.send(chunk).await.ok().filter(|()| !is_last)?;
                next = job.next_data().await.transpose();
            }
            Some(())
        });
        Body::from_stream(ReceiverStream::new(body))
    });
    // A guest's file must never run as a page of this origin.
    let headers = [
        (CONTENT_TYPE, "application/octet-stream"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (CONTENT_DISPOSITION, "attachment"),
    ];
    Ok((headers, body).into_response())
}

fn decoded(headers: &HeaderMap, body: Body) -> Outcome<Upload> {
    let stream = body.into_data_stream().map(|data| data.map_err(io::Error::other));
    match header(headers, CONTENT_ENCODING.as_str()).map(str::to_ascii_lowercase).as_deref() {
        None | Some("identity") => Ok(Box::pin(stream)),
        Some("gzip") => {
            let mut decoder = GzipDecoder::new(StreamReader::new(stream));
            decoder.multiple_members(true);
            Ok(Box::pin(ReaderStream::with_capacity(decoder, DECODED_CHUNK)))
        }
        Some(other) => Err(Failure::unsupported(&format!("the Content-Encoding {other}"))),
    }
}

pub async fn upload(session: Session, uri: Uri, headers: HeaderMap, body: Body) -> Outcome<Json<Vec<Value>>> {
    let metadata = headers.iter().filter_map(|(name, value)| {
        Some(Xattr {
            name: name.as_str().strip_prefix("x-metadata-")?.into(),
            value: value.as_bytes().into(),
        })
    });
    let put = Put { xattr_prefix: METADATA_PREFIX.into(), xattrs: metadata.collect() };
    let path = Query::of(&uri)?.path.filter(|path| !path.is_empty());
    let body = decoded(&headers, body)?;
    let Ok(boundary) = multer::parse_boundary(header(&headers, CONTENT_TYPE.as_str()).unwrap_or_default())
    else {
        let body = body.map(|chunk| chunk.map_err(Failure::invalid));
        return Ok(Json(vec![write(&session, &path.ok_or_else(no_path)?, put, body).await?]));
    };
    let mut form = Form::new(body, boundary);
    let mut written = Vec::new();
    let mut bytes = 0;
    while let Some(file) = form.next_file().await? {
        // A path in the query, which a signature may cover, wins over the file's own name.
        if written.len() == if path.is_some() { 1 } else { MAX_FILES } {
            return Err(Failure::invalid("there are too many files; with a path in the query, send one"));
        }
        let path = path.clone().or(file.name().map(String::from)).ok_or_else(no_path)?;
        let entry = write(&session, &path, put.clone(), file).await?;
        bytes += entry.to_string().len();
        session.open.buffer(bytes)?;
        written.push(entry);
    }
    Ok(Json(written))
}

async fn write(
    session: &Session,
    path: &str,
    put: Put,
    data: impl Stream<Item = Outcome<Bytes>>,
) -> Outcome<Value> {
    let job = session.file_job(session.user_path(path), file_work::Kind::Put(put)).await?;
    let (job, mut input) = job.with_input().map_err(Failure::from_guest)?;
    let sending = async {
        let mut data = pin!(data);
        while let Some(chunk) = data.next().await {
            // If the guest has failed, its result says why.
            if input.send(chunk?).await.is_err() {
                break;
            }
        }
        input.close();
        Ok(())
    };
    let mut records = Records::new(job);
    let ((), info) = tokio::try_join!(sending, async { records.next().await.map_err(Failure::from_guest) })?;
    let entry = entries::to_json(info.ok_or_else(unexpected_reply)?);
    let mut reply = json!({"name": entry["name"], "type": "file", "path": entry["path"]});
    if let Some(metadata) = entry.get("metadata") {
        reply["metadata"] = metadata.clone();
    }
    Ok(reply)
}
