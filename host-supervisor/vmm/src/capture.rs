//! Turns the state captured from a stopped VM into a snapshot's files. The VM can run again meanwhile.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use airlock_common::checksums::{self, ChecksummedFile, Table};
use airlock_common::files::{self, PAGE};
use airlock_common::space;

use crate::working_set;

pub const MEMORY_FILE: &str = "memory";
pub const STATE_FILE: &str = "state";
const MAX_STATE_BYTES: u64 = 1 << 20;
/// The free space is checked once for this many bytes.
const ROOM_STEP: u64 = 16 << 20;

pub struct Capture {
    pub(crate) state: Vec<u8>,
    /// This file holds the guest's memory in the ranges of `changed`.
    pub(crate) pages: File,
    pub(crate) changed: Vec<Range<u64>>,
    /// The guest has given these up, so they may hold anything.
    pub(crate) freed: Vec<Range<u64>>,
    /// This memory file holds all the other pages. Without one, they are zero.
    pub(crate) base: Option<ChecksummedFile>,
    pub(crate) memory_bytes: u64,
    pub(crate) working_set: Vec<u8>,
}

/// Reads a VMM's saved state, which is small unless the VMM is compromised.
pub(crate) fn read_state(file: impl Read) -> io::Result<Vec<u8>> {
    let mut state = Vec::new();
    file.take(MAX_STATE_BYTES).read_to_end(&mut state)?;
    if state.len() as u64 == MAX_STATE_BYTES { Err(io::Error::other("it is too large")) } else { Ok(state) }
}

#[derive(PartialEq)]
enum Update {
    Keep,
    Write,
    Punch,
}

impl Capture {
    /// Writes new files that no VMM has ever had open, so they are safe to share. Each gets its checksums.
    pub fn write_into(self, folder: &Path) -> io::Result<()> {
        fs::write(folder.join(STATE_FILE), &self.state)?;
        checksums::write(&folder.join(STATE_FILE), None)?;
        if self.working_set.iter().any(|&bits| bits != 0) {
            fs::write(folder.join(working_set::FILE), &self.working_set)?;
        }
        let path = folder.join(MEMORY_FILE);
        let (memory, mut sums) = match &self.base {
            Some(base) => (files::clone_open(&base.file, &path)?, base.inherit(&path)?),
            None => (File::create_new(&path)?, Table::create(&path, self.memory_bytes)?),
        };
        memory.set_len(self.memory_bytes)?;
        for range in &self.freed {
            files::punch_hole(&memory, range.clone())?;
            range.clone().step_by(PAGE as usize).try_for_each(|offset| sums.set(offset, 0).map(drop))?;
        }
        self.merge(&memory, &mut sums)?;
        sums.flush()
    }

    /// Writes only the pages that really differ, so that the rest stay shared with the base.
    fn merge(&self, memory: &File, sums: &mut Table) -> io::Result<()> {
        let to_pages = |range: &Range<u64>| {
            let end = range.end.min(self.memory_bytes).next_multiple_of(PAGE);
            range.start.min(end) / PAGE * PAGE..end
        };
        let changed: Vec<Range<u64>> = self.changed.iter().map(to_pages).collect();
        let mut room = 0;
        files::read_ranges(&self.pages, &changed, &mut |offset, data| {
            let decide = |(offset, page)| {
                let sum = checksums::of_page(page);
                Ok(match sums.set(offset, sum)? {
                    false => Update::Keep,
                    true if sum == 0 => Update::Punch,
                    true => Update::Write,
                })
            };
            let updates = checksums::pages(offset, data).map(decide).collect::<io::Result<Vec<_>>>()?;
            let mut start = 0;
            for run in updates.chunk_by(|a, b| a == b) {
                let len = run.len() as u64 * PAGE;
                match run[0] {
                    Update::Keep => {}
                    Update::Punch => files::punch_hole(memory, offset + start..offset + start + len)?,
                    Update::Write => {
                        if room < len {
                            space::ensure_room(memory, ROOM_STEP)?;
                            room = ROOM_STEP;
                        }
                        room -= len;
                        memory.write_all_at(&data[start as usize..][..len as usize], offset + start)?;
                    }
                }
                start += len;
            }
            Ok(())
        })
    }
}

#[test]
fn zeroed_and_freed_pages_become_holes_and_the_rest_of_the_base_stays() {
    let folder = tempfile::tempdir().unwrap();
    let base = folder.path().join("base");
    let memory = folder.path().join(MEMORY_FILE);
    fs::write(&base, [7; 5 * 4096]).unwrap();
    let pages = tempfile::tempfile_in(folder.path()).unwrap();
    pages.write_all_at(&[[0; 4096], [8; 4096]].concat(), PAGE).unwrap();
    let changed = files::data_ranges(&pages).unwrap();
    let freed = Vec::from_iter(Some(3 * PAGE..4 * PAGE));
    Capture {
        state: vec![],
        pages,
        changed,
        freed,
        base: ChecksummedFile::open(&base).ok(),
        memory_bytes: 5 * PAGE,
        working_set: vec![],
    }
    .write_into(folder.path())
    .unwrap();
    assert_eq!(fs::read(&memory).unwrap(), [7, 0, 8, 0, 7].map(|byte| [byte; 4096]).concat());
    let written = ChecksummedFile::open(&memory).unwrap();
    assert_eq!(files::total_len(&files::data_ranges(&written.file).unwrap()), 3 * PAGE);
    assert!(written.verify().unwrap());
}
