//! Reads the headers of a tar stream.

use std::io::{self, Read};

use tar::Header;

pub(super) const BLOCK: u64 = 512;

/// Headers are read raw: the tar crate splits PAX records at newlines, which names and xattrs may
/// hold, and without those records it can't know where a large file ends.
pub(super) fn next_header(tar: &mut impl Read) -> io::Result<Option<Header>> {
    let mut archive = tar::Archive::new(tar);
    archive.entries()?.raw(true).next().map(|entry| Ok(entry?.header().clone())).transpose()
}
