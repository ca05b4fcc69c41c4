//! Where files' blocks are on the disk, which shows what clones still share.

use std::fs::File;
use std::io;
use std::ops::Range;

use fiemap::{Fiemap, FiemapExtentFlags};

#[derive(Clone, Debug)]
pub struct Extent {
    /// These are offsets in the file.
    pub range: Range<u64>,
    /// The blocks begin at this address, if another file has them too and they hold the bytes as they are.
    pub shared_at: Option<u64>,
}

/// Lists a file's extents in order. It fails on a file system that doesn't tell them.
pub fn of(file: &File) -> io::Result<Vec<Extent>> {
    let convert = |extent: fiemap::FiemapExtent| {
        let is_plainly_shared =
            (extent.fe_flags - FiemapExtentFlags::LAST).bits() == FiemapExtentFlags::SHARED.bits();
        Extent {
            range: extent.fe_logical..extent.fe_logical + extent.fe_length,
            shared_at: is_plainly_shared.then_some(extent.fe_physical),
        }
    };
    Fiemap::new(file).map(|extent| extent.map(convert)).collect()
}

/// Returns the ranges in which two files may differ: all but the holes and the blocks that both have.
pub fn differences(one: &[Extent], other: &[Extent]) -> Vec<Range<u64>> {
    let mut edges: Vec<u64> = one.iter().chain(other).flat_map(|e| [e.range.start, e.range.end]).collect();
    edges.sort_unstable();
    edges.dedup();
    let address = |extents: &[Extent], offset: u64| {
        let extent = extents.get(extents.partition_point(|extent| extent.range.end <= offset))?;
        let skipped = offset.checked_sub(extent.range.start)?;
        Some(extent.shared_at.map(|start| start + skipped))
    };
    let may_differ = |range: &Range<u64>| {
        let own = address(one, range.start);
        own == Some(None) || own != address(other, range.start)
    };
    union(edges.windows(2).map(|pair| pair[0]..pair[1]).filter(may_differ).collect())
}

/// Sorts ranges, and joins those that touch or overlap.
pub fn union(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.sort_unstable_by_key(|range| range.start);
    ranges.dedup_by(|next, last| {
        let touches = next.start <= last.end;
        if touches {
            last.end = last.end.max(next.end);
        }
        touches
    });
    ranges
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// A block is a hole (0), the file's own (1), or shared in one of two places.
    fn extents(blocks: &[u64]) -> Vec<Extent> {
        let mut start = 0;
        let runs = blocks.chunk_by(|a, b| a == b).filter_map(|run| {
            let range = start..start + run.len() as u64;
            start = range.end;
            (run[0] > 0)
                .then(|| Extent { shared_at: (run[0] > 1).then_some(run[0] * 100 + range.start), range })
        });
        runs.collect()
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(16), ..Default::default() })]

        #[test]
        fn only_common_holes_and_blocks_are_left_out(pairs in prop::collection::vec((0..4u64, 0..4u64), 0..40)) {
            let (one, other): (Vec<_>, Vec<_>) = pairs.iter().copied().unzip();
            let found: Vec<u64> = differences(&extents(&one), &extents(&other)).into_iter().flatten().collect();
            let expected = (0..).zip(pairs).filter(|(_, (a, b))| a != b || *a == 1).map(|(block, _)| block);
            prop_assert_eq!(found, expected.collect::<Vec<u64>>());
        }
    }
}
