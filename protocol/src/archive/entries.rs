//! Reads untrusted tar streams in bounded memory.

use std::cell::Cell;
use std::io::{self, Read};
use std::path::Path;

use tar::{Archive, Entry};

use crate::Describe;
use crate::guest::{Failure, failure};

pub(super) const MAX_HEADER_SIZE: u64 = 1 << 20;

/// Visits the entries of an untrusted tar stream. The tar crate reads long names and sparse maps into
/// memory whatever their size, so the bytes between two entries are limited to `max_header_size`.
pub fn each_entry<R: Read>(
    input: R,
    max_header_size: u64,
    mut visit: impl FnMut(&mut Entry<'_, Metered<'_, R>>) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let remaining = Cell::new(max_header_size);
    let context = "reading the tar stream";
    let mut archive = Archive::new(Metered { input, remaining: &remaining });
    for entry in archive.entries().describe(context)? {
        let mut entry = entry.describe(context)?;
        remaining.set(u64::MAX);
        visit(&mut entry)?;
        // The rest is read rather than skipped, since a PAX record can contradict the header's size.
        io::copy(&mut entry, &mut io::sink()).describe(context)?;
        remaining.set(max_header_size);
    }
    Ok(())
}

/// Says whether `keep` wants an entry. A hard link has no data, so it can't be kept without its first name.
pub(super) fn is_kept(
    entry: &Entry<'_, impl Read>,
    name: &Path,
    keep: impl Fn(&Path, bool) -> bool,
) -> Result<bool, Failure> {
    let kind = entry.header().entry_type();
    let is_wanted = keep(name, kind.is_dir());
    match entry.link_name().ok().flatten() {
        Some(first) if is_wanted && kind.is_hard_link() && !keep(&first, false) => {
            let message =
                format!("{} is a hard link to {}; exclude both, or neither", name.display(), first.display());
            Err(Failure::new(failure::Kind::Invalid, message))
        }
        _ => Ok(is_wanted),
    }
}

pub struct Metered<'a, R> {
    input: R,
    remaining: &'a Cell<u64>,
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.input.read(buffer)?;
        let too_large = || io::Error::new(io::ErrorKind::InvalidData, "a header is far too large");
        self.remaining.set(self.remaining.get().checked_sub(len as u64).ok_or_else(too_large)?);
        Ok(len)
    }
}
