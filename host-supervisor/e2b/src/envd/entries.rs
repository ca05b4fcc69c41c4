//! The calls that describe, make, move and remove files.

use std::collections::BTreeMap;
use std::time::{Duration, UNIX_EPOCH};

use airlock_common::job::{self, Job, Records};
use airlock_protocol::guest::{
    Empty, FileInfo, FileOp, FileWork, UserPath, file_op, file_work, reply, request, work,
};
use axum::Json;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use rustix::fs::FileType;
use serde::Deserialize;
use serde_json::{Value, json};

use super::connect::{self, Fault, Unary};
use super::session::{Session, from_home, unexpected_reply};
use crate::failure::{Failure, Outcome, parse};

/// The extended attributes that hold a file's metadata.
pub const METADATA_PREFIX: &str = "user.e2b.";
/// A listing is one message, held in memory.
const MAX_LISTING: u64 = 16 << 20;
const MAX_LISTED: usize = 200_000;

#[derive(Default, Deserialize)]
#[serde(default)]
struct Params {
    #[serde(alias = "source")]
    path: String,
    destination: String,
    depth: u32,
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

/// A link has the type and mode of what it leads to.
pub fn to_json(info: FileInfo) -> Value {
    let details = info.details.unwrap_or_default();
    let mode = if details.target_mode == 0 { info.mode } else { details.target_mode };
    let kind = match FileType::from_raw_mode(mode) {
        FileType::Directory => "FILE_TYPE_DIRECTORY",
        FileType::Symlink => "FILE_TYPE_SYMLINK",
        _ => "FILE_TYPE_FILE",
    };
    let letter = match FileType::from_raw_mode(info.mode) {
        FileType::Directory => 'd',
        FileType::Symlink => 'L',
        _ => '-',
    };
    let bits = "rwxrwxrwx"
        .chars()
        .enumerate()
        .map(|(at, bit)| if info.mode & (0o400 >> at) == 0 { '-' } else { bit });
    let metadata: BTreeMap<_, _> = (details.xattrs.iter())
        .filter_map(|xattr| {
            Some((text(xattr.name.strip_prefix(METADATA_PREFIX.as_bytes())?), text(&xattr.value)))
        })
        .collect();
    let modified = UNIX_EPOCH + Duration::from_nanos(info.modified_unix_nanos.max(0) as u64);
    let mut entry = json!({
        "name": text(&info.name),
        "type": kind,
        "path": text(&details.path),
        "size": info.size.to_string(),
        "mode": mode & 0o777,
        "permissions": std::iter::once(letter).chain(bits).collect::<String>(),
        "owner": details.owner,
        "group": details.group,
        "modifiedTime": humantime::format_rfc3339_nanos(modified).to_string(),
    });
    if !metadata.is_empty() {
        entry["metadata"] = json!(metadata);
    }
    if let Some(target) = [details.target, info.link_target].iter().find(|target| !target.is_empty()) {
        entry["symlinkTarget"] = text(target).into();
    }
    entry
}

impl Session {
    async fn apply(&self, path: &str, kind: file_op::Kind) -> Outcome<Option<reply::Kind>> {
        self.call(request::Kind::File(FileOp { path: Some(self.user_path(path)), kind: Some(kind) })).await
    }

    pub(super) async fn entry(&self, path: &str) -> Outcome<Value> {
        match self.apply(path, file_op::Kind::Describe(Empty {})).await? {
            Some(reply::Kind::File(info)) => Ok(to_json(info)),
            _ => Err(unexpected_reply()),
        }
    }

    pub(super) async fn file_job(&self, path: UserPath, kind: file_work::Kind) -> Outcome<Job> {
        let open = job::open_request(work::Kind::File(FileWork { path: Some(path), kind: Some(kind) }));
        airlock_core::guest::check_size(&open)?;
        self.guest.open(open).await.map_err(Failure::from_guest)
    }
}

pub async fn stat(session: Session, body: Bytes) -> Unary {
    Ok(Json(json!({"entry": session.entry(&parse::<Params>(&body)?.path).await?})))
}

/// Each entry becomes text as it comes, since a tree of values would take several times the memory.
pub async fn list(session: Session, body: Bytes) -> Result<Response, Fault> {
    let Params { path, depth, .. } = parse(&body)?;
    let mut records =
        Records::new(session.file_job(session.user_path(&path), file_work::Kind::Walk(depth.max(1))).await?);
    let mut text = String::from(r#"{"entries":["#);
    let mut count = 0;
    while let Some(info) = records.next().await.map_err(Failure::from_guest)? {
        if records.bytes_read() > MAX_LISTING || count == MAX_LISTED {
            return Err(Failure::invalid(
                "there is too much to list at once; give a smaller depth or folder",
            )
            .into());
        }
        text.extend((count > 0).then_some(','));
        text += &to_json(info).to_string();
        count += 1;
        session.open.buffer(text.len()).map_err(Failure::from)?;
    }
    Ok(([(CONTENT_TYPE, "application/json")], text + "]}").into_response())
}

pub async fn make_dir(session: Session, body: Bytes) -> Unary {
    let Params { path, .. } = parse(&body)?;
    if let Ok(old) = session.entry(&path).await {
        let status =
            if old["type"] == "FILE_TYPE_DIRECTORY" { StatusCode::CONFLICT } else { StatusCode::BAD_REQUEST };
        return Err(Failure::new(status, format_args!("{path:?} exists already")).into());
    }
    session.apply(&path, file_op::Kind::MakeDir(Empty {})).await?;
    Ok(Json(json!({"entry": session.entry(&path).await?})))
}

pub async fn rename(session: Session, body: Bytes) -> Unary {
    let Params { path, destination, .. } = parse(&body)?;
    if path.is_empty() || destination.is_empty() {
        return Err(Failure::invalid("give a source and a destination").into());
    }
    session.apply(&path, file_op::Kind::MoveTo(from_home(&destination).into())).await?;
    Ok(Json(json!({"entry": session.entry(&destination).await?})))
}

pub async fn remove(session: Session, body: Bytes) -> Unary {
    let Params { path, .. } = parse(&body)?;
    // Elsewhere an empty path means the home.
    if path.is_empty() {
        return Err(Failure::invalid("give a path").into());
    }
    match session.apply(&path, file_op::Kind::Remove(Empty {})).await {
        Err(failure) if failure.status != StatusCode::NOT_FOUND => Err(failure.into()),
        _ => connect::empty(),
    }
}
