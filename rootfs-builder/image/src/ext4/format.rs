//! ext4's structures on disk, as the kernel's Documentation/filesystems/ext4 gives them.

use std::ops::Range;
use std::time::UNIX_EPOCH;

pub(super) const BLOCK: usize = 4096;
pub(super) const BLOCKS_PER_GROUP: u32 = 8 * BLOCK as u32;
const BLOCKS_PER_INODE: u32 = 4;
const INODE_BYTES: usize = 256;
const INODES_PER_BLOCK: u32 = (BLOCK / INODE_BYTES) as u32;
const EXTRA_INODE_BYTES: u16 = 32;
const DESCRIPTOR_BYTES: usize = 32;

const ROOT_INODE: u32 = 2;
const JOURNAL_INODE: u32 = 8;
/// The inodes before this one are reserved, so it is also the count of those in use.
const LOST_AND_FOUND_INODE: u32 = 11;

/// has_journal, ext_attr and dir_index.
const COMPATIBLE: u32 = 0x4 | 0x8 | 0x20;
/// filetype, extent and flex_bg.
const INCOMPATIBLE: u32 = 0x2 | 0x40 | 0x200;
/// sparse_super, large_file, huge_file, dir_nlink, extra_isize and metadata_csum.
const READ_ONLY_COMPATIBLE: u32 = 0x1 | 0x2 | 0x8 | 0x20 | 0x40 | 0x400;

/// Writes each value at its offset, in little-endian order.
macro_rules! set {
    ($bytes:expr, $($offset:expr => $value:expr),+ $(,)?) => {
        $(put(&mut $bytes, $offset, &($value).to_le_bytes());)+
    };
}

fn put(bytes: &mut [u8], offset: usize, value: &[u8]) {
    bytes[offset..][..value.len()].copy_from_slice(value);
}

/// ext4 chains CRC-32C without the usual inversions.
fn crc(seed: u32, parts: &[&[u8]]) -> u32 {
    !parts.iter().fold(!seed, |crc, part| crc32c::crc32c_append(crc, part))
}

fn bitmap_without(free: impl IntoIterator<Item = Range<u32>>) -> Vec<u8> {
    let mut bitmap = vec![0xff; BLOCK];
    free.into_iter().flatten().for_each(|bit| bitmap[bit as usize / 8] &= !(1 << (bit % 8)));
    bitmap
}

/// Says whether a group begins with a copy of the superblock and the descriptors.
fn has_superblock(group: u32) -> bool {
    group == 0 || [3u32, 5, 7].into_iter().any(|base| base.pow(group.ilog(base)) == group)
}

/// The public fields, apart from the counts, are the first block of each area.
pub(super) struct Layout {
    pub groups: u32,
    pub block_bitmaps: u32,
    pub inode_bitmaps: u32,
    pub inode_tables: Vec<u32>,
    pub root: u32,
    pub journal: u32,
    /// All is used before this block, apart from the gaps.
    pub used_blocks: u32,
    gaps: Vec<Range<u32>>,
    blocks: u32,
    inodes_per_group: u32,
    uuid: [u8; 16],
    hash_seed: [u8; 16],
    checksum_seed: u32,
    now: u32,
}

impl Layout {
    pub(super) fn new(blocks: u32, [uuid, hash_seed]: [[u8; 16]; 2]) -> Self {
        let groups = blocks.div_ceil(BLOCKS_PER_GROUP);
        let inodes_per_group = (blocks / BLOCKS_PER_INODE / groups).next_multiple_of(INODES_PER_BLOCK);
        let block_bitmaps = 1 + groups.div_ceil((BLOCK / DESCRIPTOR_BYTES) as u32);
        let mut next = block_bitmaps + 2 * groups;
        let mut gaps = Vec::new();
        let mut allocate = |len: u32| {
            let group = (next + len - 1) / BLOCKS_PER_GROUP;
            let start = group * BLOCKS_PER_GROUP;
            if next <= start && has_superblock(group) {
                gaps.push(next..start);
                next = start + block_bitmaps;
            }
            next += len;
            next - len
        };
        let inode_tables = (0..groups).map(|_| allocate(inodes_per_group / INODES_PER_BLOCK)).collect();
        // A journal fills up as it is used, and every snapshot then copies it. So it is from 4 to 32 MiB.
        let root = allocate(2 + (blocks / 64).clamp(1024, 8192));
        Self {
            groups,
            block_bitmaps,
            inode_bitmaps: block_bitmaps + groups,
            inode_tables,
            root,
            journal: root + 2,
            used_blocks: next,
            gaps,
            blocks,
            inodes_per_group,
            uuid,
            hash_seed,
            checksum_seed: crc(!0, &[&uuid]),
            now: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() as u32,
        }
    }

