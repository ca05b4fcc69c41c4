//! Takes the values of build secrets out of a step's output and errors.

use aho_corasick::{AhoCorasick, AhoCorasickKind};
use airlock_common::error::Error;

/// No more than this much of a line is shown, and so no more of a value needs to be looked for.
pub const MAX_LINE_BYTES: usize = 1000;
/// A shorter line of a value that has several, such as a brace, says nothing and would turn up everywhere.
const MIN_PART_BYTES: usize = 4;
const MASK: &[u8] = b"****";

/// Output is shown a line at a time, so each line of a value is looked for by itself.
#[derive(Clone, Default)]
pub struct Scrubber(Option<AhoCorasick>);

impl Scrubber {
    pub fn new<'a>(values: impl IntoIterator<Item = &'a Vec<u8>>) -> Self {
        let mut parts = Vec::<Vec<u8>>::new();
        for value in values.into_iter().map(|value| value.trim_ascii()).filter(|value| !value.is_empty()) {
            let lines = value.split(|byte| b"\r\n".contains(byte)).map(<[u8]>::trim_ascii);
            let lines = lines.filter(|line| line.len() >= MIN_PART_BYTES.min(value.len()));
            // A tab is shown as a space.
            let shown = |&byte: &u8| if byte == b'\t' { b' ' } else { byte };
            parts.extend(lines.map(|line| line.iter().take(MAX_LINE_BYTES).map(shown).collect()));
        }
        let mut builder = AhoCorasick::builder();
        // An error names a refused host in lower case.
        builder.ascii_case_insensitive(true).kind(Some(AhoCorasickKind::NoncontiguousNFA));
        Self((!parts.is_empty()).then(|| builder.build(parts).expect("values are far below its limits")))
    }

    /// Returns the first `limit` bytes of `text`, with a mask for each value that begins in them.
    pub fn scrub(&self, text: &[u8], limit: usize) -> Vec<u8> {
        let shown = &text[..limit.min(text.len())];
        let Some(finder) = &self.0 else { return shown.into() };
        let mut is_hidden = vec![false; text.len()];
        finder.find_overlapping_iter(text).for_each(|found| is_hidden[found.range()].fill(true));
        let mut clean = Vec::new();
        for (at, &byte) in shown.iter().enumerate() {
            match is_hidden[at] {
                false => clean.push(byte),
                true if at == 0 || !is_hidden[at - 1] => clean.extend(MASK),
                true => {}
            }
        }
        clean
    }

    /// An error that held a value loses its refusals, which may hold it too.
    pub fn scrub_error(&self, error: Error) -> Error {
        let text = error.to_string();
        match self.scrub(text.as_bytes(), usize::MAX) {
            clean if clean == text.as_bytes() => error,
            clean => Error::new(error.kind(), String::from_utf8_lossy(&clean)),
        }
    }
}

#[test]
fn values_are_hidden_however_they_overlap_or_are_cut() {
    let long = "x".repeat(3 * MAX_LINE_BYTES);
    let values = ["abcd\n", "cdef", "{\r\n  key:\tvalue\r\n}", "", "7", &long].map(Vec::from);
    let scrubber = Scrubber::new(&values);
    let scrub = |text: &str, limit| String::from_utf8(scrubber.scrub(text.as_bytes(), limit)).unwrap();
    assert_eq!(scrub("<abcdef> { key: value } 7 abc", 99), "<****> { **** } **** abc");
    assert_eq!(scrub("cut abcd", 6), "cut ****");
    assert_eq!(scrub(&format!("a {}", &long[..2 * MAX_LINE_BYTES - 2]), MAX_LINE_BYTES), "a ****");
    let error = scrubber.scrub_error(airlock_common::error::error!(Invalid, "no host ABCD.example.com"));
    assert_eq!(error.to_string(), "no host ****.example.com");
}
