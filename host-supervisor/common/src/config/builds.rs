//! The `[builds]` table: the limits on each owner's template builds.

use serde::Deserialize;

use super::Bytes;
use crate::units::GIB;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Builds {
    /// An owner's further builds through the E2B API wait for their turn.
    pub running: std::num::NonZeroUsize,
    /// What all of an owner's `RUN --mount=type=cache` folders may hold.
    pub cache_mounts: Bytes,
}

impl Default for Builds {
    fn default() -> Self {
        Self { running: const { std::num::NonZeroUsize::new(8).unwrap() }, cache_mounts: Bytes(10 * GIB) }
    }
}
