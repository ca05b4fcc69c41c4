//! The parts of its memory that a guest has needed since its restore, and so is likely to need after the next.
//!
//! The file is a bitmap, with a bit for each block. It is only a hint, so a snapshot works without it.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use airlock_common::extents;
use airlock_common::files::{self, PAGE};

use crate::mappings::{self, PRESENT};

pub const FILE: &str = "working-set";
const BLOCK: u64 = 64 << 10;
const PAGES_PER_BLOCK: usize = (BLOCK / PAGE) as usize;

/// Finds the blocks of the file `mapped` that the VMM has touched. A hole in it was free memory, and what the guest
/// has put there since is mostly bulk data, so holes are left out.
pub fn record(uid: Option<u32>, pid: u32, mapped: &Path) -> io::Result<Vec<u8>> {
    let file = File::open(mapped)?;
    let found = file.metadata()?;
    let data = files::data_ranges(&file)?;
    let [mut maps, pagemap] = mappings::open_as(uid, pid, ["maps", "pagemap"])?;
    let mut listing = String::new();
    maps.read_to_string(&mut listing)?;
    let mut bits = vec![0; found.len().div_ceil(8 * BLOCK) as usize];
    let mut entries = Vec::new();
    // A VMM that maps the file many times over must not multiply the work.
    let mut seen = 0;
    for mapping in mappings::of_file(&listing, found.ino()) {
        if mapping.offsets.start < seen {
            continue;
        }
        seen = mapping.offsets.end;
        let first = data.partition_point(|range| range.end <= mapping.offsets.start);
        for range in data[first..].iter().take_while(|range| range.start < mapping.offsets.end) {
            let start = range.start.max(mapping.offsets.start) / PAGE;
            let end = range.end.min(mapping.offsets.end).div_ceil(PAGE);
            entries.resize((end - start) as usize * 8, 0);
            let address = mapping.address + start * PAGE - mapping.offsets.start;
            pagemap.read_exact_at(&mut entries, address / PAGE * 8)?;
            for (page, entry) in (start as usize..).zip(entries.as_chunks().0) {
                let block = page / PAGES_PER_BLOCK;
                bits[block / 8] |= u8::from(u64::from_ne_bytes(*entry) & PRESENT != 0) << (block % 8);
            }
        }
    }
    Ok(bits)
}

/// Returns nothing if the snapshot has no such file.
pub fn read(snapshot: &Path) -> Vec<Range<u64>> {
    let bits = fs::read(snapshot.join(FILE)).unwrap_or_default();
    let blocks =
        (0..bits.len() as u64 * 8).filter(|block| bits[(block / 8) as usize] >> (block % 8) & 1 == 1);
    extents::union(blocks.map(|block| block * BLOCK..(block + 1) * BLOCK).collect())
}
