//! The `[volumes]` table.

use serde::Deserialize;

use super::Bytes;
use crate::units::GIB;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Volumes {
    /// A new volume gets this size, unless the operator gives it another.
    pub size: Bytes,
}

impl Default for Volumes {
    fn default() -> Self {
        Self { size: Bytes(10 * GIB) }
    }
}
