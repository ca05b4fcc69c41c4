//! Reads Dockerfiles and ignore files as text.

use std::io::{ErrorKind, Read};
use std::path::Path;

use crate::Error;
use crate::error::At;
use crate::region::open_regular;

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Reads a small text file, whatever its byte order mark and line endings.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>, Error> {
    let mut bytes = Vec::new();
    match open_regular(path).and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read if bytes.len() as u64 <= MAX_FILE_BYTES => read.at(path).map(|_| Some(decode(&bytes))),
        _ => Err(Error::Recipe(format!("{} is over the limit of 1 MiB", path.display()))),
    }
}

pub(crate) fn decode(bytes: &[u8]) -> String {
    let wide = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] => wide(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into(),
    };
    let text = text.trim_start_matches('\u{feff}');
    if text.contains('\n') {
        text.replace("\r\r\n", "\n").replace("\r\n", "\n")
    } else {
        text.replace('\r', "\n")
    }
}
