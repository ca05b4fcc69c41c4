//! A sandbox's egress rules, as they are stored.

use serde::{Deserialize, Serialize};

use crate::secrets::{self, SecretRecord};

/// These say what a sandbox may reach, in its owner's own words.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    pub allow: Vec<String>,
    pub deny: Vec<String>,
    pub secrets: Vec<String>,
    /// These set headers. Unlike secrets, they allow nothing by themselves.
    #[serde(default)]
    pub headers: Vec<SecretRecord>,
    /// A request that matches one of these waits for the request hook. They allow nothing by themselves.
    // Newer fields are left out when empty, since a template's snapshot is found by a hash of its rules.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub checkpoint_on: Vec<String>,
}

/// A change to a sandbox's rules.
pub enum RulesUpdate {
    /// Each list that is not empty replaces the sandbox's. With `clear`, so do the empty ones.
    Set { rules: Rules, clear: bool },
}

impl Rules {
    pub(crate) fn count(&self) -> usize {
        self.allow.len()
            + self.deny.len()
            + self.secrets.len()
            + self.headers.len()
            + self.checkpoint_on.len()
    }

    /// Returns `NAME=PLACEHOLDER` for each secret.
    pub fn placeholders(&self) -> impl Iterator<Item = String> {
        self.secrets.iter().map(|name| format!("{name}={}", secrets::placeholder(name)))
    }
}
