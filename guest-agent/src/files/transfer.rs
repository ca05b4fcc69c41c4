//! The jobs that move files and trees, each in constant memory.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};
use std::path::Path;

use airlock_protocol::archive::{self, Origin};
use airlock_protocol::guest::Failure;
use airlock_protocol::guest::file_work::{Kind, Range};
use airlock_protocol::{CHUNK, Describe};
use prost::Message;
use rustix::fs::{Access, AtFlags, CWD, Mode, OFlags, accessat, open};

use super::{Place, bulk, details, ops, put, watch};
use crate::job::Pipe;

pub fn run(place: &Place, work: Kind, mut pipe: Pipe) -> Result<(), Failure> {
    let (path, shown) = (&place.path, place.path.display());
    if !matches!(work, Kind::Watch(_)) {
        pipe.job.started(0);
    }
    match work {
        Kind::Read(range) => read(path, range, &mut pipe).describe(format_args!("reading {shown}")),
        Kind::Write(_) => {
            write(path, &[], &mut pipe).and_then(|()| sync(path)).describe(format_args!("writing {shown}"))
        }
        Kind::Put(options) => put::put(place, options, &mut pipe)
            .and_then(|()| sync(path))
            .describe(format_args!("writing {shown}")),
        Kind::Walk(depth) => details::walk(path, depth, pipe).describe(format_args!("listing {shown}")),
        Kind::List(_) => list(path, pipe).describe(format_args!("listing {shown}")),
        Kind::Pack(pack) => archive::pack(path, pack.follow, &mut BufWriter::with_capacity(CHUNK, pipe)),
        Kind::Unpack(unpack) => {
            archive::unpack(pipe, path, unpack.root.as_deref().map(OsStr::from_bytes), Origin::Host)?;
            sync_tree(path).describe(format_args!("writing {shown}"))
        }
        Kind::Watch(options) => {
            watch::watch(path, options.recursive, pipe).describe(format_args!("watching {shown}"))
        }
    }
}

/// An upload that has been acknowledged outlives its VM.
fn sync(path: &Path) -> io::Result<()> {
    let is_stored = fs::metadata(path).is_ok_and(|file| file.is_file());
    match is_stored.then(|| open_now(path, OFlags::RDONLY).ok()).flatten().map(|file| file.sync_all()) {
        // A file of /proc has nothing to sync.
        Some(Err(error)) if error.kind() != io::ErrorKind::InvalidInput => Err(error),
        _ => Ok(()),
    }
}

fn sync_tree(path: &Path) -> io::Result<()> {
    let folder = path.ancestors().find_map(|folder| open_now(folder, OFlags::DIRECTORY).ok());
    folder.map_or(Ok(()), |folder| Ok(rustix::fs::syncfs(folder)?))
}

/// Without waiting, so that a FIFO with nobody at its other end can't keep a thread for ever.
fn open_now(path: &Path, access: OFlags) -> io::Result<File> {
    Ok(open(path, access | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC, Mode::empty())?.into())
}

fn read(path: &Path, range: Range, pipe: &mut Pipe) -> io::Result<()> {
    let mut file = open_now(path, OFlags::RDONLY)?;
    if range.offset > 0 {
        file.seek(SeekFrom::Start(range.offset))?;
    }
    let mut left = range.length.unwrap_or(u64::MAX);
    while left > 0 {
        let mut data = Vec::with_capacity(left.min(CHUNK as u64) as usize);
        if rustix::io::read(&file, rustix::buffer::spare_capacity(&mut data))? == 0 {
            break;
        }
        left -= data.len() as u64;
        data.shrink_to_fit();
        pipe.send(data.into())?;
    }
    Ok(())
}

/// `start` is what has been taken from the pipe already.
pub fn write(path: &Path, start: &[u8], pipe: &mut Pipe) -> io::Result<()> {
    // Through a link, it is the target that is replaced.
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let old = fs::metadata(&path).ok();
    if old.as_ref().is_some_and(|old| !old.is_file()) || path.starts_with("/proc") || path.starts_with("/sys")
    {
        let mut special = open_now(&path, OFlags::WRONLY)?;
        special.write_all(start)?;
        while let Some(data) = pipe.receive()? {
            special.write_all(&data)?;
        }
        return Ok(());
    }
    if old.is_some() {
        // A rename asks only for the folder's permission.
        accessat(CWD, &path, Access::WRITE_OK, AtFlags::EACCESS)?;
    }
    let (folder, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    fs::create_dir_all(folder)?;
    archive::replace_file(open_now(folder, OFlags::PATH)?.as_fd(), name, |file| {
        bulk::fill(file, start, pipe)?;
        if let Some(old) = &old {
            // Only root may, and anyone else's copy is rightly their own.
            let _ = fchown(&*file, Some(old.uid()), Some(old.gid()));
        }
        file.set_permissions(old.as_ref().map_or(Permissions::from_mode(0o644), fs::Metadata::permissions))
    })
}

fn list(path: &Path, pipe: Pipe) -> io::Result<()> {
    let mut out = BufWriter::with_capacity(CHUNK, pipe);
    for entry in fs::read_dir(path)? {
        let entry = entry?;
        match entry.metadata() {
            Err(gone) if gone.kind() == io::ErrorKind::NotFound => {}
            metadata => {
                out.write_all(&ops::info(&entry.path(), &metadata?).encode_length_delimited_to_vec())?
            }
        }
    }
    out.flush()
}
