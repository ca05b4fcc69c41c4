//! The core that every front end adapts. Its items are internal to Airlock.
//!
//! The modules are layers, and each imports only from those on earlier rows:
//!
//! | Modules | Job |
//! |---|---|
//! | [`account`] | What each owner uses, and may use |
//! | [`mounts`], [`records`], [`store`], [`remote`], [`layout`], [`image`], [`integrity`] | What is stored, and where |
//! | [`history`], [`lineage`] | What sandboxes have done, and where they came from |
//! | [`guest`], `volume_link`, `live_vm`, `reaper`, [`launcher`] | One VM and its agent |
//! | `disk_guard`, [`monitor`], [`keys`], [`secrets`], [`volumes`] | Limits, events, credentials and shared data |
//! | [`snapshot`], [`template`], `pool` | What sandboxes start from |
//! | [`sandbox`] | One task for each sandbox |
//! | [`supervisor`] | All of this host's sandboxes, as the operator sees them |
//! | [`cluster`], [`tenant`] | One owner's things, on whichever node they are |
//! | [`principal`] | One interface for the operator and for an owner |

pub mod account;
pub mod cluster;
mod disk_guard;
#[cfg(test)]
mod fixtures;
#[cfg(test)]
mod format_tests;
pub mod guest;
pub mod history;
pub mod image;
pub mod integrity;
pub mod keys;
pub mod launcher;
pub mod layout;
pub mod lineage;
mod live_vm;
pub mod monitor;
pub mod mounts;
mod pool;
pub mod principal;
mod reaper;
pub mod records;
pub mod remote;
pub mod sandbox;
pub mod secrets;
pub mod snapshot;
pub mod store;
pub mod supervisor;
pub mod template;
pub mod tenant;
mod volume_link;
pub mod volumes;
