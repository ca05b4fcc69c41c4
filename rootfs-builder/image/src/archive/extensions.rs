//! PAX and GNU headers, which amend the tar entry that follows them.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::str::FromStr;

use tar::{EntryType, Header};

const MAX_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct Extensions {
    pub path: Option<Vec<u8>>,
    pub target: Option<Vec<u8>>,
    pub size: Option<u64>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mtime: Option<(i64, u32)>,
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
    /// The true name and size of a sparse file, whose contents start with a map.
    pub sparse_name: Option<Vec<u8>>,
    pub sparse_size: Option<u64>,
}

impl Extensions {
    /// Reads the entry if it is an extension, and says whether it was.
    pub(super) fn absorb(&mut self, header: &Header, body: &mut impl Read) -> io::Result<bool> {
        let mut read = || {
            if header.entry_size()? > MAX_BYTES {
                return Err(io::Error::other("an extended header is over 1 MiB"));
            }
            let mut bytes = Vec::new();
            body.read_to_end(&mut bytes).map(|_| bytes)
        };
        let until_nul = |bytes: Vec<u8>| bytes.into_iter().take_while(|&byte| byte != 0).collect();
        match header.entry_type() {
            EntryType::GNULongName => self.path = Some(until_nul(read()?)),
            EntryType::GNULongLink => self.target = Some(until_nul(read()?)),
            EntryType::XHeader => {
                // Only the last counts, so a run of them can't fill memory.
                self.xattrs.clear();
                self.parse_pax(&read()?).ok_or_else(|| {
                    io::Error::other("a PAX header is malformed, or sparse in a format other than 1.0")
                })?;
            }
            EntryType::XGlobalHeader => {}
            _ => return Ok(false),
        }
        Ok(true)
    }

    /// Each record is `<its length> <key>=<value>\n`.
    fn parse_pax(&mut self, mut records: &[u8]) -> Option<()> {
        while !records.is_empty() {
            let (record, rest) = records.split_at_checked(parse(split(records, b' ')?.0)?)?;
            records = rest;
            let (key, value) = split(split(record, b' ')?.1.strip_suffix(b"\n")?, b'=')?;
            match key {
                b"path" => self.path = Some(value.to_vec()),
                b"linkpath" => self.target = Some(value.to_vec()),
                b"size" => self.size = Some(parse(value)?),
                b"uid" => self.uid = Some(parse(value)?),
                b"gid" => self.gid = Some(parse(value)?),
                b"mtime" => self.mtime = Some(timestamp(value)?),
                b"GNU.sparse.name" => self.sparse_name = Some(value.to_vec()),
                b"GNU.sparse.realsize" => self.sparse_size = Some(parse(value)?),
                b"GNU.sparse.major" if value == b"1" => {}
                b"GNU.sparse.minor" if value == b"0" => {}
                // Ignoring these would store the map of holes as the file's contents.
                _ if key.starts_with(b"GNU.sparse.") => return None,
                _ => self
                    .xattrs
                    .extend(key.strip_prefix(b"SCHILY.xattr.").map(|name| (name.into(), value.into()))),
            }
        }
        Some(())
    }
}

fn timestamp(text: &[u8]) -> Option<(i64, u32)> {
    let (whole, fraction) = split(text, b'.').unwrap_or((text, b""));
    let digits: Vec<u8> = fraction.iter().chain(&[b'0'; 9]).take(9).copied().collect();
    let seconds: i64 = parse(whole)?;
    let nanos: u32 = parse(&digits)?;
    if text.starts_with(b"-") && nanos > 0 {
        return Some((seconds.checked_sub(1)?, 1_000_000_000 - nanos));
    }
    Some((seconds, nanos))
}

fn split(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = bytes.iter().position(|&byte| byte == separator)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}

pub(super) fn parse<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text).ok()?.parse().ok()
}