    pub(super) fn superblock(&self) -> [u8; 1024] {
        let inodes = self.groups * self.inodes_per_group;
        let journal = self.journal_inode();
        let free_blocks: u32 = (0..self.groups).map(|group| self.free_count(group)).sum();
        let mut bytes = [0; 1024];
        set!(bytes,
            0x00 => inodes,
            0x04 => self.blocks,
            0x0c => free_blocks,
            0x10 => inodes - LOST_AND_FOUND_INODE,
            0x18 => 2u32, // Blocks are 1024 << 2 bytes,
            0x1c => 2u32, // and so are clusters.
            0x20 => BLOCKS_PER_GROUP,
            0x24 => BLOCKS_PER_GROUP,
            0x28 => self.inodes_per_group,
            0x30 => self.now,
            0x36 => -1i16, // No count of mounts forces a check.
            0x38 => 0xef53u16,
            0x3a => 1u16, // It was unmounted cleanly.
            0x3c => 1u16, // The kernel continues after an error.
            0x40 => self.now,
            0x4c => 1u32, // Inodes have the size that is stated below.
            0x54 => LOST_AND_FOUND_INODE,
            0x58 => INODE_BYTES as u16,
            0x5c => COMPATIBLE,
            0x60 => INCOMPATIBLE,
            0x64 => READ_ONLY_COMPATIBLE,
            0xe0 => JOURNAL_INODE,
            0xfc => 1u8, // Folders are hashed with half MD4.
            0xfd => 1u8, // The journal's extents and size are repeated at 0x10c.
            0x100 => 0xcu32, // Mounts get user_xattr and acl.
            0x108 => self.now,
            0x15c => EXTRA_INODE_BYTES,
            0x15e => EXTRA_INODE_BYTES,
            0x160 => 1u32, // The hash takes bytes as signed.
            0x174 => 13u8, // A flex group is 1 << 13 groups, and so the whole disk.
            0x175 => 1u8, // Checksums are CRC-32C.
            // This is the metadata's size. If it were wrong, the kernel would mend it in the backups, and find none.
            0x248 => self.blocks - free_blocks - 2,
        );
        put(&mut bytes, 0x68, &self.uuid);
        put(&mut bytes, 0xec, &self.hash_seed);
        put(&mut bytes, 0x10c, &journal[0x28..0x64]);
        put(&mut bytes, 0x14c, &journal[0x04..0x08]);
        let checksum = crc(!0, &[&bytes[..0x3fc]]);
        set!(bytes, 0x3fc => checksum);
        bytes
    }

    /// Counts from the group's first block.
    fn free_blocks(&self, group: u32) -> impl Iterator<Item = Range<u32>> {
        let first = if has_superblock(group) { self.block_bitmaps } else { 0 };
        let within =
            move |block: u32| block.saturating_sub(group * BLOCKS_PER_GROUP).clamp(first, BLOCKS_PER_GROUP);
        let free = self.gaps.iter().cloned().chain(Some(self.used_blocks..self.blocks));
        free.map(move |range| within(range.start)..within(range.end))
    }

    fn free_count(&self, group: u32) -> u32 {
        self.free_blocks(group).map(|range| range.len() as u32).sum()
    }

    pub(super) fn block_bitmap(&self, group: u32) -> Vec<u8> {
        bitmap_without(self.free_blocks(group))
    }

    pub(super) fn first_inode_bitmap(&self) -> Vec<u8> {
        bitmap_without(Some(LOST_AND_FOUND_INODE..self.inodes_per_group))
    }

    /// Only the first group has inodes in use, and so `inode_bitmap` is that group's.
    pub(super) fn descriptor(
        &self,
        group: u32,
        block_bitmap: Option<&[u8]>,
        inode_bitmap: &[u8],
    ) -> [u8; DESCRIPTOR_BYTES] {
        const INODE_UNINIT: u16 = 1;
        const BLOCK_UNINIT: u16 = 2;
        const TABLE_ZEROED: u16 = 4;
        let checksum = |bitmap: &[u8]| crc(self.checksum_seed, &[bitmap]) as u16;
        let mut bytes = [0; DESCRIPTOR_BYTES];
        let mut flags = TABLE_ZEROED;
        let mut free_inodes = self.inodes_per_group;
        match block_bitmap {
            Some(bitmap) => put(&mut bytes, 0x18, &checksum(bitmap).to_le_bytes()),
            None => flags |= BLOCK_UNINIT,
        }
        if group == 0 {
            free_inodes -= LOST_AND_FOUND_INODE;
            set!(bytes,
                0x10 => 2u16, // It has the two folders.
                0x1a => checksum(&inode_bitmap[..self.inodes_per_group as usize / 8]),
            );
        } else {
            flags |= INODE_UNINIT;
        }
        set!(bytes,
            0x00 => self.block_bitmaps + group,
            0x04 => self.inode_bitmaps + group,
            0x08 => self.inode_tables[group as usize],
            0x0c => self.free_count(group) as u16,
            0x0e => free_inodes as u16,
            0x12 => flags,
            0x1c => free_inodes as u16, // None of the free inodes has ever been used.
        );
        let checksum = crc(self.checksum_seed, &[&group.to_le_bytes(), &bytes]) as u16;
        set!(bytes, 0x1e => checksum);
        bytes
    }

