//! Tells the host what has changed in a workspace, and sends those files.
//!
//! The index has a fingerprint for each file that the host sent. It is on the disk, outside the workspace, so it
//! follows checkpoints and forks, and nothing that is done to the workspace's `.git` affects it.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, BufWriter, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::Path;
use std::time::Duration;

use airlock_protocol::guest::workspace_path::State;
use airlock_protocol::guest::workspace_work::Kind;
use airlock_protocol::guest::{WorkspaceEntry, WorkspacePath};
use airlock_protocol::{CHUNK, archive};
use nix::fcntl::OFlag;
use prost::Message;
use rustix::fs::{AtFlags, CWD, Dir, FileType, Mode, OFlags, Stat, openat, statat};
use rustix::io::Errno;

use super::write::{open_nonblocking, sync_tree};
use crate::job::Pipe;

const INDEX_FOLDER: &str = "/var/lib/airlock-workspace";
const INDEX_FILE: &str = "index";
/// The host takes entries of up to 64 KiB.
const PIECE: u64 = 48 << 10;
/// No file has this fingerprint.
const MODIFIED: u64 = 0;
/// The kernel's clock for file times ticks at least this often.
const TICK: Duration = Duration::from_millis(10);

/// The index is kept by folder, so that a scan opens each one once.
#[derive(Message)]
struct Index {
    #[prost(string, tag = 1)]
    name: String,
    /// These are in order, so each comes after its parent.
    #[prost(message, repeated, tag = 2)]
    folders: Vec<Folder>,
}

#[derive(Message)]
struct Folder {
    /// This ends with a slash, unless it is the workspace itself.
    #[prost(bytes, tag = 1)]
    path: Vec<u8>,
    /// The files' names, in order. A NUL ends each.
    #[prost(bytes, tag = 2)]
    names: Vec<u8>,
    #[prost(fixed64, repeated, tag = 3)]
    fingerprints: Vec<u64>,
}

impl Folder {
    fn files(&self) -> impl Iterator<Item = (&[u8], u64)> {
        self.names.split(|&byte| byte == 0).zip(self.fingerprints.iter().copied())
    }
}

pub fn run(root: &Path, work: Kind, mut pipe: Pipe) -> io::Result<()> {
    let paths = if matches!(work, Kind::Scan(_)) { Vec::new() } else { receive_paths(&mut pipe)? };
    let mut out = BufWriter::with_capacity(CHUNK, pipe);
    match work {
        Kind::Index(name) => update_index(root, name, paths)?,
        Kind::Scan(_) => scan(root, &mut out)?,
        Kind::List(_) => paths.iter().try_for_each(|folder| {
            compare(
                root,
                &Folder { path: [&folder.path[..], b"/"].concat(), ..Folder::default() },
                &[],
                &mut out,
            )
        })?,
        Kind::Read(_) => paths.into_iter().try_for_each(|file| read(root, file.path, &mut out))?,
    }
    out.flush()
}

fn receive_paths(pipe: &mut Pipe) -> io::Result<Vec<WorkspacePath>> {
    let mut input = Vec::new();
    pipe.read_to_end(&mut input)?;
    let mut rest = &input[..];
    let mut paths = Vec::new();
    while !rest.is_empty() {
        paths.push(WorkspacePath::decode_length_delimited(&mut rest)?);
    }
    Ok(paths)
}

/// The workload may have deleted the index, and then every file counts as new.
fn load_index() -> Index {
    let stored = fs::read(Path::new(INDEX_FOLDER).join(INDEX_FILE)).unwrap_or_default();
    Index::decode(&stored[..]).unwrap_or_default()
}

/// The inode and its change time are in it, since a program can set neither.
fn fingerprint(stat: &Stat) -> u64 {
    let fields =
        [stat.st_ino, stat.st_size as u64, stat.st_mode.into(), stat.st_ctime as u64, stat.st_ctime_nsec];
    fields
        .into_iter()
        .fold(0u64, |hash, field| (hash.rotate_left(29) ^ field).wrapping_mul(0x9e37_79b9_7f4a_7c15))
        | 1
}

fn split_name(path: &[u8]) -> (&[u8], &[u8]) {
    path.split_at(path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1))
}

fn update_index(root: &Path, name: String, paths: Vec<WorkspacePath>) -> io::Result<()> {
    let old = load_index();
    let mut folders: BTreeMap<&[u8], BTreeMap<&[u8], u64>> =
        old.folders.iter().map(|folder| (&folder.path[..], folder.files().collect())).collect();
    for run in paths.chunk_by(|a, b| split_name(&a.path).0 == split_name(&b.path).0) {
        let folder = split_name(&run[0].path).0;
        let files = folders.entry(folder).or_default();
        let dir = open_folder(root, folder)?;
        for file in run {
            let name = split_name(&file.path).1;
            match file.state() {
                State::Clean => {
                    let stat = dir.as_ref().and_then(|dir| statat(dir, name, AtFlags::SYMLINK_NOFOLLOW).ok());
                    files.insert(name, stat.as_ref().map_or(MODIFIED, fingerprint))
                }
                State::Modified => files.insert(name, MODIFIED),
                State::Untracked => files.remove(name),
                State::Deleted => {
                    delete(root, OsStr::from_bytes(&file.path).as_ref())?;
                    files.remove(name)
                }
            };
        }
    }
    folders.retain(|_, files| !files.is_empty());
    for mut path in folders.keys().copied().collect::<Vec<_>>() {
        while let Some(folder) = path.strip_suffix(b"/") {
            path = split_name(folder).0;
            folders.entry(path).or_default();
        }
    }
    let folders = folders.into_iter().map(|(path, files)| Folder {
        path: path.into(),
        names: files.keys().flat_map(|name| name.iter().copied().chain([0])).collect(),
        fingerprints: files.into_values().collect(),
    });
    let index = Index { name, folders: folders.collect() }.encode_to_vec();
    fs::create_dir_all(INDEX_FOLDER)?;
    let dir = open_nonblocking(INDEX_FOLDER.as_ref(), OFlag::O_PATH)?;
    archive::replace_file(dir.as_fd(), INDEX_FILE.as_ref(), |file| file.write_all(&index))?;
    // An edit in the tick in which a file was written would leave its fingerprint as it is.
    std::thread::sleep(TICK);
    sync_tree(root)
}

