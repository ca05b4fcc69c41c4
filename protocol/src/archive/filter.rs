//! Copies some of a tar stream's entries to another.

use std::ffi::OsStr;
use std::io::{Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use tar::{Builder, EntryType};

use super::entries::{MAX_HEADER_SIZE, each_entry, is_kept};
use super::pack::append_link;
use crate::Describe;
use crate::guest::Failure;

/// `keep` gets each entry's name, and whether it is a directory. After an error the output must be discarded.
pub fn filter(input: impl Read, out: impl Write, keep: impl Fn(&Path, bool) -> bool) -> Result<(), Failure> {
    let mut archive = Builder::new(out);
    let copied = each_entry(input, MAX_HEADER_SIZE, |entry| {
        let name = PathBuf::from(OsStr::from_bytes(&entry.path_bytes()));
        let name = Path::new(".").join(name.strip_prefix("/").unwrap_or(&name));
        let mut header = entry.header().clone();
        let kind = header.entry_type();
        if kind.is_pax_global_extensions() || !is_kept(entry, &name, &keep)? {
            return Ok(());
        }
        let target = entry.link_name_bytes().map(|target| PathBuf::from(OsStr::from_bytes(&target)));
        if kind.is_gnu_sparse() {
            header.set_entry_type(EntryType::Regular);
        }
        header.set_size(entry.size());
        match target {
            Some(target) => append_link(&mut archive, &mut header, &name, &target),
            None => archive.append_data(&mut header, &name, entry),
        }
        .describe(name.display())
    });
    if copied.is_err() {
        // Dropping the builder would pad a half-written file with the archive's closing zeros.
        std::mem::forget(archive);
        return copied;
    }
    archive.into_inner().and_then(|mut out| out.flush()).describe("sending the tree")
}
