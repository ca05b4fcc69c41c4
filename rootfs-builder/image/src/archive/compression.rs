//! Detects compression by a stream's first bytes, since media types and file names are often wrong.

use std::io::{self, BufReader, Read};

use super::header::{BLOCK, next_header};

const BUFFER_BYTES: usize = 128 << 10;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Compression {
    None,
    Gzip,
    Zstd,
    Bzip2,
    Xz,
}

/// The stream's first block, or all of it if it is shorter.
pub(crate) fn head(stream: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut head = Vec::new();
    stream.take(BLOCK).read_to_end(&mut head).map(|_| head)
}

pub(crate) fn is_tar(head: &[u8]) -> bool {
    matches!(next_header(&mut &*head), Ok(Some(_)))
}

impl Compression {
    pub(crate) fn of(head: &[u8]) -> Self {
        match head {
            _ if is_tar(head) => Self::None,
            [0x1f, 0x8b, ..] => Self::Gzip,
            // The second pattern is a skippable frame.
            [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..] => Self::Zstd,
            [b'B', b'Z', b'h', ..] => Self::Bzip2,
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Self::Xz,
            _ => Self::None,
        }
    }
}

/// Undoes gzip and zstd, which are what images use.
pub(crate) fn unpack<'a>(stream: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    unpack_if(stream, |kind| !matches!(kind, Compression::Bzip2 | Compression::Xz))
}

/// Also undoes bzip2 and xz.
pub(crate) fn unpack_any<'a>(stream: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    unpack_if(stream, |_| true)
}

fn unpack_if<'a>(
    mut stream: impl Read + 'a,
    allowed: fn(Compression) -> bool,
) -> io::Result<Box<dyn Read + 'a>> {
    let head = head(&mut stream)?;
    let kind = Compression::of(&head);
    let stream = BufReader::with_capacity(BUFFER_BYTES, io::Cursor::new(head).chain(stream));
    let unpacked: Box<dyn Read> = match kind {
        _ if !allowed(kind) => return Err(io::Error::other("it is compressed, but not by gzip or zstd")),
        Compression::None => return Ok(Box::new(stream)),
        Compression::Gzip => Box::new(flate2::bufread::MultiGzDecoder::new(stream)),
        Compression::Zstd => Box::new(zstd::Decoder::with_buffer(stream)?),
        Compression::Bzip2 => Box::new(bzip2::bufread::MultiBzDecoder::new(stream)),
        Compression::Xz => Box::new(lzma_rust2::XzReader::new(stream, true)),
    };
    Ok(Box::new(BufReader::with_capacity(BUFFER_BYTES, unpacked)))
}
