//! Reads back an image that [`super::Image`] wrote, so that a template can be built upon.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use super::format::{
    BLOCK, DIRENT_SIZE, INLINE, INODE_SIZE, MAGIC, SLOT, SUPERBLOCK_OFFSET, XATTR_HEADER_SIZE,
    XATTR_PREFIXES, offset,
};
use super::inodes::ROOT_NID;
use crate::limits;
use crate::tree::{Extent, Kind, Meta, Node, Tree};

/// The image's tree, and its length in blocks.
pub(super) fn tree(file: &File) -> io::Result<(Tree, u32)> {
    read_tree(file).ok_or_else(|| io::Error::other("this root image is damaged; build its template again"))
}

fn read_tree(file: &File) -> Option<(Tree, u32)> {
    let superblock = bytes(file, SUPERBLOCK_OFFSET, 44)?;
    let blocks = number(&superblock, 36, 4)? as u32;
    let table = number(&superblock, 40, 4)? as u32;
    (number(&superblock, 0, 4)? == u64::from(MAGIC)).then_some(())?;
    let table = bytes(file, offset(table), offset(blocks.checked_sub(table)?))?;

    let mut tree = Tree::new();
    let (root, entries) = inode(file, &table, ROOT_NID.into())?;
    tree.set_meta(Tree::ROOT, root.meta).ok()?;
    let mut pending = vec![(Tree::ROOT, entries)];
    let mut files = HashMap::new();
    while let Some((dir, entries)) = pending.pop() {
        for block in entries.chunks(BLOCK) {
            for (name, nid) in dirents(block)?.into_iter().filter(|(name, _)| !matches!(*name, b"." | b".."))
            {
                let id = match files.get(&nid) {
                    Some(&linked) => Some(linked).filter(|&id| !tree.node(id).is_dir())?,
                    None => {
                        let (node, entries) = inode(file, &table, nid)?;
                        is_in_bounds(&node, blocks).then_some(())?;
                        let id = tree.allocate(node).ok()?;
                        files.insert(nid, id);
                        pending.push((id, entries));
                        id
                    }
                };
                tree.name(dir, name, id).ok()?;
            }
        }
    }
    Some((tree, blocks))
}

/// An imported image is untrusted, and the space past its end will hold other files' contents.
fn is_in_bounds(node: &Node, blocks: u32) -> bool {
    let Kind::File(Extent { block, size }) = node.kind else { return true };
    offset(block).checked_add(size).is_some_and(|end| end <= offset(blocks))
}

/// Reads a node, and its entries if it is a folder.
fn inode(file: &File, table: &[u8], nid: u64) -> Option<(Node, Vec<u8>)> {
    let inode = table.get((nid as usize).checked_mul(SLOT)?..)?;
    let field = |at, width| number(inode, at, width);
    let mode = field(4, 2)? as u16;
    let size = field(8, 8)?;
    let address = field(16, 4)? as u32;
    let xattr_bytes = (field(2, 2)? as usize).checked_sub(1).map_or(0, |words| XATTR_HEADER_SIZE + words * 4);
    let (attributes, inline) = inode.get(INODE_SIZE..)?.split_at_checked(xattr_bytes)?;
    let body = || match field(0, 2)? as u16 & INLINE {
        0 => bytes(file, offset(address), size),
        _ => inline.get(..size as usize).map(Vec::from),
    };
    let major = address >> 8 & 0xfff;
    let minor = address & 0xff | address >> 20 << 8;
    let mut entries = Vec::new();
    let kind = match mode >> 12 {
        0o10 => Kind::File(Extent { block: address, size }),
        0o04 => {
            entries = body()?;
            Kind::Dir(BTreeMap::new())
        }
        0o12 => Kind::Symlink(body()?),
        0o02 => Kind::Char { major, minor },
        0o06 => Kind::Block { major, minor },
        0o01 => Kind::Fifo,
        _ => return None,
    };
    let meta = Meta {
        permissions: mode & 0o7777,
        uid: field(24, 4)? as u32,
        gid: field(28, 4)? as u32,
        mtime: (field(32, 8)? as i64, field(40, 4)? as u32),
        xattrs: xattrs(attributes.get(XATTR_HEADER_SIZE..).unwrap_or_default())?,
    };
    Some((Node { meta, kind }, entries))
}

fn xattrs(mut rest: &[u8]) -> Option<BTreeMap<Vec<u8>, Vec<u8>>> {
    let mut xattrs = BTreeMap::new();
    while let [name_length, index, ..] = *rest {
        let (_, prefix) = XATTR_PREFIXES.iter().find(|(known, _)| *known == index)?;
        let end = 4 + usize::from(name_length) + number(rest, 2, 2)? as usize;
        let (suffix, value) = rest.get(4..end)?.split_at(name_length.into());
        xattrs.insert([prefix, suffix].concat(), value.into());
        rest = rest.get(end.next_multiple_of(4)..)?;
    }
    Some(xattrs)
}

/// Each name ends where the next starts, and the last at a NUL.
fn dirents(block: &[u8]) -> Option<Vec<(&[u8], u64)>> {
    let start = |index: usize| Some(number(block, index * DIRENT_SIZE + 8, 2)? as usize);
    let count = start(0)? / DIRENT_SIZE;
    let dirent = |index: usize| {
        let end = if index + 1 < count { start(index + 1)? } else { block.len() };
        let name = block.get(start(index)?..end)?.split(|&byte| byte == 0).next()?;
        Some((name, number(block, index * DIRENT_SIZE, 8)?))
    };
    (0..count).map(dirent).collect()
}

fn bytes(file: &File, at: u64, length: u64) -> Option<Vec<u8>> {
    (length <= 4 * limits::METADATA.max).then_some(())?;
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, at).ok().map(|()| bytes)
}

fn number(bytes: &[u8], at: usize, width: usize) -> Option<u64> {
    Some(bytes.get(at..at + width)?.iter().rfold(0, |sum, &byte| sum << 8 | u64::from(byte)))
}
