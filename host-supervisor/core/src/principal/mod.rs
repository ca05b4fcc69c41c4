//! One interface for the operator and for a key's owner, for a front end that serves both.
//!
//! The operator reaches all that this node has. An owner reaches its own things through its
//! [`Tenant`](crate::tenant::Tenant), and is told nothing of the host's addresses and files.

mod actions;
mod listings;
mod scope;

pub use self::actions::SandboxSpec;
pub use self::listings::{BuildSummary, Waiting};
pub use self::scope::Principal;
