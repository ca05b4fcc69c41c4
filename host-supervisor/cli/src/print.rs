//! Lines, tables and JSON. None of these panics when its reader has gone.

use std::fmt::Display;
use std::io::Write;
use std::time::{Duration, SystemTime};

use airlock_common::units;
use serde_json::Value;

use crate::flags::Format;

pub fn note(text: impl Display) {
    let _ = writeln!(std::io::stderr(), "airlock: {text}");
}

pub fn line(text: impl Display) {
    try_line(text);
}

/// Prints a line, and says whether stdout still has a reader.
pub fn try_line(text: impl Display) -> bool {
    writeln!(std::io::stdout(), "{text}").is_ok()
}

pub fn json(value: impl Into<Value>) {
    line(format_args!("{:#}", value.into()));
}

pub fn table<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) {
    columns(std::iter::once(headings.map(String::from)).chain(rows).collect());
}

pub fn columns<const N: usize>(rows: Vec<[String; N]>) {
    let widths: [usize; N] =
        std::array::from_fn(|at| rows.iter().map(|row| row[at].chars().count()).max().unwrap_or(0));
    for row in &rows {
        line(
            row.iter()
                .zip(widths)
                .map(|(cell, width)| format!("{cell:width$}  "))
                .collect::<String>()
                .trim_end(),
        );
    }
}

pub fn non_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

pub fn timestamp(unix_ms: u64) -> String {
    const YEAR_9999: u64 = 253_370_764_800_000;
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_millis(unix_ms.min(YEAR_9999)))
        .to_string()
}

pub fn age(unix_ms: u64) -> String {
    match units::now_ms().saturating_sub(unix_ms) / 1000 {
        seconds @ ..120 => format!("{seconds}s ago"),
        seconds @ ..7200 => format!("{}m ago", seconds / 60),
        seconds @ ..172_800 => format!("{}h ago", seconds / 3600),
        seconds => format!("{}d ago", seconds / 86_400),
    }
}

/// Prints one object as JSON, or else as a line for each field that has a value.
pub fn details(object: Value, format: Format) {
    if format.json {
        return json(object);
    }
    let rows = object.as_object().into_iter().flatten().filter_map(|(key, value)| {
        Some(match (value, key.strip_suffix("_bytes").zip(value.as_u64())) {
            (_, Some((key, bytes))) => [key.into(), units::size(bytes)],
            (Value::Null, _) => return None,
            (Value::Object(map), _) if map.is_empty() => return None,
            (Value::Array(list), _) if list.is_empty() => return None,
            (Value::String(text), _) => [key.clone(), text.clone()],
            _ => [key.clone(), airlock_common::text::escape(value.to_string().as_bytes())],
        })
    });
    columns(rows.collect());
}
