//! A secret as it is stored. A field added later needs a default, so that older records still open.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SecretRecord {
    pub id: String,
    pub owner: String,
    pub name: String,
    pub created_ms: u64,
    pub updated_ms: u64,
    pub version: u64,
    pub labels: BTreeMap<String, String>,
    pub hosts: Vec<String>,
    pub header: String,
    pub basic_user: Option<String>,
    /// The value goes in the query parameter of this name, and not in the header.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub query: Option<String>,
    /// This names a preset, whose places are used and not the header.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub service: Option<String>,
    /// This names the kind of source that is sealed.
    pub source: String,
    /// This holds the value or its source, encrypted.
    pub sealed: String,
}
