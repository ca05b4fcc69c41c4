//! Guest memory on QEMU: a private mapping of a file that other VMs share.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use airlock_common::files::{self, PAGE};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

use crate::metadata::VmMetadata;

const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_PAGE: u64 = 1 << 61;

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

/// Copies out the pages that the guest has written since it was restored, which the file no longer backs.
pub fn changed_pages(vm: &VmMetadata, pid: u32) -> io::Result<(File, Vec<Range<u64>>)> {
    let [mut maps, pagemap, mut memory] = open_as(vm.uid, pid, ["maps", "pagemap", "mem"])?;
    let mut listing = String::new();
    maps.read_to_string(&mut listing)?;
    let start = find_mapping(&listing, fs::metadata(vm.base())?.ino(), vm.machine.memory_bytes)
        .ok_or_else(|| io::Error::other("the guest's memory is not mapped"))?;

    let mut entries = vec![0; (vm.machine.memory_bytes / PAGE * 8) as usize];
    pagemap.read_exact_at(&mut entries, start / PAGE * 8)?;
    let changed = private_ranges(entries.as_chunks().0.iter().map(|entry| u64::from_ne_bytes(*entry)));

    let pages = tempfile::tempfile_in(&vm.folder)?;
    files::ensure_room(&pages, files::total_len(&changed))?;
    let mut buffer = vec![0; 1 << 20];
    for range in &changed {
        memory.seek(SeekFrom::Start(start + range.start))?;
        for offset in range.clone().step_by(buffer.len()) {
            let len = buffer.len().min((range.end - offset) as usize);
            memory.read_exact(&mut buffer[..len])?;
            pages.write_all_at(&buffer[..len], offset)?;
        }
    }
    Ok((pages, changed))
}

/// Root in a container may not read another user's process, but may become that user.
fn open_as<const N: usize>(uid: Option<u32>, pid: u32, names: [&'static str; N]) -> io::Result<[File; N]> {
    let open = move || -> io::Result<Vec<File>> {
        names.iter().map(|name| File::open(format!("/proc/{pid}/{name}"))).collect()
    };
    let files = match (open(), uid) {
        (Err(denied), Some(uid)) if denied.kind() == io::ErrorKind::PermissionDenied => {
            let thread = std::thread::spawn(move || {
                rustix::thread::set_thread_gid(rustix::process::Gid::from_raw(uid))?;
                rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(uid))?;
                open()
            });
            thread.join().map_err(|_| denied)?
        }
        (files, _) => files,
    };
    files?.try_into().map_err(|_| io::ErrorKind::NotFound.into())
}

/// Returns the address at which `/proc/PID/maps` shows all `len` bytes of the file with that inode.
fn find_mapping(listing: &str, inode: u64, len: u64) -> Option<u64> {
    listing.lines().find_map(|line| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let (start, end) = fields.first()?.split_once('-')?;
        let start = u64::from_str_radix(start, 16).ok()?;
        let end = u64::from_str_radix(end, 16).ok()?;
        (fields.get(4)?.parse() == Ok(inode) && end - start == len).then_some(start)
    })
}

fn private_ranges(entries: impl Iterator<Item = u64>) -> Vec<Range<u64>> {
    let mut ranges: Vec<Range<u64>> = Vec::new();
    for (entry, offset) in entries.zip((0..).step_by(PAGE as usize)) {
        if entry & (PRESENT | SWAPPED) != 0 && entry & FILE_PAGE == 0 {
            match ranges.last_mut() {
                Some(last) if last.end == offset => last.end += PAGE,
                _ => ranges.push(offset..offset + PAGE),
            }
        }
    }
    ranges
}

#[test]
fn written_and_swapped_pages_count_as_changed() {
    let entries = [PRESENT, SWAPPED, PRESENT | FILE_PAGE, 0, PRESENT];
    assert_eq!(private_ranges(entries.into_iter()), [0..2 * PAGE, 4 * PAGE..5 * PAGE]);
}