    /// An inode's checksums cover its number, and its generation, which is zero.
    fn inode_checksum(&self, number: u32, data: &[u8]) -> u32 {
        crc(self.checksum_seed, &[&number.to_le_bytes(), &[0; 4], data])
    }

    /// Returns an inode of root's, whose contents are one extent.
    fn inode(&self, number: u32, mode: u16, links: u16, blocks: Range<u32>) -> [u8; INODE_BYTES] {
        let size = (blocks.len() * BLOCK) as u32;
        let mut bytes = [0; INODE_BYTES];
        set!(bytes,
            0x00 => mode,
            0x04 => size,
            0x08 => self.now,
            0x0c => self.now,
            0x10 => self.now,
            0x1a => links,
            0x1c => size / 512,
            0x20 => 0x80000u32, // It uses extents.
            0x28 => 0xf30au16, // Their header has this magic number,
            0x2a => 1u16, // one entry,
            0x2c => 4u16, // and room for four.
            0x38 => blocks.len() as u16,
            0x3c => blocks.start,
            0x80 => EXTRA_INODE_BYTES,
        );
        let checksum = self.inode_checksum(number, &bytes);
        set!(bytes, 0x7c => checksum as u16, 0x82 => (checksum >> 16) as u16);
        bytes
    }

    fn journal_inode(&self) -> [u8; INODE_BYTES] {
        self.inode(JOURNAL_INODE, 0o100_600, 1, self.journal..self.used_blocks)
    }

    /// Returns the first block of the first inode table.
    pub(super) fn first_inodes(&self) -> Vec<u8> {
        let mut table = vec![0; BLOCK];
        let lost_and_found = self.inode(LOST_AND_FOUND_INODE, 0o040_700, 2, self.root + 1..self.journal);
        for (number, inode) in [
            (ROOT_INODE, self.inode(ROOT_INODE, 0o040_755, 3, self.root..self.root + 1)),
            (JOURNAL_INODE, self.journal_inode()),
            (LOST_AND_FOUND_INODE, lost_and_found),
        ] {
            put(&mut table, (number as usize - 1) * INODE_BYTES, &inode);
        }
        table
    }

    /// Returns the blocks of `/` and `/lost+found`.
    pub(super) fn folders(&self) -> Vec<u8> {
        let root =
            self.folder(&[(".", ROOT_INODE), ("..", ROOT_INODE), ("lost+found", LOST_AND_FOUND_INODE)]);
        [root, self.folder(&[(".", LOST_AND_FOUND_INODE), ("..", ROOT_INODE)])].concat()
    }

    /// Each entry is a folder, and the first is this one.
    fn folder(&self, entries: &[(&str, u32)]) -> Vec<u8> {
        const TAIL: usize = BLOCK - 12;
        let mut bytes = vec![0; BLOCK];
        let mut at = 0;
        for (index, (name, inode)) in entries.iter().enumerate() {
            let length =
                if index + 1 == entries.len() { TAIL - at } else { 8 + name.len().next_multiple_of(4) };
            set!(bytes, at => inode, at + 4 => length as u16, at + 6 => name.len() as u8, at + 7 => 2u8);
            put(&mut bytes, at + 8, name.as_bytes());
            at += length;
        }
        // The checksum is in a last entry that has no name, and the type 0xde.
        let checksum = self.inode_checksum(entries[0].1, &bytes[..TAIL]);
        set!(bytes, TAIL + 4 => 12u16, TAIL + 7 => 0xdeu8, TAIL + 8 => checksum);
        bytes
    }

    /// The journal's fields are big-endian.
    pub(super) fn journal_superblock(&self) -> Vec<u8> {
        const MAGIC: u32 = 0xc03b_3998;
        const SUPERBLOCK_V2: u32 = 4;
        let mut bytes = vec![0; BLOCK];
        // After the length come the log's first block, and its first transaction.
        let fields = [MAGIC, SUPERBLOCK_V2, 0, BLOCK as u32, self.used_blocks - self.journal, 1, 1];
        put(&mut bytes, 0, fields.map(u32::to_be_bytes).as_flattened());
        put(&mut bytes, 0x30, &self.uuid);
        put(&mut bytes, 0x40, &1u32.to_be_bytes()); // One file system uses it.
        bytes
    }
}
