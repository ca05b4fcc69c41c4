//! Remembers a guest's latest changes, so that one whose reply was lost is not made again.
//!
//! The file has a slot for each request that can be waiting. A change is noted there just before it is made, and its
//! reply just after. A crash of the host ends the guest too, so the file needs no sync.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use airlock_protocol::volume::{MAX_PENDING, Reply};
use prost::Message;

const SLOT_BYTES: usize = 256;

#[derive(Message)]
struct Slot {
    #[prost(uint64, tag = "1")]
    number: u64,
    #[prost(uint64, optional, tag = "2")]
    note: Option<u64>,
    #[prost(message, optional, tag = "3")]
    reply: Option<Reply>,
}

/// It has no file on a full disk, where a guest must still be able to remove things.
pub struct Journal(Option<File>);

/// One try at a change. The default is recorded nowhere.
#[derive(Clone, Copy, Default)]
pub struct Attempt<'a> {
    file: Option<&'a File>,
    number: u64,
    /// An earlier try began with this note, and may or may not have made the change.
    pub earlier_note: Option<u64>,
}

impl Journal {
    /// Waits for the guest's earlier session, which may still be stuck in a change that the guest now repeats.
    pub fn open(path: &Path) -> Self {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path);
        Self(file.and_then(|file| file.lock().map(|()| file)).ok())
    }

    /// Returns the reply that this request has had, or else gets it from `change`.
    pub fn once(&self, number: u64, change: impl FnOnce(Attempt) -> Reply) -> Reply {
        let mut attempt = Attempt { file: self.0.as_ref(), number, earlier_note: None };
        match attempt.load() {
            Some(Slot { reply: Some(reply), .. }) => return reply,
            slot => attempt.earlier_note = slot.and_then(|slot| slot.note),
        }
        let reply = change(attempt);
        airlock_common::crash::point("volume.changed");
        attempt.store(None, Some(reply.clone()));
        airlock_common::crash::point("volume.recorded");
        reply
    }
}

impl Attempt<'_> {
    /// The note must let a later try tell whether the change was made.
    pub fn begin(&self, note: u64) {
        self.store(Some(note), None);
        airlock_common::crash::point("volume.begun");
    }

    fn offset(&self) -> u64 {
        self.number % MAX_PENDING as u64 * SLOT_BYTES as u64
    }

    fn load(&self) -> Option<Slot> {
        let mut bytes = [0; SLOT_BYTES];
        self.file?.read_at(&mut bytes, self.offset()).ok()?;
        Slot::decode_length_delimited(&bytes[..]).ok().filter(|slot| slot.number == self.number)
    }

    fn store(&self, note: Option<u64>, reply: Option<Reply>) {
        let slot = Slot { number: self.number, note, reply }.encode_length_delimited_to_vec();
        let _ = self.file.map(|file| file.write_all_at(&slot, self.offset()));
    }
}
