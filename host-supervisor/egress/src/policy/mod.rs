//! Decides what a sandbox may reach. Every decision is a pure function, and the default is to refuse.

mod address;
mod decision;
mod destination;
mod path;
mod pull;
pub mod rule;
#[cfg(test)]
mod tests;

pub use self::address::unwrap_ipv4;
pub use self::decision::{ConnectionApproval, Grant, Limits, Pin, Policy, Refusal, Request, RequestApproval};
pub use self::destination::{Destination, ResolvedAddress, Target};
pub use self::pull::check_pull;
