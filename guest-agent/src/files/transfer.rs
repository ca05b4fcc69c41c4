//! Runs the jobs that transfer files and trees, each in constant memory.

use std::ffi::OsStr;
use std::fs;
use std::io::{self, BufWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use airlock_protocol::archive::{self, Origin};
use airlock_protocol::guest::file_work::Kind;
use airlock_protocol::guest::{Failure, WorkspaceWork, failure};
use airlock_protocol::{CHUNK, Describe};
use nix::fcntl::OFlag;
use prost::Message;

use super::metadata::file_info;
use super::user::ResolvedPath;
use super::write::{self, open_nonblocking, sync, sync_tree};
use super::{bulk, details, put, watch, workspace};
use crate::job::Pipe;

pub fn run(resolved: &ResolvedPath, work: Kind, mut pipe: Pipe) -> Result<(), Failure> {
    let path = &resolved.path;
    let shown = path.display();
    if !matches!(work, Kind::Watch(_)) {
        pipe.job.mark_started(0);
    }
    match work {
        Kind::Read(range) => open_nonblocking(path, OFlag::O_RDONLY)
            .and_then(|file| bulk::send(file, range, &mut pipe))
            .describe(format_args!("reading {shown}")),
        Kind::Write(_) => write::replace(path, &[], &mut pipe)
            .and_then(|()| sync(path))
            .describe(format_args!("writing {shown}")),
        Kind::Put(options) => put::put(resolved, options, &mut pipe)
            .and_then(|()| sync(path))
            .describe(format_args!("writing {shown}")),
        Kind::Walk(depth) => details::walk(path, depth, pipe).describe(format_args!("listing {shown}")),
        Kind::List(_) => list(path, pipe).describe(format_args!("listing {shown}")),
        Kind::Pack(pack) => {
            archive::pack(path, pack.follow, &|_, _| true, &mut BufWriter::with_capacity(CHUNK, pipe))
        }
        Kind::Unpack(unpack) => {
            if unpack.root.is_none() && !path.is_dir() {
                let advice = "a tar stream goes into one, so make it first";
                let message = format!("the sandbox has no folder {shown}; {advice}");
                return Err(Failure::new(failure::Kind::NotFound, message));
            }
            archive::unpack(pipe, path, unpack.root.as_deref().map(OsStr::from_bytes), Origin::Host)?;
            sync_tree(path).describe(format_args!("writing {shown}"))
        }
        Kind::Workspace(WorkspaceWork { kind: Some(work) }) => {
            workspace::run(path, work, pipe).describe(shown)
        }
        Kind::Workspace(_) => Err(Failure::new(failure::Kind::Unsupported, "this agent has no such request")),
        Kind::Watch(options) => {
            watch::watch(path, options.recursive, pipe).describe(format_args!("watching {shown}"))
        }
    }
}

fn list(path: &Path, pipe: Pipe) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(CHUNK, pipe);
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        match entry.metadata() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            metadata => {
                out.write_all(&file_info(&entry.path(), &metadata?).encode_length_delimited_to_vec())?
            }
        }
    }
    out.flush()
}
