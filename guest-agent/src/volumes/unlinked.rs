//! Keeps a file that is unlinked while open, as a copy on the guest's own disk. Each fork then has its own.

use std::fs::File;
use std::io::{Read as _, Seek, SeekFrom, Write as _};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use airlock_protocol::volume::request::Kind;
use airlock_protocol::volume::{Attributes, Empty, MAX_READ, Read, Reply, Write};
use fuser::Errno;

/// The unlink waits for the copy. A larger file goes stale instead.
const MAX_BYTES: u64 = 256 << 20;

pub struct Unlinked {
    file: File,
    attributes: Attributes,
    /// The file has another name that the guest doesn't know, which no write to the copy would reach.
    is_linked: bool,
}

impl Unlinked {
    /// `ask` sends a request about the file to the host.
    pub fn copy(scratch: &Path, mut ask: impl FnMut(Kind) -> Result<Reply, Errno>) -> Result<Self, Errno> {
        let attributes = ask(Kind::Stat(Empty {}))?
            .attributes
            .filter(|file| file.size <= MAX_BYTES)
            .ok_or(Errno::EFBIG)?;
        let mut file = File::options().read(true).write(true).custom_flags(libc::O_TMPFILE).open(scratch)?;
        for offset in (0..attributes.size).step_by(MAX_READ) {
            file.write_all(&ask(Kind::Read(Read { offset, length: MAX_READ as u32 }))?.data)?;
        }
        Ok(Self { file, is_linked: attributes.links > 1, attributes: Attributes { links: 0, ..attributes } })
    }

    /// Answers as the host would.
    pub fn answer(&mut self, kind: Kind) -> Result<Reply, Errno> {
        let Self { file, attributes, is_linked } = self;
        let mut data = Vec::new();
        match kind {
            _ if *is_linked && kind.is_change() => return Err(Errno::ESTALE),
            Kind::Stat(_) | Kind::Sync(_) => {}
            Kind::Read(Read { offset, length }) => {
                file.seek(SeekFrom::Start(offset))?;
                file.take(length.into()).read_to_end(&mut data)?;
            }
            Kind::Write(Write { offset, data }) => {
                file.write_all_at(&data, offset.unwrap_or(attributes.size))?
            }
            Kind::Change(change) => {
                change.size.map(|size| file.set_len(size)).transpose()?;
                attributes.mode = change.mode.unwrap_or(attributes.mode);
                attributes.uid = change.uid.unwrap_or(attributes.uid);
                attributes.gid = change.gid.unwrap_or(attributes.gid);
            }
            _ => return Err(Errno::ENOENT),
        }
        attributes.size = file.metadata()?.len();
        Ok(Reply { data: data.into(), attributes: Some(*attributes), ..Reply::default() })
    }
}
