//! What the history holds.

use airlock_common::ids::Named;

/// The sandbox that entries are about, which may be gone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Subject {
    pub id: String,
    pub name: String,
    pub owner: String,
}

impl Named for Subject {
    fn id(&self) -> &str {
        &self.id
    }

    fn name(&self) -> &str {
        &self.name
    }
}

/// Says who decides how many entries there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Class {
    /// The sandbox's owner asked for what these record.
    Requested = 0,
    /// The host saw these, but the guest caused them.
    Observed = 1,
    /// The guest reported these.
    Reported = 2,
    /// The gateway refused these, so any guest can cause any number of them.
    Refused = 3,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Entry {
    pub unix_ms: u64,
    pub sandbox: Subject,
    pub kind: String,
    /// This is one line, and safe to print.
    pub detail: String,
    /// The guest reported this, and may have lied.
    pub from_guest: bool,
}
