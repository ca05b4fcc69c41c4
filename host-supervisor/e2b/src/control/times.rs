//! Times as SDKs give and read them.

use std::time::{Duration, UNIX_EPOCH};

pub const DEFAULT_TIMEOUT_S: u32 = 300;

pub fn millis(seconds: u32) -> u64 {
    u64::from(seconds) * 1000
}

pub fn timestamp(unix_ms: u64) -> String {
    const YEAR_9999: u64 = 253_370_764_800_000;
    humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(unix_ms.min(YEAR_9999))).to_string()
}
