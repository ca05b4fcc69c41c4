//! Sizes and times in the config, written as on the command line.

use std::time::Duration;

use serde::Deserialize;

use crate::units;

#[derive(Deserialize)]
#[serde(untagged, expecting = "give a number, or text with a unit such as \"2G\" or \"5m\"")]
enum Written {
    Number(u64),
    Text(String),
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(try_from = "Written")]
pub struct Bytes(pub u64);

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(try_from = "Written")]
pub struct Time(pub Duration);

impl TryFrom<Written> for Bytes {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        match written {
            Written::Number(bytes) => Ok(Self(bytes)),
            Written::Text(text) => units::parse_size_or_zero(&text).map(Self),
        }
    }
}

impl TryFrom<Written> for Time {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        const MAX_TIME: Duration = Duration::from_secs(365 * 86_400);
        let text = match written {
            Written::Number(seconds) => seconds.to_string(),
            Written::Text(text) => text,
        };
        units::parse_time(&text).map(|time| Self(time.min(MAX_TIME)))
    }
}
