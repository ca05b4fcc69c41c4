//! What this API keeps in a sandbox's record, beyond what the core knows.

use airlock_core::records::SandboxRecord;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Notes {
    /// Its ports need no token.
    pub is_public: bool,
    /// The Host that its ports are sent.
    pub masked_host: Option<String>,
    pub allows_internet: Option<bool>,
    /// Its rules as they were given, without the values of headers.
    pub network: Map<String, Value>,
}

impl Notes {
    pub fn of(record: &SandboxRecord) -> Self {
        Self::parse(&record.notes)
    }

    /// Each request to a port asks this and the next, so they leave the rules unread.
    pub fn has_public_ports(record: &SandboxRecord) -> bool {
        record.notes["is_public"] == true
    }

    pub fn masked_host_of(record: &SandboxRecord) -> Option<&str> {
        record.notes["masked_host"].as_str()
    }

    pub fn parse(notes: &Value) -> Self {
        Self::deserialize(notes).unwrap_or_default()
    }

    pub fn to_value(&self) -> Value {
        serde_json::to_value(self).unwrap_or_default()
    }
}
