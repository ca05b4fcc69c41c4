//! Looks for bytes in a home's files, guests' disks and saved memory among them.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use memchr::memmem;
use rustix::fs::{SeekFrom, seek};

const CHUNK_BYTES: u64 = 4 << 20;

/// Returns, for each needle, the files under `folder` that contain it.
pub fn files_containing<const N: usize>(folder: &Path, needles: [&str; N]) -> [Vec<PathBuf>; N] {
    let mut found = [const { Vec::new() }; N];
    for path in files_under(folder) {
        let held = contains(&File::open(&path).unwrap(), needles);
        found.iter_mut().zip(held).filter(|(_, held)| *held).for_each(|(files, _)| files.push(path.clone()));
    }
    found
}

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).unwrap().map(Result::unwrap);
    let files = entries.flat_map(|entry| match entry.file_type().unwrap() {
        kind if kind.is_dir() => files_under(&entry.path()),
        kind if kind.is_file() => vec![entry.path()],
        _ => Vec::new(),
    });
    files.collect()
}

/// Holes are skipped, and pieces overlap by the longest needle.
fn contains<const N: usize>(file: &File, needles: [&str; N]) -> [bool; N] {
    let overlap = needles.iter().map(|needle| needle.len()).max().unwrap_or(0);
    let mut held = [false; N];
    let mut buffer = vec![0; CHUNK_BYTES as usize + overlap];
    let mut offset = 0;
    while let Ok(start) = seek(file, SeekFrom::Data(offset)) {
        let length = file.read_at(&mut buffer, start).unwrap();
        for (held, needle) in held.iter_mut().zip(needles) {
            *held |= memmem::find(&buffer[..length], needle.as_bytes()).is_some();
        }
        offset = start + CHUNK_BYTES;
    }
    held
}
