//! Writes OCI layers: tar streams that keep all of a file's metadata, and can say that a file is gone.

use std::collections::BTreeMap;
use std::io::{self, Read, Write};

use tar::{EntryType, Header};

/// A name with this prefix deletes the file of the unprefixed name from the lower layers.
pub const WHITEOUT: &[u8] = b".wh.";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Meta {
    pub permissions: u16,
    pub uid: u32,
    pub gid: u32,
    /// The time is in seconds since the Unix epoch, and nanoseconds.
    pub mtime: (i64, u32),
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
}

pub enum Body<'a> {
    Dir,
    File(u64, &'a mut dyn Read),
    Symlink(&'a [u8]),
    /// A hard link names an earlier entry.
    Link(&'a [u8]),
    Char {
        major: u32,
        minor: u32,
    },
    Block {
        major: u32,
        minor: u32,
    },
    Fifo,
}

pub struct Writer<W: Write>(tar::Builder<W>);

impl<W: Write> Writer<W> {
    pub fn new(out: W) -> Self {
        Self(tar::Builder::new(out))
    }

    pub fn add(&mut self, path: &[u8], meta: &Meta, body: Body) -> io::Result<()> {
        if split(path).1.starts_with(WHITEOUT) {
            let path = path.escape_ascii();
            return Err(io::Error::other(format!("an image can't hold \"{path}\": .wh. marks a removal")));
        }
        self.append(path, meta, body)
    }

    pub fn remove(&mut self, path: &[u8]) -> io::Result<()> {
        let (dir, name) = split(path);
        self.append(&[dir, WHITEOUT, name].concat(), &Meta::default(), Body::File(0, &mut io::empty()))
    }

    pub fn finish(self) -> io::Result<()> {
        self.0.into_inner()?.flush()
    }

    /// Names and times always go in PAX records, which have room for any.
    fn append(&mut self, path: &[u8], meta: &Meta, body: Body) -> io::Result<()> {
        let mtime = timestamp(meta.mtime);
        let mut records = vec![("path".to_owned(), path), ("mtime".into(), mtime.as_bytes())];
        for (name, value) in &meta.xattrs {
            let name = str::from_utf8(name).ok().filter(|name| !name.contains('='));
            let name = name.ok_or_else(|| io::Error::other("an xattr's name is not UTF-8, or holds ="))?;
            records.push((format!("SCHILY.xattr.{name}"), value));
        }
        let mut header = Header::new_ustar();
        header.set_path("entry")?;
        header.set_mode(meta.permissions.into());
        header.set_uid(meta.uid.into());
        header.set_gid(meta.gid.into());
        header.set_entry_type(match body {
            Body::Dir => EntryType::Directory,
            Body::File(..) => EntryType::Regular,
            Body::Symlink(_) => EntryType::Symlink,
            Body::Link(_) => EntryType::Link,
            Body::Char { .. } => EntryType::Char,
            Body::Block { .. } => EntryType::Block,
            Body::Fifo => EntryType::Fifo,
        });
        let mut size = 0;
        let mut contents: &mut dyn Read = &mut io::empty();
        match body {
            Body::File(length, reader) => {
                size = length;
                contents = reader;
            }
            Body::Symlink(target) | Body::Link(target) => records.push(("linkpath".into(), target)),
            Body::Char { major, minor } | Body::Block { major, minor } => {
                header.set_device_major(major)?;
                header.set_device_minor(minor)?;
            }
            Body::Dir | Body::Fifo => {}
        }
        header.set_size(size);
        header.set_cksum();
        self.0.append_pax_extensions(records.iter().map(|(key, value)| (key.as_str(), *value)))?;
        let mut contents = contents.take(size);
        self.0.append(&header, &mut contents)?;
        match contents.limit() {
            0 => Ok(()),
            _ => Err(io::Error::other(format!("\"{}\" shrank while it was read", path.escape_ascii()))),
        }
    }
}

/// Splits a path into its directory, with the trailing slash, and its name.
pub fn split(path: &[u8]) -> (&[u8], &[u8]) {
    path.split_at(path.iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1))
}

fn timestamp((seconds, nanos): (i64, u32)) -> String {
    if seconds < 0 && nanos > 0 {
        return format!("-{}.{:09}", -(seconds + 1), 1_000_000_000 - nanos);
    }
    format!("{seconds}.{nanos:09}")
}
