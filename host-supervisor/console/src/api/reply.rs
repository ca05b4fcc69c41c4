//! What every handler takes and gives.

use airlock_common::text;
use axum::extract::Path;
use axum::{Extension, Json};
use serde_json::Value;

use crate::failure::Outcome;
use crate::visitor::Visitor;

pub type Caller = Extension<Visitor>;
pub type Id = Path<String>;
pub type Reply = Outcome<Json<Value>>;

pub fn reply(value: impl Into<Value>) -> Reply {
    Ok(Json(value.into()))
}

pub fn rows(rows: impl IntoIterator<Item = Value>) -> Reply {
    reply(Value::from_iter(rows))
}

/// Spells out the characters that would hide or reorder text. The page takes care of markup.
pub fn shown(given: &str) -> String {
    text::line(given.as_bytes())
}

/// Does as [`shown`] does, but keeps the lines and tabs.
pub fn shown_as_lines(bytes: &[u8]) -> String {
    let line = |line: &[u8]| {
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        line.split(|&byte| byte == b'\t').map(text::escape).collect::<Vec<_>>().join("\t")
    };
    bytes.split(|&byte| byte == b'\n').map(line).collect::<Vec<_>>().join("\n")
}

#[test]
fn lines_and_tabs_stay_and_escape_codes_do_not() {
    assert_eq!(shown_as_lines(b"a\tb\r\n\x1b[2Jc\rd\xff\n"), "a\tb\n\\u{1b}[2Jc\\rd\\xff\n");
}
