//! Serves SFTP version 3 on stdin and stdout, with the permissions of whoever runs it.

use std::collections::HashMap;
use std::fs::{self, DirBuilder, File, Metadata, OpenOptions, Permissions, ReadDir};
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::{
    DirBuilderExt, FileExt, MetadataExt, OpenOptionsExt, PermissionsExt, chown, symlink,
};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use bytes::Bytes;
use nix::sys::time::TimeVal;
use russh_sftp::extensions::{self, FsyncExtension, HardlinkExtension};
use russh_sftp::protocol::{
    self, Attrs, Data, Extended, FileAttributes, Handle, Name, Packet, StatusCode, Version,
};

/// OpenSSH has the same limit.
const MAX_PACKET_BYTES: u32 = 256 << 10;
const MAX_READ_BYTES: u32 = MAX_PACKET_BYTES - 1024;
const NAMES_IN_A_REPLY: usize = 100;
const POSIX_RENAME: &str = "posix-rename@openssh.com";

#[derive(Default)]
struct Server {
    files: HashMap<String, File>,
    dirs: HashMap<String, ReadDir>,
    handles_made: u64,
}

pub fn run() -> Result<()> {
    let mut server = Server::default();
    let mut input = io::stdin().lock();
    // `Stdout` would write each line of a packet by itself.
    let mut output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let mut len = [0; 4];
    while input.read_exact(&mut len).is_ok() {
        let len = u32::from_be_bytes(len);
        ensure!(len <= MAX_PACKET_BYTES, "a packet has {len} bytes");
        let mut packet = vec![0; len as usize];
        input.read_exact(&mut packet)?;
        let request = Packet::try_from(&mut Bytes::from(packet))?;
        let id = request.get_request_id();
        let reply = server.answer(id, request).unwrap_or_else(|error| failure(id, &error));
        output.write_all(&Bytes::try_from(reply)?)?;
    }
    Ok(())
}

fn failure(id: u32, error: &io::Error) -> Packet {
    let code = match error.kind() {
        ErrorKind::UnexpectedEof => StatusCode::Eof,
        ErrorKind::NotFound | ErrorKind::NotADirectory => StatusCode::NoSuchFile,
        ErrorKind::PermissionDenied => StatusCode::PermissionDenied,
        ErrorKind::Unsupported => StatusCode::OpUnsupported,
        _ => StatusCode::Failure,
    };
    Packet::status(id, code, &error.to_string(), "en")
}

fn unknown_handle() -> io::Error {
    io::Error::other("no such handle")
}

impl Server {
    fn answer(&mut self, id: u32, request: Packet) -> io::Result<Packet> {
        let attrs = |file: Metadata| Ok(Attrs { id, attrs: attributes(&file) }.into());
        let name = |path: PathBuf| {
            Ok(Name { id, files: vec![protocol::File::dummy(path.to_string_lossy())] }.into())
        };
        match request {
            Packet::Init(_) => {
                let offered = [POSIX_RENAME, extensions::HARDLINK, extensions::FSYNC]
                    .map(|name| (name.into(), "1".into()));
                return Ok(Version { extensions: offered.into(), ..Version::new() }.into());
            }
            Packet::Open(open) => {
                let mode = open.attrs.permissions.unwrap_or(0o666);
                let file = OpenOptions::from(open.pflags).mode(mode).open(open.filename)?;
                let handle = self.new_handle();
                self.files.insert(handle.clone(), file);
                return Ok(Handle { id, handle }.into());
            }
            Packet::OpenDir(open) => {
                let handle = self.new_handle();
                self.dirs.insert(handle.clone(), fs::read_dir(open.path)?);
                return Ok(Handle { id, handle }.into());
            }
            Packet::Read(read) => {
                let mut data = vec![0; read.len.min(MAX_READ_BYTES) as usize];
                let len = self.file(&read.handle)?.read_at(&mut data, read.offset)?;
                data.truncate(len);
                return if len == 0 {
                    Err(ErrorKind::UnexpectedEof.into())
                } else {
                    Ok(Data { id, data }.into())
                };
            }
            Packet::ReadDir(read) => {
                let entries = self.dirs.get_mut(&read.handle).ok_or_else(unknown_handle)?;
                let files: Vec<_> = entries.flatten().filter_map(listed).take(NAMES_IN_A_REPLY).collect();
                return if files.is_empty() {
                    Err(ErrorKind::UnexpectedEof.into())
                } else {
                    Ok(Name { id, files }.into())
                };
            }
            Packet::Stat(stat) => return attrs(fs::metadata(stat.path)?),
            Packet::Lstat(stat) => return attrs(fs::symlink_metadata(stat.path)?),
            Packet::Fstat(stat) => return attrs(self.file(&stat.handle)?.metadata()?),
            Packet::RealPath(real) => return name(real_path(&Path::new(".").join(real.path))?),
            Packet::ReadLink(link) => return name(fs::read_link(link.path)?),
            request => self.apply(request)?,
        }
        Ok(Packet::status(id, StatusCode::Ok, "Success", "en"))
    }

