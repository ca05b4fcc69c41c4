//! The empty writable disk that sandboxes start from.

use std::fs::{self, File};
use std::ops::RangeInclusive;
use std::path::Path;

use crate::Error;
use crate::error::At;
use crate::tools::{self, MKE2FS};

const SIZES: RangeInclusive<u64> = 64 << 20..=1 << 40;

/// The list starts from `none`, so that the host's mke2fs.conf has no effect.
const FEATURES: &str = "none,has_journal,ext_attr,dir_index,filetype,extent,flex_bg,sparse_super,\
                        sparse_super2,large_file,huge_file,dir_nlink,extra_isize,metadata_csum";

/// Each new sandbox copies what mke2fs writes, so these options keep it small and contiguous.
const LAYOUT: &str =
    "lazy_itable_init=1,lazy_journal_init=1,num_backup_sb=0,packed_meta_blocks=1,nodiscard,root_owner=0:0";

/// Makes `out` a sparse, empty ext4 of `bytes`, from 64 MiB to 1 TiB. Mount it with `noinit_itable`.
pub fn create_disk(out: &Path, bytes: u64) -> Result<(), Error> {
    if !SIZES.contains(&bytes) {
        return Err(Error::DiskSize(bytes));
    }
    // A journal fills up as it is used, and every snapshot then copies it.
    let journal_mib = ((bytes >> 20) / 64).clamp(4, 32);
    let mut mke2fs = MKE2FS.command()?;
    mke2fs.args(["-q", "-F", "-t", "ext4", "-T", "default", "-b", "4096", "-I", "256", "-i", "16384"]);
    mke2fs.args(["-m", "0", "-G", "8192", "-O", FEATURES, "-E", LAYOUT]);
    mke2fs.args(["-J", &format!("size={journal_mib}"), "--"]).arg(out);

    let file = File::create(out).at(out)?;
    file.set_len(bytes).at(out).and_then(|()| tools::run(MKE2FS, &mut mke2fs)).map_err(|error| {
        let _ = fs::remove_file(out);
        error.or_disk_full(out)
    })
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_disk_of_any_size_is_nearly_all_holes() {
        let dir = tempfile::tempdir().unwrap();
        let disk = dir.path().join("disk");
        for bytes in [*SIZES.start(), 10 << 30, *SIZES.end()] {
            create_disk(&disk, bytes).unwrap();
            let meta = disk.metadata().unwrap();
            assert_eq!(meta.len(), bytes);
            assert!(meta.blocks() * 512 < 2 << 20, "{} sectors for {bytes} bytes", meta.blocks());
        }
        assert!(matches!(create_disk(&disk, 1 << 20), Err(Error::DiskSize(_))));
    }
}
