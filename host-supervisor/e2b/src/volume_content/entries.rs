//! Describes, lists, changes and removes a volume's files.

use std::sync::Arc;

use airlock_core::account::OpenRequest;
use airlock_protocol::volume::{Attributes, Change};
use airlock_volume::Tree;
use axum::http::StatusCode;
use axum::{Extension, Json};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::failure::Outcome;
use super::request::Target;
use crate::control::timestamp;
use crate::failure::{Failure, parse};

const MAX_DEPTH: usize = 10;
/// This is about 50,000 entries.
const MAX_LISTED_BYTES: usize = 5 << 20;

#[derive(Serialize)]
pub struct Entry {
    name: String,
    path: String,
    #[serde(rename = "type")]
    kind: &'static str,
    size: u64,
    mode: u32,
    uid: u32,
    gid: u32,
    atime: String,
    mtime: String,
    ctime: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<String>,
}

impl Entry {
    pub fn new(path: &[u8], file: Attributes) -> Self {
        let path = format!("/{}", String::from_utf8_lossy(path));
        let time = |nanos: i64| timestamp(nanos.max(0) as u64 / 1_000_000);
        Self {
            name: path.rsplit('/').next().unwrap_or_default().into(),
            path,
            kind: match file.mode & libc::S_IFMT {
                libc::S_IFREG => "file",
                libc::S_IFDIR => "directory",
                libc::S_IFLNK => "symlink",
                _ => "unknown",
            },
            size: file.size,
            mode: file.mode & 0o7777,
            uid: file.uid,
            gid: file.gid,
            atime: time(file.accessed_nanos),
            mtime: time(file.modified_nanos),
            ctime: time(file.changed_nanos),
            target: None,
        }
    }

    fn with_target(tree: &Tree, path: &[u8], file: Attributes) -> Self {
        let entry = Self::new(path, file);
        let target = (entry.kind == "symlink").then(|| tree.read_link(path).ok()).flatten();
        Self { target: target.map(|target| String::from_utf8_lossy(&target).into()), ..entry }
    }
}

pub async fn stat(target: Target) -> Outcome<Json<Entry>> {
    target.with_tree(|tree, path| Ok(Json(Entry::with_target(&tree, path, tree.stat(path)?))))
}

pub async fn list(target: Target, Extension(open): Extension<Arc<OpenRequest>>) -> Outcome<Json<Vec<Entry>>> {
    let depth = target.params.depth.unwrap_or(1);
    if !(1..=MAX_DEPTH).contains(&depth) {
        return Err(Failure::invalid(format_args!("give a depth from 1 to {MAX_DEPTH}")).into());
    }
    // The list is in memory before its reply can be charged.
    open.buffer(MAX_LISTED_BYTES)?;
    target.with_tree(|tree, path| {
        let found = tree.list(path, depth, MAX_LISTED_BYTES)?;
        Ok(Json(found.into_iter().map(|(path, file)| Entry::with_target(&tree, &path, file)).collect()))
    })
}

#[derive(Deserialize)]
struct ChangeParams {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

pub async fn change(target: Target, body: Bytes) -> Outcome<Json<Entry>> {
    let ChangeParams { uid, gid, mode } = parse(&body)?;
    let change = Change { uid, gid, mode, ..Change::default() };
    target.with_tree(|tree, path| Ok(Json(Entry::with_target(&tree, path, tree.change(path, change)?))))
}

pub async fn remove(target: Target) -> Outcome<StatusCode> {
    target.with_tree(|tree, path| tree.remove_all(path)).map(|()| StatusCode::NO_CONTENT)
}

pub async fn make_folder(target: Target) -> Outcome<(StatusCode, Json<Entry>)> {
    let made = target
        .with_tree(|tree, path| Ok(Entry::new(path, tree.make_folder(path, target.options(0o777))?)))?;
    Ok((StatusCode::CREATED, Json(made)))
}
