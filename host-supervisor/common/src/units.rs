//! Sizes and times as people type and read them.

use std::time::{Duration, SystemTime};

pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

const SIZE_HINT: &str = "give a size such as 512M or 2G";

pub fn parse_size(text: &str) -> Result<u64, String> {
    parse_size_or_zero(text).ok().filter(|&bytes| bytes > 0).ok_or_else(|| SIZE_HINT.into())
}

/// As Docker reads sizes: `512M`, `512mb` and `512MiB` are all binary units.
pub fn parse_size_or_zero(text: &str) -> Result<u64, String> {
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) =
        lower.split_at(lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len()));
    let shift = match unit.trim() {
        "" | "b" => Some(0),
        "k" | "kb" | "kib" => Some(10),
        "m" | "mb" | "mib" | "mi" => Some(20),
        "g" | "gb" | "gib" | "gi" => Some(30),
        "t" | "tb" | "tib" | "ti" => Some(40),
        _ => None,
    };
    let bytes =
        number.parse::<f64>().ok().zip(shift).map(|(number, shift)| (number * (1u64 << shift) as f64) as u64);
    bytes.ok_or_else(|| SIZE_HINT.into())
}

/// `90s`, `5m`, `1h30m`, or a bare number of seconds.
pub fn parse_time(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let time = seconds.or_else(|| humantime::parse_duration(text).ok());
    time.filter(|time| time.as_millis() > 0).ok_or_else(|| "give a time such as 30s, 5m or 2h".into())
}

pub fn size(bytes: u64) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(4);
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * power)) as f64);
    format!("{} {}", number.trim_end_matches(".0"), ["B", "KiB", "MiB", "GiB", "TiB"][power as usize])
}

pub fn millis(time: Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}

pub fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}

pub fn now_ms() -> u64 {
    millis(since_epoch())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_parse_and_print() {
        for text in ["512M", "512m", "512 MiB", "512mb", "0.5G", "536870912"] {
            assert_eq!(parse_size(text), Ok(512 * MIB), "{text}");
        }
        for text in ["", "lots", "-1G", "1X", "1,5G", "0", "1.2.3M"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
        assert_eq!(["0", "0M"].map(parse_size_or_zero), [Ok(0), Ok(0)]);
        assert_eq!([size(0), size(1536), size(8 * GIB)], ["0 B", "1.5 KiB", "8 GiB"]);
    }

    #[test]
    fn times_parse() {
        assert_eq!(parse_time("1.5"), Ok(Duration::from_millis(1500)));
        assert_eq!(parse_time("1h30m"), Ok(Duration::from_secs(5400)));
        for text in ["", "0", "-1", "soon", "inf"] {
            assert!(parse_time(text).is_err(), "{text}");
        }
    }
}
