//! Turns the state captured from a stopped VM into a snapshot's files. The VM can run again meanwhile.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use airlock_common::files;

pub const MEMORY_FILE: &str = "memory";
pub const STATE_FILE: &str = "state";
const MAX_STATE_BYTES: u64 = 1 << 20;

pub struct Capture {
    pub(crate) state: Vec<u8>,
    /// This file holds the guest's memory in the ranges of `changed`.
    pub(crate) pages: File,
    pub(crate) changed: Vec<Range<u64>>,
    /// This memory file holds all the other pages. Without one, they are zero.
    pub(crate) base: Option<File>,
    pub(crate) memory_bytes: u64,
}

/// Reads a VMM's saved state, which is small unless the VMM is compromised.
pub(crate) fn read_state(file: impl Read) -> io::Result<Vec<u8>> {
    let mut state = Vec::new();
    file.take(MAX_STATE_BYTES).read_to_end(&mut state)?;
    if state.len() as u64 == MAX_STATE_BYTES { Err(io::Error::other("it is too large")) } else { Ok(state) }
}

impl Capture {
    /// Writes new files that no VMM has ever had open, so they are safe to share.
    pub fn write_into(self, folder: &Path) -> io::Result<()> {
        fs::write(folder.join(STATE_FILE), &self.state)?;
        let path = folder.join(MEMORY_FILE);
        let clamp = |range: Range<u64>| range.start.min(self.memory_bytes)..range.end.min(self.memory_bytes);
        let changed: Vec<Range<u64>> = self.changed.into_iter().map(clamp).collect();
        // A booted VM's base is one hole. Going without it lets pages of zeros stay holes.
        if let Some(base) =
            self.base.filter(|base| !files::data_ranges(base).is_ok_and(|data| data.is_empty()))
        {
            let memory = files::clone_open(&base, &path)?;
            files::ensure_room(&memory, files::total_len(&changed))?;
            // A changed page of zeros must still replace the base's.
            return changed.into_iter().try_for_each(|range| files::copy_range(&self.pages, &memory, range));
        }
        let memory = File::create_new(path)?;
        memory.set_len(self.memory_bytes)?;
        let mut buffer = vec![0; 1 << 20];
        for range in changed {
            for offset in range.clone().step_by(buffer.len()) {
                let len = buffer.len().min((range.end - offset) as usize);
                self.pages.read_exact_at(&mut buffer[..len], offset)?;
                files::ensure_room(&memory, len as u64)?;
                files::write_sparsely(&memory, &buffer[..len], offset)?;
            }
        }
        Ok(())
    }
}

#[test]
fn changed_zeros_replace_the_base_and_holes_do_not() {
    let folder = tempfile::tempdir().unwrap();
    let base = folder.path().join("base");
    fs::write(&base, [7; 3 * 4096]).unwrap();
    let pages = tempfile::tempfile_in(folder.path()).unwrap();
    pages.write_all_at(&[0; 4096], 4096).unwrap();
    let changed = files::data_ranges(&pages).unwrap();
    Capture { state: vec![], pages, changed, base: File::open(base).ok(), memory_bytes: 3 * 4096 }
        .write_into(folder.path())
        .unwrap();
    assert_eq!(
        fs::read(folder.path().join(MEMORY_FILE)).unwrap(),
        [[7; 4096], [0; 4096], [7; 4096]].concat()
    );
}
