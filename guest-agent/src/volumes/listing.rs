//! Holds the page of an open folder that the kernel is reading, since it asks for only a few entries at a time.

use std::time::{Duration, Instant};

use airlock_protocol::volume::Entry;
use airlock_protocol::volume::request::Kind;
use fuser::Errno;

use super::client::Client;

/// The kernel trusts names and attributes for this long. An open always asks the host.
pub const CACHE_TIME: Duration = Duration::from_secs(1);

pub struct Listing {
    /// The entries follow this cookie. It is unset once they have been read, so that a rewind lists again.
    start: Option<u64>,
    entries: Vec<Entry>,
    is_last: bool,
    fetched: Instant,
    changes: u64,
}

impl Listing {
    pub fn fetch(client: &mut Client, folder: u64, cookie: u64) -> Result<Self, Errno> {
        let page = client.call(folder, Kind::List(cookie))?;
        let changes = client.changes;
        Ok(Self {
            start: Some(cookie),
            entries: page.entries,
            is_last: page.is_last,
            fetched: Instant::now(),
            changes,
        })
    }

    /// Returns the next entries after `cookie`, or none at the folder's end.
    pub fn after(&mut self, client: &mut Client, folder: u64, cookie: u64) -> Result<&[Entry], Errno> {
        let following = || Some(self.entries.iter().position(|entry| entry.cookie == cookie)? + 1);
        let next = if self.start.take() == Some(cookie) { Some(0) } else { following() };
        let is_current = self.changes == client.changes && self.fetched.elapsed() < CACHE_TIME;
        match next {
            Some(next) if next == self.entries.len() && self.is_last => Ok(&[]),
            Some(next) if next < self.entries.len() && is_current => Ok(&self.entries[next..]),
            _ => {
                *self = Self { start: None, ..Self::fetch(client, folder, cookie)? };
                Ok(&self.entries)
            }
        }
    }
}
