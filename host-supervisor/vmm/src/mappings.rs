//! Finds a guest's memory in its VMM's address space.

use std::fs::File;
use std::io;
use std::ops::Range;

/// This bit of an entry in `/proc/PID/pagemap` says that the page is mapped.
pub const PRESENT: u64 = 1 << 63;

#[derive(Debug, PartialEq)]
pub struct Mapping {
    pub address: u64,
    /// This part of the file is mapped there.
    pub offsets: Range<u64>,
}

/// Lists where `/proc/PID/maps` shows the file with that inode.
pub fn of_file(listing: &str, inode: u64) -> impl Iterator<Item = Mapping> {
    listing.lines().filter_map(move |line| {
        let fields: Vec<&str> = line.split_whitespace().collect();
        let (start, end) = fields.first()?.split_once('-')?;
        let hex = |number| u64::from_str_radix(number, 16).ok();
        let address = hex(start)?;
        let offset = hex(fields.get(2)?)?;
        let offsets = offset..offset.checked_add(hex(end)? - address)?;
        (fields.get(4)?.parse() == Ok(inode)).then_some(Mapping { address, offsets })
    })
}

/// Opens a process's files in /proc. Root in a container may not read another user's, but may become that user.
pub fn open_as<const N: usize>(
    uid: Option<u32>,
    pid: u32,
    names: [&'static str; N],
) -> io::Result<[File; N]> {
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

#[test]
fn a_file_may_be_mapped_in_pieces() {
    let listing = "1000-3000 rw-p 00000000 fe:00 7 /memory\n3000-4000 rw-p 00000000 00:00 0\n\
                   4000-5000 rw-p 00003000 fe:00 7 /memory (deleted)";
    assert_eq!(
        Vec::from_iter(of_file(listing, 7)),
        [
            Mapping { address: 0x1000, offsets: 0..0x2000 },
            Mapping { address: 0x4000, offsets: 0x3000..0x4000 }
        ]
    );
}
