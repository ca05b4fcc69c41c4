//! The caller's say in how much a build writes, and in which of the cache's files must stay.

use std::fs::File;
use std::io;
use std::sync::Arc;

use crate::limits;

pub trait Budget: Send + Sync {
    /// Asks for room before a write. If there is none, the build fails as it would on a full disk.
    fn allows(&self, bytes: u64) -> bool;

    /// The build is about to read or write the cache's file of this name, and may need it until it ends.
    fn uses(&self, name: &str);
}

/// Refuses a write that the disk or the budget has no room for.
pub(crate) fn admit(budget: Option<&Arc<dyn Budget>>, beside: &File, bytes: usize) -> io::Result<()> {
    limits::ensure_space(beside, bytes)?;
    match budget {
        Some(budget) if !budget.allows(bytes as u64) => Err(io::ErrorKind::QuotaExceeded.into()),
        _ => Ok(()),
    }
}
