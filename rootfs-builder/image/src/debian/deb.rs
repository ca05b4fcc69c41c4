//! Reads a `.deb`, which is an `ar` archive of a version, a tar of scripts, and a tar of files.

use std::io::{self, Read};

use crate::Error;
use crate::archive::compression::unpack_any;
use crate::error::malformed;

const MAX_UNPACKED_BYTES: u64 = 2 << 30;

/// Returns the members, unpacked, with names that lack a compression's suffix.
fn members(deb: &[u8]) -> io::Result<Vec<(String, Vec<u8>)>> {
    let mut archive = ar::Archive::new(deb);
    let mut members = Vec::new();
    while let Some(member) = archive.next_entry() {
        let member = member?;
        let mut name = String::from_utf8_lossy(member.header().identifier()).into_owned();
        name.truncate(name.find(".tar").map_or(name.len(), |at| at + ".tar".len()));
        let mut contents = Vec::new();
        unpack_any(member)?.take(MAX_UNPACKED_BYTES).read_to_end(&mut contents)?;
        members.push((name, contents));
    }
    Ok(members)
}

/// Returns the tar of the package's files.
pub(crate) fn data_tar(deb: &[u8]) -> Result<impl Read + use<>, Error> {
    let data = members(deb).map_err(malformed)?.into_iter().find(|(name, _)| name == "data.tar");
    data.map(|(_, tar)| io::Cursor::new(tar)).ok_or_else(|| Error::Archive("a package has no files".into()))
}

/// Returns the same package without compression, which an emulated guest is slow to undo.
pub(super) fn uncompressed(deb: &[u8]) -> Result<Vec<u8>, Error> {
    let repack = || {
        let mut out = ar::Builder::new(Vec::new());
        for (name, contents) in members(deb)? {
            out.append(&ar::Header::new(name.into(), contents.len() as u64), &contents[..])?;
        }
        out.into_inner()
    };
    repack().map_err(malformed)
}
