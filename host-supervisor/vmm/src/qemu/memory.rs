//! Guest memory on QEMU: a private mapping of a file that other VMs share.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::Mutex;

use airlock_common::checksums::{self, ChecksummedFile};
use airlock_common::files::PAGE;
use airlock_common::locks::lock;
use airlock_common::{extents, procfs, space};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

use super::peek::peek;
use crate::mappings::{self, PRESENT};
use crate::metadata::VmMetadata;

const SWAPPED: u64 = 1 << 62;
const FILE_PAGE: u64 = 1 << 61;
/// A piece this small is still in the CPU's cache when it is hashed.
const PIECE_BYTES: u64 = 256 << 10;
/// QEMU doesn't say which pages have changed since the last snapshot, so all are hashed while the guest stands still.
const MAX_THREADS: usize = 4;

/// Lets QEMU map a memory file that it can't write, which versions before 8.2 have no option for.
///
/// The file is QEMU's stdin, opened read-only. The filter makes two calls return 0 without running:
/// QEMU's only `open` with bare `O_RDWR`, which then yields descriptor 0, and the `fallocate` by which it
/// would punch the guest's free pages out of the shared file. It still drops its private copy of them.
pub fn read_only_filter() -> Result<BpfProgram, seccompiler::BackendError> {
    let argument_equals = |argument: u8, value: u64| {
        SeccompRule::new(vec![SeccompCondition::new(
            argument,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::Eq,
            value,
        )?])
    };
    let rules = BTreeMap::from([
        (libc::SYS_openat, vec![argument_equals(2, libc::O_RDWR as u64)?]),
        (libc::SYS_fallocate, vec![argument_equals(0, 0)?]),
    ]);
    SeccompFilter::new(rules, SeccompAction::Allow, SeccompAction::Errno(0), TargetArch::x86_64)?.try_into()
}

/// What a capture compares the guest's memory with. It is read before the guest stops.
pub struct Baseline {
    /// The memory of the last snapshot, or else the file that QEMU has mapped.
    pub last: ChecksummedFile,
    last_sums: Vec<u64>,
    mapped_sums: Vec<u64>,
}

pub struct Changes {
    pub pages: File,
    pub changed: Vec<Range<u64>>,
    pub freed: Vec<Range<u64>>,
}

impl Baseline {
    pub fn read(vm: &VmMetadata) -> io::Result<Self> {
        let mapped = ChecksummedFile::open(&vm.base())?;
        let mapped_sums = mapped.load()?;
        // A snapshot that has been cut short since must not spoil the next.
        let last = ChecksummedFile::open(&vm.last()).and_then(|last| Ok((last.load()?, last))).ok();
        let last = last.filter(|(sums, _)| sums.len() == mapped_sums.len());
        let (last_sums, last) = last.unwrap_or_else(|| (mapped_sums.clone(), mapped));
        if mapped_sums.len() as u64 * PAGE != vm.machine.memory_bytes {
            return Err(io::Error::other("the snapshot that it was restored from has changed size"));
        }
        Ok(Self { last, last_sums, mapped_sums })
    }

    /// Copies out the pages that differ from the last snapshot. Only those that are private to QEMU can.
    pub fn changes(&self, vm: &VmMetadata, pid: u32) -> io::Result<Changes> {
        let [mut maps, pagemap, memory] = mappings::open_as(vm.uid, pid, ["maps", "pagemap", "mem"])?;
        let mut listing = String::new();
        maps.read_to_string(&mut listing)?;
        let start = mappings::of_file(&listing, fs::metadata(vm.base())?.ino())
            .find(|mapping| mapping.offsets == (0..vm.machine.memory_bytes))
            .ok_or_else(|| io::Error::other("the guest's memory is not mapped"))?
            .address;

        let mut entries = vec![0; self.last_sums.len() * 8];
        pagemap.read_exact_at(&mut entries, start / PAGE * 8)?;
        let mut private = Vec::new();
        let mut freed = Vec::new();
        for (index, entry) in entries.as_chunks().0.iter().enumerate() {
            let offset = index as u64 * PAGE;
            if is_private(u64::from_ne_bytes(*entry)) {
                add_page(&mut private, offset);
            } else if self.last_sums[index] != self.mapped_sums[index] && self.last_sums[index] != 0 {
                // The guest wrote this page once, and QEMU drops its copy only of a page that is reported free.
                add_page(&mut freed, offset);
            }
        }

        let pages = tempfile::tempfile_in(&vm.folder)?;
        let pieces = private.into_iter().flat_map(|range| {
            range
                .clone()
                .step_by(PIECE_BYTES as usize)
                .map(move |start| start..range.end.min(start + PIECE_BYTES))
        });
        let pieces = Mutex::new(pieces);
        let copy = || {
            let mut changed = Vec::new();
            let mut buffer = vec![0; PIECE_BYTES as usize];
            for range in std::iter::from_fn(|| lock(&pieces).next()) {
                let piece = &mut buffer[..(range.end - range.start) as usize];
                if !peek(pid, start + range.start, piece) {
                    memory.read_exact_at(piece, start + range.start)?;
                }
                changed.extend(self.copy_changed(range.start, piece, &pages)?);
            }
            io::Result::Ok(changed)
        };
        let changed = std::thread::scope(|scope| {
            let helpers: Vec<_> = (1..procfs::cpus().min(MAX_THREADS)).map(|_| scope.spawn(copy)).collect();
            let own = copy();
            let theirs = helpers.into_iter().map(|helper| helper.join().expect("copying does not panic"));
            theirs.chain([own]).collect::<io::Result<Vec<_>>>()
        })?;
        Ok(Changes { pages, changed: extents::union(changed.concat()), freed })
    }

    /// Writes those pages of `piece` that differ into `pages`, and returns where they are.
    fn copy_changed(&self, offset: u64, piece: &[u8], pages: &File) -> io::Result<Vec<Range<u64>>> {
        let mut runs = Vec::new();
        for (at, page) in checksums::pages(offset, piece) {
            if checksums::of_page(page) != self.last_sums[(at / PAGE) as usize] {
                add_page(&mut runs, at);
            }
        }
        if !runs.is_empty() {
            space::ensure_room(pages, PIECE_BYTES)?;
        }
        for run in &runs {
            pages.write_all_at(
                &piece[(run.start - offset) as usize..(run.end - offset) as usize],
                run.start,
            )?;
        }
        Ok(runs)
    }
}

fn is_private(pagemap_entry: u64) -> bool {
    pagemap_entry & (PRESENT | SWAPPED) != 0 && pagemap_entry & FILE_PAGE == 0
}

fn add_page(ranges: &mut Vec<Range<u64>>, offset: u64) {
    match ranges.last_mut() {
        Some(last) if last.end == offset => last.end += PAGE,
        _ => ranges.push(offset..offset + PAGE),
    }
}

#[test]
fn written_and_swapped_pages_are_private() {
    assert_eq!([PRESENT, SWAPPED, PRESENT | FILE_PAGE, 0].map(is_private), [true, true, false, false]);
}
