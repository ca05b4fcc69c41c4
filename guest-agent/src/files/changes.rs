//! Walks what differs from the template. It visits only what the overlay's upper layer has touched.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, Metadata};
use std::io::{self, BufWriter, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use airlock_protocol::CHUNK;
use airlock_protocol::guest::Difference;
use airlock_protocol::guest::difference::Kind;
use prost::Message;

use crate::job::Pipe;

/// The agent creates these mount points if the image lacks them, or has a symlink there.
const MOUNT_POINTS: [&str; 7] =
    ["dev", "proc", "sys", "etc/hostname", "etc/hosts", "etc/machine-id", "etc/resolv.conf"];

pub struct Layers {
    /// This is a clone of the overlay's mount, so it shows nothing that is mounted on top.
    pub merged: OwnedFd,
    pub lower: OwnedFd,
    pub upper: OwnedFd,
}

pub(super) fn path_in(layer: &OwnedFd, path: &Path) -> PathBuf {
    Path::new(&format!("/proc/self/fd/{}/", layer.as_raw_fd())).join(path)
}

/// Files come and go during the walk.
fn ignore_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            Ok(None)
        }
        result => result.map(Some),
    }
}

/// A path that is a directory in at least one layer, and whose entries are yet to be compared.
struct PendingDir {
    path: PathBuf,
    in_merged: bool,
    in_lower: bool,
    /// The directory hides the template's one at the same path, so every entry differs.
    replaced: bool,
}

pub fn report(layers: &Layers, pipe: Pipe) -> io::Result<()> {
    pipe.job.mark_started(0);
    let mut out = BufWriter::with_capacity(CHUNK, pipe);
    walk(layers, |path, before, after| {
        let kind = match (before, after) {
            (None, _) => Kind::Added,
            (_, None) => Kind::Deleted,
            (Some(before), Some(after)) if after.is_dir() && version(after) == version(before) => {
                return Ok(true);
            }
            _ => Kind::Changed,
        };
        let path = [b"/", path.as_os_str().as_bytes()].concat();
        let version = after.map(version).unwrap_or_default();
        out.write_all(&Difference { kind: kind.into(), path, version }.encode_length_delimited_to_vec())?;
        Ok(true)
    })?;
    out.flush()
}

/// Visits each path that may differ, parents first, with its metadata before and after.
/// `visit` returns whether to descend.
pub(super) fn walk(
    layers: &Layers,
    mut visit: impl FnMut(&Path, Option<&Metadata>, Option<&Metadata>) -> io::Result<bool>,
) -> io::Result<()> {
    let mut pending =
        vec![PendingDir { path: PathBuf::new(), in_merged: true, in_lower: true, replaced: false }];
    while let Some(dir) = pending.pop() {
        for name in entry_names(layers, &dir)? {
            let path = dir.path.join(name);
            let stat = |layer, present: bool| {
                if present { ignore_missing(fs::symlink_metadata(path_in(layer, &path))) } else { Ok(None) }
            };
            let after = stat(&layers.merged, dir.in_merged)?;
            let before = stat(&layers.lower, dir.in_lower)?;
            let after = after.as_ref();
            let before = before.as_ref();
            if after.or(before).is_none()
                || is_agent_mount_point(layers, &path, before, after)
                || !visit(&path, before, after)?
            {
                continue;
            }
            let [in_merged, in_lower] = [after, before].map(|file| file.is_some_and(Metadata::is_dir));
            if in_merged || in_lower {
                let replaced = dir.replaced || !in_merged || hides_lower(&path_in(&layers.upper, &path));
                pending.push(PendingDir { path, in_merged, in_lower, replaced });
            }
        }
    }
    Ok(())
}

/// Returns whether the path differs only because the agent created a mount point.
fn is_agent_mount_point(
    layers: &Layers,
    path: &Path,
    before: Option<&Metadata>,
    after: Option<&Metadata>,
) -> bool {
    let is_mount_point = |path: &Path| MOUNT_POINTS.iter().any(|point| path == Path::new(point));
    let has_only_mount_points =
        |all: fs::ReadDir| all.flatten().all(|entry| is_mount_point(&path.join(entry.file_name())));
    is_mount_point(path)
        || path == Path::new("etc")
            && before.is_none_or(|before| after.map(version) == Some(version(before)))
            && fs::read_dir(path_in(&layers.upper, path)).is_ok_and(has_only_mount_points)
}

fn entry_names(layers: &Layers, dir: &PendingDir) -> io::Result<BTreeSet<OsString>> {
    let sources = [
        (&layers.upper, !dir.replaced),
        (&layers.merged, dir.replaced && dir.in_merged),
        (&layers.lower, dir.replaced && dir.in_lower),
    ];
    let mut names = BTreeSet::new();
    for (layer, _) in sources.into_iter().filter(|(_, wanted)| *wanted) {
        for entry in ignore_missing(fs::read_dir(path_in(layer, &dir.path)))?.into_iter().flatten() {
            names.insert(entry?.file_name());
        }
    }
    Ok(names)
}

/// Returns whether an upper directory was recreated, or moved here from elsewhere.
fn hides_lower(upper: &Path) -> bool {
    ["trusted.overlay.opaque", "trusted.overlay.redirect"]
        .into_iter()
        .any(|xattr| rustix::fs::lgetxattr(upper, xattr, &mut [0u8; 0]).is_ok())
}

/// A directory's times are left out: they change with its entries, which are reported separately.
fn version(file: &Metadata) -> Vec<i64> {
    let mut version = vec![file.mode().into(), file.uid().into(), file.gid().into()];
    if !file.is_dir() {
        version.extend([
            file.size() as i64,
            file.mtime(),
            file.mtime_nsec(),
            file.ctime(),
            file.ctime_nsec(),
        ]);
    }
    version
}
