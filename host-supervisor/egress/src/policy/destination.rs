//! Describes where the guest wants to connect, and where the host would connect for it.

use std::fmt;
use std::net::IpAddr;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Target {
    Name(String),
    Address(IpAddr),
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(name) => name.fmt(f),
            Self::Address(address) => address.fmt(f),
        }
    }
}

/// The guest asked for this host and port.
#[derive(Clone, Debug, PartialEq)]
pub struct Destination {
    pub target: Target,
    pub port: u16,
}

impl fmt::Display for Destination {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.target, self.port)
    }
}

/// The host would dial this address.
#[derive(Clone, Copy, Debug)]
pub struct ResolvedAddress {
    pub address: IpAddr,
    /// An address of this host counts as private, whatever it looks like.
    pub is_own: bool,
}

impl ResolvedAddress {
    /// Returns whether a connection to it would stay on this host.
    pub fn is_local(&self) -> bool {
        self.is_own || self.address.is_loopback() || self.address.is_unspecified()
    }
}
