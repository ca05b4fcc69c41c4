//! The empty writable disk that sandboxes start from.
//!
//! Each new sandbox copies what is written here, so all of the metadata is packed at the start, and the groups
//! beyond it are left for the kernel to initialise. The order of blocks is:
//!
//! superblock, group descriptors, block bitmaps, inode bitmaps, inode tables, `/`, `/lost+found`, journal
//!
//! The groups that keep backups of the first two have room for them, since the kernel grows no other kind of ext4.
//! It is the kernel that writes those backups, when it does.

mod format;

use std::fs::{self, File};
use std::io;
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;
use std::path::Path;

use self::format::{BLOCK, BLOCKS_PER_GROUP, Layout};
use crate::Error;
use crate::error::At;

const SIZES: RangeInclusive<u64> = 64 << 20..=1 << 40;

/// Makes `out` a sparse, empty ext4 of `bytes`, from 64 MiB to 1 TiB. Mount it with `noinit_itable`.
pub fn create_disk(out: &Path, bytes: u64) -> Result<(), Error> {
    if !SIZES.contains(&bytes) {
        return Err(Error::DiskSize(bytes));
    }
    let file = File::create(out).at(out)?;
    write(&file, bytes).at(out).inspect_err(|_| drop(fs::remove_file(out)))
}

fn write(file: &File, bytes: u64) -> io::Result<()> {
    let mut random = [[0; 16]; 2];
    rustix::rand::getrandom(random.as_flattened_mut(), rustix::rand::GetRandomFlags::empty())?;
    // A last group of whole MiB has room for its backups.
    let layout = Layout::new(((bytes >> 20 << 20) / BLOCK as u64) as u32, random);
    let put = |block: u32, data: &[u8]| file.write_all_at(data, u64::from(block) * BLOCK as u64);
    file.set_len(bytes)?;

    let inode_bitmap = layout.first_inode_bitmap();
    let mut descriptors = Vec::new();
    for group in 0..layout.groups {
        // The last group's bitmap must mark where the disk ends.
        let is_initialised = group * BLOCKS_PER_GROUP < layout.used_blocks || group + 1 == layout.groups;
        let block_bitmap = is_initialised.then(|| layout.block_bitmap(group));
        if let Some(bitmap) = &block_bitmap {
            put(layout.block_bitmaps + group, bitmap)?;
        }
        descriptors.extend(layout.descriptor(group, block_bitmap.as_deref(), &inode_bitmap));
    }
    put(1, &descriptors)?;
    put(layout.inode_bitmaps, &inode_bitmap)?;
    put(layout.inode_tables[0], &layout.first_inodes())?;
    put(layout.root, &layout.folders())?;
    put(layout.journal, &layout.journal_superblock())?;
    file.write_all_at(&layout.superblock(), 1024)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;
    use std::process::Command;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn check(bytes: u64) {
        let disk = tempfile::NamedTempFile::new().unwrap();
        create_disk(disk.path(), bytes).unwrap();
        let meta = disk.path().metadata().unwrap();
        assert_eq!(meta.len(), bytes);
        assert!(meta.blocks() * 512 < 2 << 20, "{} sectors for {bytes} bytes", meta.blocks());
        let checked =
            Command::new("e2fsck").env("PATH", "/usr/sbin:/sbin").arg("-fn").arg(disk.path()).output();
        let checked = checked.expect("e2fsprogs is needed");
        let report = String::from_utf8_lossy(&checked.stdout);
        // It exits with 0 after some problems, but always asks about them.
        assert!(checked.status.success() && !report.contains('?'), "{bytes} bytes: {report}");
    }

    #[test]
    fn disks_at_the_edges_are_nearly_all_holes_and_pass_e2fsck() {
        [*SIZES.start(), 128 << 20, (128 << 20) + 4096, 129 << 20, 8 << 30, *SIZES.end()]
            .into_iter()
            .for_each(check);
        assert!(matches!(create_disk(Path::new("unused"), 1 << 20), Err(Error::DiskSize(_))));
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_disk_of_any_size_passes_e2fsck(bytes in 64u64 << 20..128 << 20, doublings in 0..11) {
            check(bytes << doublings);
        }
    }
}