fn delete(root: &Path, path: &Path) -> io::Result<()> {
    match fs::remove_file(root.join(path)) {
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
        _ => {}
    }
    let mut parents = path.ancestors().skip(1).take_while(|parent| !parent.as_os_str().is_empty());
    let _ = parents.try_for_each(|parent| fs::remove_dir(root.join(parent)));
    Ok(())
}

/// Returns `None` unless the folder is there, with no link on the way from the workspace.
fn open_folder(root: &Path, path: &[u8]) -> io::Result<Option<File>> {
    let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
    let opened = openat(CWD, root, flags | OFlags::PATH, Mode::empty()).and_then(|root| {
        let rules = rustix::fs::ResolveFlags::NO_SYMLINKS;
        rustix::fs::openat2(root, [b"./", path].concat(), flags, Mode::empty(), rules)
    });
    match opened {
        Err(Errno::NOENT | Errno::NOTDIR | Errno::LOOP) => Ok(None),
        opened => Ok(Some(opened?.into())),
    }
}

fn send(out: &mut impl Write, entry: WorkspaceEntry) -> io::Result<()> {
    out.write_all(&entry.encode_length_delimited_to_vec())
}

fn scan(root: &Path, out: &mut impl Write) -> io::Result<()> {
    let mut index = load_index();
    send(out, WorkspaceEntry { data: index.name.into(), ..WorkspaceEntry::default() })?;
    if index.folders.is_empty() {
        index.folders.push(Folder::default());
    }
    index.folders.iter().try_for_each(|folder| compare(root, folder, &index.folders, out))
}

/// Reports each entry of one folder that is not as the index has it.
fn compare(root: &Path, folder: &Folder, all: &[Folder], out: &mut impl Write) -> io::Result<()> {
    let mut known: Vec<_> = folder.files().map(|(name, fingerprint)| (name, fingerprint, false)).collect();
    let entry =
        |name: &[u8]| WorkspaceEntry { path: [&folder.path[..], name].concat(), ..Default::default() };
    if let Some(dir) = open_folder(root, &folder.path)? {
        let mut entries = Dir::new(dir)?;
        while let Some(found) = entries.read() {
            let found = found?;
            let name = found.file_name().to_bytes();
            if matches!(name, b"." | b".." | b".git") {
                continue;
            }
            let Some(stat) = stat_if_there(entries.fd()?, found.file_name())? else { continue };
            if FileType::from_raw_mode(stat.st_mode).is_dir() {
                let path = [&folder.path[..], name, b"/"].concat();
                if all.binary_search_by(|other| other.path.cmp(&path)).is_ok() {
                    continue;
                }
            } else if let Ok(at) = known.binary_search_by_key(&name, |file| file.0) {
                known[at].2 = true;
                if known[at].1 == fingerprint(&stat) {
                    continue;
                }
            }
            send(out, WorkspaceEntry { mode: stat.st_mode, size: stat.st_size as u64, ..entry(name) })?;
        }
    }
    known.iter().filter(|(.., is_there)| !is_there).try_for_each(|(name, ..)| send(out, entry(name)))
}

fn stat_if_there(dir: BorrowedFd<'_>, name: impl rustix::path::Arg) -> io::Result<Option<Stat>> {
    match statat(dir, name, AtFlags::SYMLINK_NOFOLLOW) {
        Err(Errno::NOENT | Errno::NOTDIR) => Ok(None),
        stat => Ok(Some(stat?)),
    }
}

fn read(root: &Path, path: Vec<u8>, out: &mut impl Write) -> io::Result<()> {
    let whole = root.join(OsStr::from_bytes(&path));
    let mut entry = WorkspaceEntry { path, ..WorkspaceEntry::default() };
    let Some(stat) = stat_if_there(CWD, &whole)? else { return send(out, entry) };
    entry.mode = stat.st_mode;
    match FileType::from_raw_mode(stat.st_mode) {
        FileType::RegularFile => entry.size = stat.st_size as u64,
        FileType::Symlink => {
            entry.data = fs::read_link(&whole)?.into_os_string().into_vec();
            entry.size = entry.data.len() as u64;
            return send(out, entry);
        }
        _ => return send(out, entry),
    }
    let mut file = open_nonblocking(&whole, OFlag::O_RDONLY)?;
    let mut remaining = entry.size;
    loop {
        entry.data.resize(remaining.min(PIECE) as usize, 0);
        file.read_exact(&mut entry.data).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => {
                io::Error::other(format!("{} shrank while it was being read; try again", whole.display()))
            }
            _ => error,
        })?;
        remaining -= entry.data.len() as u64;
        send(out, std::mem::take(&mut entry))?;
        if remaining == 0 {
            return Ok(());
        }
    }
}
