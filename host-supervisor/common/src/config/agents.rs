//! The `agents` table of `config.toml`. The built-in agents have the same form.

use std::collections::BTreeMap;

use serde::Deserialize;

use super::amounts::Bytes;

/// docs/agents.md describes the fields.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(default, deny_unknown_fields)]
pub struct Agent {
    pub template: Option<String>,
    pub npm: Option<String>,
    pub install: Option<String>,
    pub install_allow: Option<Vec<String>>,
    pub setup: Option<String>,
    pub command: Option<Vec<String>>,
    pub batch: Option<Vec<String>>,
    pub resume: Option<Vec<String>>,
    pub env: BTreeMap<String, String>,
    pub keys: Option<Vec<Key>>,
    pub allow: Option<Vec<String>>,
    pub checkpoint_on: Option<Vec<String>>,
    pub cpus: Option<u32>,
    pub memory: Option<Bytes>,
    pub disk: Option<Bytes>,
}

/// One way for an agent to log in.
#[derive(Clone, Debug, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Key {
    /// The agent reads its key from this variable.
    pub variable: String,
    /// This is a preset of `secret set --for`.
    pub service: Option<String>,
}

impl Agent {
    /// Takes each field, and each variable, that this lacks from `other`.
    pub fn or(self, other: Self) -> Self {
        Self {
            template: self.template.or(other.template),
            npm: self.npm.or(other.npm),
            install: self.install.or(other.install),
            install_allow: self.install_allow.or(other.install_allow),
            setup: self.setup.or(other.setup),
            command: self.command.or(other.command),
            batch: self.batch.or(other.batch),
            resume: self.resume.or(other.resume),
            env: other.env.into_iter().chain(self.env).collect(),
            keys: self.keys.or(other.keys),
            allow: self.allow.or(other.allow),
            checkpoint_on: self.checkpoint_on.or(other.checkpoint_on),
            cpus: self.cpus.or(other.cpus),
            memory: self.memory.or(other.memory),
            disk: self.disk.or(other.disk),
        }
    }
}