    /// Does a request whose reply is only a status.
    fn apply(&mut self, request: Packet) -> io::Result<()> {
        match request {
            Packet::Close(close) => {
                let closed = self.files.remove(&close.handle).map(drop);
                closed.or(self.dirs.remove(&close.handle).map(drop)).ok_or_else(unknown_handle)
            }
            Packet::Write(write) => self.file(&write.handle)?.write_all_at(&write.data, write.offset),
            Packet::SetStat(set) => set_attributes(&set.path, &set.attrs),
            Packet::FSetStat(set) => {
                set_attributes(&format!("/proc/self/fd/{}", self.file(&set.handle)?.as_raw_fd()), &set.attrs)
            }
            Packet::Remove(remove) => fs::remove_file(remove.filename),
            Packet::MkDir(make) => {
                DirBuilder::new().mode(make.attrs.permissions.unwrap_or(0o777)).create(make.path)
            }
            Packet::RmDir(remove) => fs::remove_dir(remove.path),
            Packet::Rename(rename) => fs::rename(rename.oldpath, rename.newpath),
            // OpenSSH swaps these two fields, and other clients follow it.
            Packet::Symlink(link) => symlink(link.linkpath, link.targetpath),
            Packet::Extended(extended) => self.apply_extension(extended),
            _ => Err(ErrorKind::Unsupported.into()),
        }
    }

    fn apply_extension(&self, extended: Extended) -> io::Result<()> {
        let data = &mut Bytes::from(extended.data);
        if extended.request == extensions::FSYNC {
            let FsyncExtension { handle } = russh_sftp::de::from_bytes(data).map_err(io::Error::other)?;
            return self.file(&handle)?.sync_all();
        }
        let apply = match extended.request.as_str() {
            POSIX_RENAME => fs::rename::<String, String>,
            extensions::HARDLINK => fs::hard_link,
            _ => return Err(ErrorKind::Unsupported.into()),
        };
        let HardlinkExtension { oldpath, newpath } =
            russh_sftp::de::from_bytes(data).map_err(io::Error::other)?;
        apply(oldpath, newpath)
    }

    fn new_handle(&mut self) -> String {
        self.handles_made += 1;
        self.handles_made.to_string()
    }

    fn file(&self, handle: &str) -> io::Result<&File> {
        self.files.get(handle).ok_or_else(unknown_handle)
    }
}

/// Clients resolve a path before they create it, so its last part may be missing.
fn real_path(path: &Path) -> io::Result<PathBuf> {
    fs::canonicalize(path).or_else(|error| {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(error)?;
        Ok(fs::canonicalize(parent)?.join(name))
    })
}

/// The library's own conversion marks everything but a directory as a regular file.
fn attributes(file: &Metadata) -> FileAttributes {
    FileAttributes { permissions: Some(file.mode()), ..file.into() }
}

fn listed(entry: fs::DirEntry) -> Option<protocol::File> {
    let metadata = entry.metadata().ok()?;
    let mut file = protocol::File::new(entry.file_name().to_string_lossy(), attributes(&metadata));
    if metadata.is_symlink() {
        file.longname.replace_range(..1, "l");
    }
    Some(file)
}

fn set_attributes(path: &str, attrs: &FileAttributes) -> io::Result<()> {
    if let Some(size) = attrs.size {
        nix::unistd::truncate(path, size as i64)?;
    }
    if attrs.uid.or(attrs.gid).is_some() {
        chown(path, attrs.uid, attrs.gid)?;
    }
    if let Some(mode) = attrs.permissions {
        fs::set_permissions(path, Permissions::from_mode(mode & 0o7777))?;
    }
    if let Some((accessed, modified)) = attrs.atime.zip(attrs.mtime) {
        nix::sys::stat::utimes(path, &TimeVal::new(accessed.into(), 0), &TimeVal::new(modified.into(), 0))?;
    }
    Ok(())
}
