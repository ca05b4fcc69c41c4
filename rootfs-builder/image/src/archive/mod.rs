//! Applies a tar stream to a [`Tree`].

pub(crate) mod compression;
mod extensions;
mod header;
mod sparse;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::mem;

use airlock_protocol::archive::layer::{WHITEOUT, split};
use tar::{EntryType, Header};

use self::extensions::Extensions;
use self::header::{BLOCK, next_header};
use self::sparse::Sparse;
use crate::error::malformed;
use crate::tree::{Kind, Meta, Node, Store, Tree, path_error};
use crate::{Error, limits};

const OPAQUE: &[u8] = b".wh..wh..opq";
/// This prefix marks the bookkeeping that AUFS left in old layers.
const RESERVED: &[u8] = b".wh..wh.";

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Form {
    Plain,
    /// Whiteouts remove what earlier streams added.
    Layer,
}

/// Adds each entry of `tar` to `tree`, and hands the contents of files to `store`.
pub(crate) fn apply(
    tar: impl Read,
    form: Form,
    tree: &mut Tree,
    store: &mut impl Store,
) -> Result<(), Error> {
    let mut tar = tar.take(u64::MAX);
    let mut pending = Extensions::default();
    tree.begin_layer();
    while let Some(header) = next_header(&mut tar).map_err(malformed)? {
        let kind = header.entry_type();
        let holes = kind.is_gnu_sparse().then(|| sparse::gnu_map(&header, &mut tar));
        let holes = holes.transpose().map_err(malformed)?;
        let size = match kind {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => pending.size,
            // Some writers state a size for these, and none follows it with contents.
            EntryType::Directory | EntryType::Link | EntryType::Symlink => Some(0),
            _ => None,
        };
        let size = size.map_or_else(|| header.entry_size(), Ok).map_err(malformed)?;
        limits::CONTENTS.check((u64::MAX - tar.limit()).saturating_add(size))?;

        let mut body = (&mut tar).take(size);
        if !pending.absorb(&header, &mut body).map_err(malformed)? {
            let entry = Entry { header, extensions: mem::take(&mut pending), holes };
            entry.apply(&mut body, form, tree, store)?;
        }
        io::copy(&mut body, &mut io::sink()).map_err(malformed)?;
        if body.limit() > 0 {
            return Err(Error::Archive("it ends in the middle of a file".into()));
        }
        // A stream may end without its last padding.
        io::copy(&mut (&mut tar).take(size.wrapping_neg() % BLOCK), &mut io::sink()).map_err(malformed)?;
    }
    Ok(())
}

struct Entry {
    header: Header,
    extensions: Extensions,
    holes: Option<sparse::Map>,
}

impl Entry {
    fn apply(
        self,
        body: &mut io::Take<impl Read>,
        form: Form,
        tree: &mut Tree,
        store: &mut impl Store,
    ) -> Result<(), Error> {
        let Self { header, mut extensions, mut holes } = self;
        let path = extensions.sparse_name.take().or(extensions.path.take());
        let path = path.unwrap_or_else(|| header.path_bytes().into_owned());
        if form == Form::Layer && apply_whiteout(&path, tree)? {
            return Ok(());
        }
        let target = extensions.target.take().or_else(|| header.link_name_bytes().map(Into::into));
        let target = target.filter(|target| (1..4096).contains(&target.len()) && !target.contains(&0));
        let target = target.ok_or_else(|| path_error(&path, "links to no possible path"));
        let kind = match header.entry_type() {
            EntryType::Directory => Kind::Dir(BTreeMap::new()),
            // The oldest archives mark a folder only by its trailing slash.
            EntryType::Regular if path.ends_with(b"/") => Kind::Dir(BTreeMap::new()),
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                if let Some(size) = extensions.sparse_size {
                    holes = Some(sparse::pax_map(size, body).map_err(malformed)?);
                }
                let stored = body.limit();
                Kind::File(match holes {
                    Some(map) => {
                        map.size().and_then(|size| store.store(&mut Sparse::new(map, body), size))?
                    }
                    None => store.store(body, stored)?,
                })
            }
            EntryType::Symlink => Kind::Symlink(target?),
            EntryType::Link => return tree.link(&path, &target?),
            EntryType::Char => device(&header).map(|(major, minor)| Kind::Char { major, minor })?,
            EntryType::Block => device(&header).map(|(major, minor)| Kind::Block { major, minor })?,
            EntryType::Fifo => Kind::Fifo,
            other => return Err(path_error(&path, &format!("has the unsupported type {other:?}"))),
        };
        let mut meta = meta(&header, extensions).map_err(malformed)?;
        if matches!(kind, Kind::Symlink(_)) {
            meta.permissions = 0o777;
        }
        tree.insert(&path, Node { meta, kind })
    }
}

/// Applies `path` if it is a whiteout, and says whether it was.
fn apply_whiteout(path: &[u8], tree: &mut Tree) -> Result<bool, Error> {
    let (folder, name) = split(path.strip_suffix(b"/").unwrap_or(path));
    let Some(hidden) = name.strip_prefix(WHITEOUT) else {
        return Ok(folder.split(|&byte| byte == b'/').any(|name| name.starts_with(RESERVED)));
    };
    if let Some(dir) = tree.follow(folder)? {
        tree.hide(dir, Some(hidden).filter(|_| name != OPAQUE));
    }
    Ok(true)
}

fn meta(header: &Header, extensions: Extensions) -> io::Result<Meta> {
    let raw = header.as_old();
    let blank = |field: &[u8]| field.iter().all(|byte| b"\0 ".contains(byte));
    let id = |extended: Option<u32>, field: &[u8], plain: io::Result<u64>| match extended {
        Some(id) => Ok(id),
        None if blank(field) => Ok(0),
        None => plain?.try_into().map_err(|_| io::Error::other("an owner's id is too large")),
    };
    Ok(Meta {
        permissions: (header.mode()? & 0o7777) as u16,
        uid: id(extensions.uid, &raw.uid, header.uid())?,
        gid: id(extensions.gid, &raw.gid, header.gid())?,
        mtime: extensions.mtime.map_or_else(|| header.mtime().map(|seconds| (seconds as i64, 0)), Ok)?,
        xattrs: extensions.xattrs,
    })
}

fn device(header: &Header) -> Result<(u32, u32), Error> {
    let major = header.device_major().map_err(malformed)?;
    let minor = header.device_minor().map_err(malformed)?;
    Ok((major.unwrap_or(0), minor.unwrap_or(0)))
}
