//! Snapshots: a disk, and usually the memory and devices of the same instant.
//!
//! Each is whole, and needs only its image. So any other can be deleted, and a restore costs the same
//! however long the lineage.

pub mod archive;
mod catalog;
pub(crate) mod diff;

pub use self::catalog::{Snapshot, Snapshots};
