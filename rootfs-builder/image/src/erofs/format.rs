//! EROFS's on-disk records, using no optional feature. All numbers are little-endian.

use crate::Error;
use crate::tree::{Extent, Kind, Meta, Node};

pub(super) const BLOCK: usize = 4096;
pub(super) const SUPERBLOCK_OFFSET: u64 = 1024;
/// Inodes start at multiples of this.
pub(super) const SLOT: usize = 32;
/// Inodes take the extended form, since only that has room for an mtime and 32-bit owners.
pub(super) const INODE_SIZE: usize = 64;

const EXTENDED: u16 = 1;
const PLAIN: u16 = 0 << 1;
pub(super) const INLINE: u16 = 2 << 1;

pub(super) const MAGIC: u32 = 0xe0f5_e1e2;
pub(super) const DIRENT_SIZE: usize = 12;
pub(super) const XATTR_HEADER_SIZE: usize = 12;
pub(super) const XATTR_PREFIXES: [(u8, &[u8]); 5] = [
    (1, b"user."),
    (2, b"system.posix_acl_access"),
    (3, b"system.posix_acl_default"),
    (4, b"trusted."),
    (6, b"security."),
];

pub(super) enum Data<'a> {
    Blocks(Extent),
    /// The bytes are stored right after the inode and its xattrs.
    Inline(&'a [u8]),
    Device {
        major: u32,
        minor: u32,
    },
}

pub(super) struct Dirent<'a> {
    pub name: &'a [u8],
    pub nid: u64,
    pub kind: &'a Kind,
}

pub(super) fn offset(block: u32) -> u64 {
    u64::from(block) * BLOCK as u64
}

pub(super) fn superblock(root_nid: u16, inodes: u64, blocks: u32, table_block: u32) -> Vec<u8> {
    let fields: [&[u8]; 8] = [
        &MAGIC.to_le_bytes(),
        &[0; 8],                   // checksum, features
        &[BLOCK.ilog2() as u8, 0], // block size, extra slots
        &root_nid.to_le_bytes(),
        &inodes.to_le_bytes(),
        &[0; 12], // build time
        &blocks.to_le_bytes(),
        &table_block.to_le_bytes(),
    ];
    fields.concat()
}

/// An inode, followed by its xattrs and any inline data.
pub(super) fn inode(node: &Node, number: u32, links: u32, data: Data) -> Result<Vec<u8>, Error> {
    let (layout, size, address, inline) = match data {
        Data::Blocks(extent) => (PLAIN, extent.size, extent.block, &[][..]),
        Data::Inline(bytes) => (INLINE, bytes.len() as u64, 0, bytes),
        Data::Device { major, minor } => {
            (PLAIN, 0, (minor & 0xff) | major << 8 | (minor >> 8) << 20, &[][..])
        }
    };
    let xattrs = xattrs(&node.meta)?;
    // The header counts as one word.
    let xattr_words = xattrs.len().checked_sub(XATTR_HEADER_SIZE).map_or(0, |entries| entries / 4 + 1);
    let fields: [&[u8]; 15] = [
        &(EXTENDED | layout).to_le_bytes(),
        &narrow::<u16>(xattr_words)?.to_le_bytes(),
        &(file_type(&node.kind).0 | node.meta.permissions).to_le_bytes(),
        &[0; 2],
        &size.to_le_bytes(),
        &address.to_le_bytes(),
        &number.to_le_bytes(),
        &node.meta.uid.to_le_bytes(),
        &node.meta.gid.to_le_bytes(),
        &node.meta.mtime.0.to_le_bytes(),
        &node.meta.mtime.1.to_le_bytes(),
        &links.to_le_bytes(),
        &[0; 16],
        &xattrs,
        inline,
    ];
    Ok(fields.concat())
}

/// An inode's xattrs. Those in a namespace that Linux lacks, such as macOS's, are dropped, and so are
/// those that would steer the guest's overlay.
pub(super) fn xattrs(meta: &Meta) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    for (name, value) in &meta.xattrs {
        let known =
            XATTR_PREFIXES.iter().find_map(|&(index, prefix)| Some((index, name.strip_prefix(prefix)?)));
        let Some((index, suffix)) = known.filter(|_| !name.starts_with(b"trusted.overlay.")) else {
            continue;
        };
        bytes.resize(bytes.len().max(XATTR_HEADER_SIZE), 0);
        bytes.extend([narrow(suffix.len())?, index]);
        bytes.extend(narrow::<u16>(value.len())?.to_le_bytes());
        bytes.extend(suffix.iter().chain(value));
        bytes.resize(bytes.len().next_multiple_of(4), 0);
    }
    Ok(bytes)
}

/// A folder's contents. Each block holds records and then their names, sorted for binary search.
pub(super) fn directory(mut entries: Vec<Dirent>) -> Vec<u8> {
    entries.sort_by_key(|entry| entry.name);
    let mut bytes = Vec::new();
    let mut rest = &entries[..];
    while !rest.is_empty() {
        let mut used = 0;
        let fitting = rest.iter().take_while(|entry| {
            used += DIRENT_SIZE + entry.name.len();
            used <= BLOCK
        });
        let block;
        (block, rest) = rest.split_at(fitting.count());

        bytes.resize(bytes.len().next_multiple_of(BLOCK), 0);
        let mut name_offset = block.len() * DIRENT_SIZE;
        for entry in block {
            bytes.extend(entry.nid.to_le_bytes());
            bytes.extend((name_offset as u16).to_le_bytes());
            bytes.extend([file_type(entry.kind).1, 0]);
            name_offset += entry.name.len();
        }
        bytes.extend(block.iter().flat_map(|entry| entry.name));
    }
    bytes
}

/// Returns the type's code in an inode's mode, and its code in a folder's entry.
fn file_type(kind: &Kind) -> (u16, u8) {
    match kind {
        Kind::File(_) => (0o100_000, 1),
        Kind::Dir(_) => (0o040_000, 2),
        Kind::Char { .. } => (0o020_000, 3),
        Kind::Block { .. } => (0o060_000, 4),
        Kind::Fifo => (0o010_000, 5),
        Kind::Symlink(_) => (0o120_000, 7),
    }
}

fn narrow<T: TryFrom<usize>>(length: usize) -> Result<T, Error> {
    length.try_into().map_err(|_| Error::Archive("a file's extended attributes are too large".into()))
}

#[cfg(test)]
mod tests {
    use proptest::collection::{btree_set, vec};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Reads one block's names as the kernel does: each ends where the next starts, the last at a NUL.
    fn names_in(block: &[u8]) -> Vec<Vec<u8>> {
        let start =
            |index: usize| usize::from(u16::from_le_bytes([block[index * 12 + 8], block[index * 12 + 9]]));
        let count = start(0) / DIRENT_SIZE;
        let name = |index: usize| match index + 1 < count {
            true => block[start(index)..start(index + 1)].to_vec(),
            false => block[start(index)..].iter().copied().take_while(|&byte| byte != 0).collect(),
        };
        (0..count).map(name).collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_folder_reads_back_sorted(names in btree_set(vec(1..=255u8, 1..=255), 1..100)) {
            let entries = names.iter().rev().map(|name| Dirent { name, nid: 2, kind: &Kind::Fifo });
            let read: Vec<_> = directory(entries.collect()).chunks(BLOCK).flat_map(names_in).collect();
            prop_assert_eq!(read, Vec::from_iter(names));
        }
    }
}
