//! What every request of these routes has: a token, and a path in the token's volume.

use airlock_core::keys::constant_time_eq;
use airlock_core::mounts::VolumeRecord;
use airlock_core::tenant::Tenant;
use airlock_volume::files::Options;
use airlock_volume::{Errno, Source, Tree};
use axum::extract::{FromRequestParts, Query};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Uri};
use serde::Deserialize;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::block_in_place;

use super::failure::{ContentFailure, Outcome};
use crate::failure::Failure;
use crate::server::{Server, Shared};
use crate::wire::{VOLUME_TOKEN, header};

pub const PREFIX: &str = "/volumecontent/";
/// This is E2B's default owner and group.
const DEFAULT_ID: u32 = 9090;

/// Returns the volume that a request is for, if it has that volume's token.
pub fn authorize(server: &Server, uri: &Uri, headers: &HeaderMap) -> Option<(Tenant, VolumeRecord)> {
    let id = uri.path().strip_prefix(PREFIX)?.split('/').next()?;
    let given = header(headers, "authorization")?.strip_prefix("Bearer ")?;
    constant_time_eq(given, &server.token(VOLUME_TOKEN, id)).then(|| server.tenants.volume_by_token(id))?
}

#[derive(Deserialize)]
pub struct Params {
    /// This is relative to the volume, and has no `.` or `..` in it.
    pub path: String,
    pub depth: Option<usize>,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    force: Option<String>,
}

pub struct Target {
    source: Source,
    pub params: Params,
    _thread: OwnedSemaphorePermit,
}

fn clean(path: &str) -> String {
    let mut parts = Vec::new();
    for part in path.split('/') {
        match part {
            "" | "." => {}
            ".." => _ = parts.pop(),
            _ => parts.push(part),
        }
    }
    parts.join("/")
}

impl FromRequestParts<Shared> for Target {
    type Rejection = ContentFailure;

    async fn from_request_parts(parts: &mut Parts, server: &Shared) -> Outcome<Self> {
        let (tenant, volume) = authorize(server, &parts.uri, &parts.headers).ok_or_else(|| {
            Failure::unauthorized("send the token of a volume that exists, as Authorization: Bearer TOKEN")
        })?;
        let Query::<Params>(params) = Query::try_from_uri(&parts.uri).map_err(Failure::invalid)?;
        Ok(Self {
            source: tenant.volume_source(&volume)?,
            params: Params { path: clean(&params.path), ..params },
            _thread: server.volume_threads.reserve(tenant.owner()).await,
        })
    }
}

impl Target {
    pub fn options(&self, default_mode: u32) -> Options {
        let Params { uid, gid, mode, force, .. } = &self.params;
        Options {
            uid: uid.unwrap_or(DEFAULT_ID),
            gid: gid.unwrap_or(DEFAULT_ID),
            mode: mode.unwrap_or(default_mode),
            force: force.as_ref().is_some_and(|force| force.eq_ignore_ascii_case("true")),
        }
    }

    /// Runs work that waits on the disk.
    pub fn run<T>(&self, work: impl FnOnce() -> Result<T, Errno>) -> Outcome<T> {
        block_in_place(work).map_err(|error| ContentFailure::at(&self.params.path, error))
    }

    /// Gives `work` the volume's tree, and the path in it.
    pub fn with_tree<T>(&self, work: impl FnOnce(Tree, &[u8]) -> Result<T, Errno>) -> Outcome<T> {
        let tree = block_in_place(|| Tree::open(&self.source, false));
        let tree = tree.map_err(|error| Failure::internal(format_args!("opening a volume: {error}")))?;
        self.run(|| work(tree, self.params.path.as_bytes()))
    }
}

#[test]
fn no_path_climbs_above_the_root() {
    assert_eq!(["/a//b/./", "a/../../c", "/", "/.."].map(clean), ["a/b", "c", "", ""]);
}
