//! Records for unit tests, as the first release stored them.

use serde::de::DeserializeOwned;
use serde_json::Value;

/// Returns each record with its kind.
pub fn rows() -> impl Iterator<Item = (String, Value)> {
    include_str!("../fixtures/format-1.jsonl").lines().map(|line| serde_json::from_str(line).unwrap())
}

/// Returns the first record of a kind.
pub fn record<R: DeserializeOwned>(wanted: &str) -> R {
    serde_json::from_value(rows().find(|(kind, _)| kind == wanted).unwrap().1).unwrap()
}
